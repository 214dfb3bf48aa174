"""The outcome families, by the name that ``family=`` takes."""

from semireg.families.base import Family
from semireg.families.bernoulli import Bernoulli
from semireg.families.counts import NegativeBinomial, Poisson
from semireg.families.gaussian import Gaussian
from semireg.families.ordinal import Ordinal

FAMILIES: dict[str, type[Family]] = {
    "bernoulli": Bernoulli,
    "ordinal": Ordinal,
    "gaussian": Gaussian,
    "poisson": Poisson,
    "negbinomial": NegativeBinomial,
}
