"""The methods, by the name that ``method=`` takes."""

from semireg.methods.base import Method
from semireg.methods.mcmc import MCMC
from semireg.methods.modal import MLE, EvidenceARD
from semireg.methods.variational import TMVI, GaussVI

METHODS: dict[str, type[Method]] = {
    "tmvi": TMVI,
    "gauss_vi": GaussVI,
    "evidence_ard": EvidenceARD,
    "mcmc": MCMC,
    "mle": MLE,
}
