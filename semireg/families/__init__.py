"""The outcome families. Importing a family's module registers it."""

from semireg.families import bernoulli, counts, gaussian, ordinal
from semireg.families.base import FAMILIES, Family

__all__ = ["FAMILIES", "Family", "bernoulli", "counts", "gaussian", "ordinal"]
