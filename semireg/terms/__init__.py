"""The kinds of term. Importing a term's module registers its learner."""

from semireg.terms import cnn, linear_learner, mlp, offset, random_effects, smooth, strata, surface, wide
from semireg.terms.base import TERMS, Learner, Term

__all__ = [
    "TERMS",
    "Learner",
    "Term",
    "cnn",
    "linear_learner",
    "mlp",
    "offset",
    "random_effects",
    "smooth",
    "strata",
    "surface",
    "wide",
]
