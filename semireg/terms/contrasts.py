"""The matrix that turns a factor's levels into columns. formulaic computes it."""

import numpy as np
from formulaic.transforms import contrasts as formulaic_contrasts

from semireg.data.labels import are_booleans, label, numbers_of
from semireg.data.markers import is_alphabetical, refuse_unranked
from semireg.data.matching import match
from semireg.data.table import Levels
from semireg.errors import SemiregError, listing
from semireg.formula.factors import Contrasts
from semireg.util.arrays import Array

_LARGEST = 1e100  # leaves room for interactions and squares


def check_order(factor: str, levels: tuple[str, ...], is_stated: bool) -> None:
    """For contrasts that follow the levels' order, which must then be more than the alphabet's."""
    is_text = np.isnan(numbers_of(levels)).any() and not are_booleans(levels)
    if is_text and is_alphabetical(levels) and not is_stated:
        raise SemiregError(
            f"{factor} needs the order of its levels, but has only the alphabet's: {listing(levels, 20)}. "
            "List them from lowest to highest, with levels=[...] or in an ordered pd.Categorical."
        )
    refuse_unranked(factor, levels)


def contrast_matrix(
    factor: str, contrasts: Contrasts, levels: tuple[str, ...], reduced: bool
) -> tuple[tuple[str, ...], Array]:
    """The columns' names, and their values as (levels, columns). ``reduced`` leaves out the constant."""
    try:
        scheme = _scheme(contrasts, levels)
        form = scheme.get_factor_format(list(levels), reduced)
        fields = scheme.get_coding_column_names(list(levels), reduced)
        if isinstance(scheme, formulaic_contrasts.TreatmentContrasts):  # formulaic's is slow for a small fit
            coding = np.equal.outer(np.array(levels, object), np.array(fields, object)).astype(float)
        else:
            with np.errstate(all="ignore"):
                coding = np.asarray(scheme.get_coding_matrix(list(levels), reduced), float)
        if not (coding.size and np.abs(coding).max() < _LARGEST):
            raise ValueError("they must be finite numbers")
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise SemiregError(
            f"the contrasts in {factor} do not fit its levels ({listing(levels, 20)}): {error}"
        ) from error
    return tuple(form.format(name=factor, field=field) for field in fields), coding


def _scheme(contrasts: Contrasts, levels: tuple[str, ...]) -> formulaic_contrasts.Contrasts:
    make = getattr(formulaic_contrasts.ContrastsRegistry, contrasts.name)
    given = [*contrasts.arguments, *contrasts.options.values()]
    if contrasts.name == "custom" and isinstance(given[0], formulaic_contrasts.Contrasts):
        return given[0]
    if contrasts.name in ("treatment", "SAS") and given:
        if len(given) > 1 or contrasts.options.keys() - {"reference", "base"}:
            raise ValueError("name one reference level")
        (place,) = match(Levels(np.zeros(1, int), (label(given[0]),)), levels)
        if place < 0:
            raise ValueError(f"there is no level {given[0]!r}")
        return make(levels[place])
    return make(*contrasts.arguments, **contrasts.options)
