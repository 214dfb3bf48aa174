"""The outcome families. Importing a family's module registers it."""

from semireg.families import bernoulli, binomial, counts, gaussian, multinomial, ordinal, survival, varying_sd
from semireg.families.base import FAMILIES, Family

__all__ = [
    "FAMILIES",
    "Family",
    "bernoulli",
    "binomial",
    "counts",
    "gaussian",
    "multinomial",
    "ordinal",
    "survival",
    "varying_sd",
]
