"""The table of observed against predicted classes."""

import numpy as np
import pandas as pd

from semireg.errors import SemiregError
from semireg.evaluation.held_out import HeldOut
from semireg.results.report import Report


def confusion(rows: HeldOut, modelled: str, notes: list[str]) -> Report:
    labels = rows.family.prediction_labels
    if not (labels and rows.family.class_names):
        raise SemiregError(
            f"confusion() needs a multinomial or ordinal outcome, not family={rows.family.name!r}. "
            "For a binary one, see evaluate(threshold=...)."
        )
    counts = np.zeros((len(labels), len(labels)))
    np.add.at(counts, (rows.y.astype(int), rows.mean.argmax(1)), rows.response.weights)
    table = pd.DataFrame(
        counts / counts.sum() if rows.sampled else counts.round().astype(int),
        pd.Index(labels, name="observed"),
        pd.Index(labels, name="predicted"),
    )
    own = ["Each row is predicted as its most probable class."]
    if rows.sampled:
        own.append("Cells are shares of the population that was sampled.")
    return Report.of(table, modelled, notes=[*own, *notes])
