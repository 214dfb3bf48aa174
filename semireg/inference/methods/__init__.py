"""The methods. Importing a method's module registers it."""

from semireg.inference.methods.base import METHODS, Method
from semireg.inference.methods.mcmc import MCMC
from semireg.inference.methods.modal import MLE, EvidenceARD
from semireg.inference.methods.variational import TMVI, GaussVI

__all__ = ["MCMC", "METHODS", "MLE", "TMVI", "EvidenceARD", "GaussVI", "Method"]
