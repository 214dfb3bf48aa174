"""The terms that learn columns, by their function's name, in the order in which they learn."""

from collections.abc import Callable

from semireg.data.table import Table
from semireg.formula.call import Call
from semireg.terms import cnn, mlp, smooth
from semireg.terms.base import Learner

LEARNERS: dict[str, Callable[[Call, Table, bool], Learner]] = {
    "s": smooth.prepare,
    "mlp": mlp.prepare,
    "cnn": cnn.prepare,
}
