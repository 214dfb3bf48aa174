"""Read a column's cells as numbers, levels or images, whatever type holds them."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from semireg.data import checks
from semireg.data.floats import as_floats, without_noise
from semireg.data.labels import NUMBER, are_booleans, is_number, label, number, numbers_of
from semireg.data.source import objects
from semireg.data.table import Levels, Table, Values
from semireg.errors import SemiregError
from semireg.util.arrays import Array

_EXACT_DIGITS = 15  # a float may round a longer number, such as an identifier


def to_levels(name: str, column: pd.Series) -> Levels:
    """The column's distinct values: in a Categorical's own order, else by size, else alphabetical."""
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:  # pandas cannot hash those
        column = column.astype(column.dtype.newbyteorder())
    try:
        array = column.array
        codes, cells = (array.codes, array.categories) if declared else array.factorize()
    except (TypeError, NotImplementedError) as error:
        raise SemiregError(
            f"column {name!r} holds lists, arrays or images where numbers or text are needed. "
            f"For images, write cnn({name})."
        ) from error
    if cells.dtype.kind in "iu":  # identifiers are many, and need no tidying
        whole = np.asarray(cells)
        order = np.arange(len(whole)) if declared else np.argsort(whole)
        found = Levels(
            np.asarray(codes, np.intp),
            tuple(map(str, whole.tolist())),
            declared and bool(column.dtype.ordered),
        )
        return found.recode(np.argsort(order), tuple(map(str, whole[order].tolist())))
    labels = _labels(cells)
    names = tuple(dict.fromkeys(text for text in labels if text))
    if not declared:
        names = tuple(sorted(names))
        if all(NUMBER.fullmatch(text) for text in names):
            names = tuple(sorted(names, key=float))
    place = {text: code for code, text in enumerate(names)}
    found = Levels(np.asarray(codes, np.intp), tuple(labels), declared and bool(column.dtype.ordered))
    return found.recode([place.get(text, -1) for text in labels], names)


def _labels(cells: pd.Index | ExtensionArray) -> list[str]:
    """Text stays as it is spelt, unless the column also holds the number that it spells."""
    if cells.dtype.kind == "f":
        return [label(value) for value in without_noise(as_floats(pd.array(cells)))]
    distinct = cells.tolist()
    labels = [label(cell) for cell in distinct]
    if cells.dtype.kind != "O":
        return labels
    numbers = {number(label(cell)) for cell in distinct if is_number(cell)}
    if not numbers:
        return labels
    labels = [{"True": "1", "False": "0"}.get(text, text) for text in labels]
    return [
        label(number(text)) if number(text) in numbers and len(text) <= _EXACT_DIGITS else text
        for text in labels
    ]


def to_numbers(name: str, column: pd.Series) -> Array:
    """The column as floats, with NaN where it is missing."""
    checks.refuse_complex_or_dates(name, column)
    if column.dtype.kind not in "iufb":
        return levels_to_numbers(name, to_levels(name, column).in_use(), column.index)
    values = as_floats(column.array)
    checks.refuse_infinite(name, values, column.index)
    return values


def levels_to_numbers(name: str, levels: Levels, index: pd.Index) -> Array:
    by_level = numbers_of(levels.names)
    if are_booleans(levels.names):
        by_level = np.array([text == "True" for text in levels.names], float)
    if np.isnan(by_level).any():
        raise SemiregError(checks.text_among_numbers(name, levels, index))
    values = np.append(by_level, np.nan)[levels.codes]  # the code of a missing value is -1
    checks.refuse_infinite(name, values, index)
    return values


def to_images(column: pd.Series) -> Array:
    """The cells as they are, but None where missing, paths without stray spaces, and lists as tuples."""
    return objects([_image_cell(cell) for cell in column.array])


def is_image_list(cell: object) -> bool:
    """Parquet, polars and ``groupby`` give a list of paths as an array or a Series."""
    if isinstance(cell, np.ndarray | pd.Series | ExtensionArray):
        return cell.ndim == 1 and (cell.dtype.kind in "OUT" or not len(cell))
    return isinstance(cell, list | tuple | set | frozenset) and not _is_nested_pixels(cell)


def _is_nested_pixels(cell: Collection[object]) -> bool:
    """As ``tolist()`` gives a picture."""
    line = next(iter(cell), None)
    while isinstance(line, list | tuple) and line and isinstance(line[0], list | tuple):
        line = line[0]
    return isinstance(line, list | tuple | np.ndarray) and len(line) > 0 and isinstance(line[0], Real)


def _image_cell(cell: Any) -> object:
    if isinstance(cell, str):
        return cell.strip() or None
    if is_image_list(cell):
        return tuple(image for image in map(_image_cell, cell) if image is not None) or None
    return None if pd.api.types.is_scalar(cell) and pd.isna(cell) else cell


def to_values(name: str, column: pd.Series, *, any_text: bool = False) -> Values:
    """Numbers where every cell is one, else levels. ``any_text`` lets levels look like mistyped numbers."""
    checks.refuse_complex_or_dates(name, column)
    if column.dtype.kind in "iuf":
        return to_numbers(name, column)
    levels = to_levels(name, column).in_use()
    if isinstance(column.dtype, pd.CategoricalDtype):
        if not any_text:
            checks.refuse_labelled_numbers(name, column.dtype, levels)
        return levels
    if not np.isnan(numbers_of(levels.names)).any():
        return levels_to_numbers(name, levels, column.index)
    checks.refuse_dates_as_text(name, levels)
    if not any_text:
        checks.refuse_mistyped_numbers(name, levels, column.index)
    return levels


def numbers_in(table: Table, name: str) -> Array:
    values = table.columns[name]
    return levels_to_numbers(name, values.in_use(), table.index) if isinstance(values, Levels) else values


def levels_in(table: Table, name: str) -> Levels:
    values = table.columns[name]
    return values.in_use() if isinstance(values, Levels) else to_levels(name, pd.Series(values))
