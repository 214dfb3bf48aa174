"""Which family a formula and the options of ``fit`` ask for."""

from collections.abc import Collection

from semireg.errors import SemiregError
from semireg.families.base import FAMILIES, Choices, Family
from semireg.families.bernoulli import Bernoulli
from semireg.families.binomial import Binomial
from semireg.families.gaussian import Gaussian
from semireg.families.survival import Survival
from semireg.families.varying_sd import VaryingSD

_BY_FUNCTION: dict[str | None, type[Family]] = {None: Bernoulli, "cbind": Binomial, "Surv": Survival}
_EXAMPLES = {None: "one column", "cbind": "cbind(cases, controls)", "Surv": "Surv(time, status)"}


def choose_family(
    family: str | type[Family] | None, function: str | None, formulas: Collection[str], choices: Choices
) -> type[Family]:
    """``function`` is the one that the outcome is written with, and ``formulas`` name any further ones."""
    kind = _BY_FUNCTION[function] if family is None else FAMILIES.choose(family)
    if kind is Binomial and function is None:  # as in R and statsmodels
        kind = Bernoulli
    if kind is Gaussian and formulas:
        kind = VaryingSD
    if kind.outcome_function != function:
        raise SemiregError(
            f"family={kind.name!r} takes {_EXAMPLES[kind.outcome_function]} as its outcome, not "
            f"{_EXAMPLES[function]}. Change the outcome, or leave family= out."
        )
    if set(formulas) != set(kind.own_formulas):
        raise SemiregError(f"sigma= goes with family='gaussian', and this is family={kind.name!r}.")
    for name, value in choices._asdict().items():
        if value is not None and name not in kind.choices:
            owner = next(other.name for other in FAMILIES.values() if name in other.choices)
            raise SemiregError(
                f"{name}={value!r} applies to family={owner!r}, not to {kind.name!r}. Leave it out."
            )
    return kind
