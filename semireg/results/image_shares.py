"""What each of a row's images adds to its prediction."""

from collections.abc import Hashable

import pandas as pd

from semireg.data.schema import read_new
from semireg.data.source import Data
from semireg.data.table import Table
from semireg.errors import SemiregError, check_choice
from semireg.model.parts import one_part, parts
from semireg.model.state import FitState
from semireg.terms.cnn import CNN
from semireg.util.arrays import Array
from semireg.vision.reading.lists import as_lists


def image_term(state: FitState, column: str | None, part: Hashable | None = None) -> tuple[CNN, Array]:
    """The ``cnn()`` term of this column, or the only one, and its weights' posterior mean in ``part``."""
    state = one_part(state, image_part(state, column) if part is None else part)
    found = {t.column: (t, span) for t, span in state.model.placed_terms() if isinstance(t, CNN)}
    if not found:
        raise SemiregError("this is for a cnn() term, and the model has none.")
    column = next(iter(found)) if column is None and len(found) == 1 else column
    check_choice("column", column, found)
    term, span = found[str(column)]
    return term, state.posterior.mean[span]


def image_part(state: FitState, column: str | None) -> Hashable | None:
    """The first part that reads these images, if the model has several."""
    for name, (own, _) in parts(state).items():
        if any(term.image_columns and column in (None, *term.image_columns) for term in own.model.terms):
            return name
    return None


def image_column(state: FitState, term: CNN, data: Data) -> Table:
    return read_new(tuple(v for v in state.model.variables if v.name == term.column), data)


def image_shares(state: FitState, data: Data, column: str | None, part: Hashable | None) -> pd.DataFrame:
    term, weights = image_term(state, column, part)
    table = image_column(state, term, data)
    table = table.take(table.complete())
    lists = as_lists(term.read(table))
    parts = term.parts(lists, weights)
    index = pd.MultiIndex.from_arrays([table.rows[lists.owners], lists.places], names=["row", "image"])
    return pd.DataFrame({"share": parts.shares, "effect": parts.effects}, index).iloc[lists.callers_order]
