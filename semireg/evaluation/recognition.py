"""Which of some rows a model was fitted on.

New patients can have a training row's age, sex and outcome. So equal values count only where chance does not
explain them.
"""

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from semireg.data.digests import row_digests
from semireg.data.table import Table
from semireg.families.response import Response
from semireg.model.model import Model
from semireg.model.training_rows import TrainingRows, tabular_digests
from semireg.util.arrays import Array

NEW = -1
_CHANCE = 1e-6  # matches that are likelier than this may be coincidence
_RARELY = 0.05  # predictors tell rows apart if no larger share of the training rows has a twin


def recognise(model: Model, training: TrainingRows, table: Table, response: Response) -> Array:
    """Each row's place among the training rows, or ``NEW``."""
    predictors = tabular_digests(model.variables, table)
    own, known = _with_outcome(predictors, response), _with_outcome(training.digests, training.response)
    if training.image_digests:
        return _by_image(model, training, table, own, known)
    if np.array_equal(own, known):
        return np.arange(table.size)
    places = _paired(own, known)
    if (places == NEW).all():
        return places
    labelled = _by_label(own, table.index, known, training.index)
    if (labelled != NEW).any():
        return labelled
    if np.array_equal(np.sort(own), np.sort(known)):
        return places
    matched, twins = int((places != NEW).sum()), _twin_share(training.digests)
    if twins <= _RARELY:  # the same predictors with other outcomes are other rows, as in a repeated design
        others = int(np.isin(predictors, training.digests).sum()) - matched
        is_sure = _beyond_chance(matched, table.size, twins) and not _beyond_chance(others, table.size, twins)
    else:
        is_sure = matched == table.size and _beyond_chance(matched, table.size, _twin_share(known))
    return places if is_sure else np.full(table.size, NEW)


def _with_outcome(digests: Array, response: Response) -> Array:
    return row_digests([digests, *response.observed.values()], len(digests))


def _by_image(model: Model, training: TrainingRows, table: Table, own: Array, known: Array) -> Array:
    """Equal pixels are no coincidence. Only the images of rows that match otherwise are read."""
    places, alike = np.full(table.size, NEW), np.isin(own, known)
    if alike.any():
        rows = table.take(alike)
        images = [found for term in model.terms if (found := term.image_digests(rows)) is not None]
        places[alike] = _paired(
            row_digests([own[alike], *images], rows.size),
            row_digests([known, *training.image_digests], len(known)),
        )
    return places


def _by_label(own: Array, labels: pd.Index, known: Array, known_labels: pd.Index) -> Array:
    """Rows with a training row's label and values, if every label that the two tables share has such."""
    codes = pd.factorize(labels.to_flat_index().append(known_labels.to_flat_index()))[0].astype(np.uint64)
    own_codes, known_codes = np.split(codes, [len(own)])
    places = _paired(row_digests([own, own_codes], len(own)), row_digests([known, known_codes], len(known)))
    found = places != NEW
    agree = np.isin(own_codes[np.isin(own_codes, known_codes)], own_codes[found]).all()
    _, kind, counts = np.unique(known, return_inverse=True, return_counts=True)
    log_chance = np.log(counts[kind[places[found]]] / len(known)).sum()
    return places if agree and log_chance < np.log(_CHANCE) else np.full(len(own), NEW)


def _paired(own: Array, known: Array) -> Array:
    """The place of an equal digest among the ``known``. Equal rows take their equals there in turn."""
    known_order, order = np.argsort(known, kind="stable"), np.argsort(own, kind="stable")
    ordered = own[order]
    start, stop = (np.searchsorted(known[known_order], ordered, side) for side in ("left", "right"))
    turn, found = np.arange(len(own)) - np.searchsorted(ordered, ordered), stop > start
    places = np.full(len(own), NEW)
    places[order[found]] = known_order[start[found] + turn[found] % (stop - start)[found]]
    return places


def _twin_share(digests: Array) -> float:
    """The chance that a new row equals one of these: the share that equal another (Good and Turing)."""
    return (pd.Index(digests).duplicated(keep=False).sum() + 1) / (len(digests) + 1)


def _beyond_chance(count: int, rows: int, chance: float) -> bool:
    return count > 0 and bool(bdtrc(count - 1, rows, chance) < _CHANCE)
