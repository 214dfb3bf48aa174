"""The methods, by the name that ``method=`` takes."""

from semireg.inference.methods.base import Method
from semireg.inference.methods.mcmc import MCMC
from semireg.inference.methods.modal import MLE, EvidenceARD
from semireg.inference.methods.variational import TMVI, GaussVI

METHODS: dict[str, type[Method]] = {
    "tmvi": TMVI,
    "gauss_vi": GaussVI,
    "evidence_ard": EvidenceARD,
    "mcmc": MCMC,
    "mle": MLE,
}
