"""What a saved term would reveal of single patients.

The coefficient of a level with one row gives that row's outcome away, and the mean of a column with one
non-zero value gives that value.
"""

import numpy as np
import pandas as pd

from semireg.data.ranges import FEWEST_ROWS, usual_value
from semireg.data.table import Levels, Table
from semireg.errors import listing
from semireg.formula.expression import Expression
from semireg.util.arrays import Array

# A grouping is taken to be of patients, and not of centres, if its groups are many and mostly small.
_FEWEST_PATIENTS, _MOST_ROWS_A_PATIENT = 50, 20


def patients_of(groups: Array | None, table: Table) -> Array | None:
    """The ``groups``, if they look like patients."""
    if groups is None:
        return None
    sizes = np.bincount(groups, table.counts)
    return groups if len(sizes) >= _FEWEST_PATIENTS and np.median(sizes) <= _MOST_ROWS_A_PATIENT else None


def refusal(reasons: tuple[str, ...]) -> str:
    return (
        f"since its file would reveal single patients' values or outcomes: {listing(reasons, 4)}. Merge rare "
        "levels or change those terms. If the file stays as private as the data, save with disclose=True."
    )


def disclosures(factors: tuple[Expression, ...], table: Table, patients: Array | None) -> list[str]:
    """The reasons, in words, for the product of these factors. With ``patients``, each counts once."""
    found = [
        f"{factor.label} holds the least or greatest value of its column (give its bounds as numbers)"
        for factor in factors
        if factor.holds_extreme
    ]
    levels, counted = [], np.ones(table.size, bool)
    for values in (factor.evaluate(table) for factor in factors):
        if isinstance(values, Levels):
            levels.append(values)
        elif values.ndim == 1 and (usual := usual_value(values)) is not None:
            counted &= values != usual
    if not levels and counted.all() and table.size >= FEWEST_ROWS:  # a measurement, which is the usual case
        return found
    shape = [len(each.names) for each in levels]
    cell = (
        np.ravel_multi_index([each.codes for each in levels], shape) if levels else np.zeros(table.size, int)
    )
    if patients is None:
        unit, counts = (
            "rows",
            np.bincount(cell[counted], None if table.counts is None else table.counts[counted]),
        )
    else:
        places = patients.max() + 1
        unit, counts = "patients", np.bincount(pd.unique((cell * places + patients)[counted]) // places)
    label = ":".join(factor.label for factor in factors)
    if not levels:
        if 0 < (count := int(counts.sum())) < FEWEST_ROWS:
            found.append(f"{label} has one value in all but {count} of the {unit}")
        return found
    if len(rare := np.flatnonzero((counts > 0) & (counts < FEWEST_ROWS))):
        cells = zip(*np.unravel_index(rare, shape), strict=True)
        names = (
            ":".join(each.names[code] for each, code in zip(levels, cell, strict=True)) for cell in cells
        )
        found.append(f"{label} has fewer than {FEWEST_ROWS} {unit} at {listing(map(repr, names), 3)}")
    return found
