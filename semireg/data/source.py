"""One view of the frames, dicts and single rows that callers pass as data."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd

from semireg.errors import SemiregError, listing, suggestion
from semireg.util.arrays import Array

_CHANNELS = (1, 3, 4)  # grey, colour, and colour with alpha


class PolarsFrame(Protocol):
    """A polars DataFrame, described so that polars need not be installed."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def height(self) -> int: ...


type Data = pd.DataFrame | pd.Series | PolarsFrame | Mapping[str, object]


class Source:
    """The caller's data. A column is looked at only when it is asked for."""

    def __init__(self, data: Data) -> None:
        if isinstance(data, pd.Series):
            data = data.to_frame().T
        self._is_polars = _is_polars(data, "DataFrame")
        if not is_table(data):
            raise SemiregError(
                f"data must be a pandas or polars DataFrame or a dict of columns, not {type(data).__name__}."
            )
        self._data: Any = data  # the three kinds share no static type
        self._keys = list(data if isinstance(data, Mapping) else data.columns)
        self.names = [str(key) for key in self._keys]

    def select(
        self, names: Collection[str], images: Collection[str] = (), lists: Collection[str] = ()
    ) -> tuple[dict[str, pd.Series], pd.Index]:
        """The named columns, and the caller's labels for the rows. ``lists`` had several images a row."""
        columns = {name: _as_pandas(self._data[self._key(name)]) for name in names}
        if isinstance(self._data, pd.DataFrame):
            return columns, self._data.index
        if self._is_polars:
            return columns, pd.RangeIndex(self._data.height)
        if not columns and self._keys:
            return {}, self.select(self.names[:1])[1]
        return _from_mapping(columns, images, lists)

    def frame(self, names: Collection[str], images: Collection[str] = ()) -> pd.DataFrame:
        """The named columns as a pandas frame, for callers that split the rows."""
        columns, index = self.select(names, images)
        return pd.DataFrame({name: column.set_axis(index) for name, column in columns.items()}, index=index)

    def _key(self, name: str) -> Hashable:
        count = self.names.count(name)
        if count == 0:
            raise SemiregError(f"the data have no column {name!r}. {suggestion(name, self.names)}")
        if count > 1:
            raise SemiregError(f"the data have {count} columns named {name!r}. Rename or drop all but one.")
        return self._keys[self.names.index(name)]


def is_table(data: object) -> bool:
    """Whether it has named columns."""
    return isinstance(data, pd.DataFrame | Mapping) or _is_polars(data, "DataFrame")


def objects(cells: Collection[object]) -> Array:
    """A flat array of the cells, also where each is itself an array."""
    return np.fromiter(cells, object, len(cells))


def _is_polars(value: object, kind: str) -> bool:
    return type(value).__module__.startswith("polars") and type(value).__name__ == kind


def _as_pandas(column: Any) -> Any:
    """A column from polars, Arrow or ``to_dict()`` as pandas would hold it."""
    if _is_polars(column, "Series"):
        return _from_polars(column)
    if isinstance(column, Mapping):
        return pd.Series(column)
    if isinstance(column, pd.Series) and hasattr(getattr(column.dtype, "pyarrow_dtype", None), "ordered"):
        return pd.Series(column.array.__arrow_array__().to_pandas().array, column.index)
    return column[()] if isinstance(column, np.ndarray) and column.ndim == 0 else column


def _from_polars(column: Any) -> pd.Series:
    if _is_polars(column.dtype, "Enum"):
        return pd.Series(pd.Categorical(column.to_list(), column.dtype.categories.to_list(), ordered=True))
    if _is_polars(column.dtype, "Categorical"):
        return pd.Series(column.to_list(), dtype="category")
    if str(column.dtype).endswith("Int128"):  # NumPy has no such type
        return pd.Series(column.to_list(), dtype=object)
    # With a null among them, large integer identifiers would be rounded to floats.
    if column.dtype.is_integer() and column.has_nulls():
        return pd.Series(column.to_list(), dtype="UInt64" if column.dtype.is_unsigned_integer() else "Int64")
    values = column.to_numpy()
    return pd.Series(values if values.ndim == 1 else objects(values))


def _from_mapping(
    columns: dict[str, Any], images: Collection[str], lists: Collection[str]
) -> tuple[dict[str, pd.Series], pd.Index]:
    others = [_is_cell(value) for name, value in columns.items() if name not in images]
    one_row = bool(others) and all(others)
    lengths = {
        name: len(value)
        for name, value in columns.items()
        if not (_is_cell(value) or (name in images and _is_one_image(value, one_row)))
        and not (name in lists and one_row and _is_one_list(value))
    }
    if len(set(lengths.values())) > 1:
        found = listing(f"{name!r} has {length}" for name, length in lengths.items())
        raise SemiregError(f"the columns differ in length: {found}.")
    indexes = [value.index for value in columns.values() if isinstance(value, pd.Series)]
    if any(not index.equals(indexes[0]) for index in indexes):
        raise SemiregError(
            "the columns in data have different indexes, so it is unclear which rows belong together. "
            "Join them in a DataFrame first."
        )
    index = indexes[0] if indexes else pd.RangeIndex(next(iter(lengths.values()), 1))
    series = {}
    for name, value in columns.items():
        cells: Any = value if name in lengths else [value] * len(index)
        if isinstance(cells, pd.DataFrame):
            raise SemiregError(f"column {name!r} is a whole DataFrame. Pass one of its columns.")
        if name not in images and getattr(cells, "shape", ())[1:] == (1,):
            cells = cells[:, 0]
        is_flat = name not in images and getattr(cells, "ndim", 1) == 1
        series[name] = pd.Series(cells if is_flat else objects(cells))
    return series, index


def _is_cell(value: object) -> bool:
    return not pd.api.types.is_list_like(value, allow_sets=False) or not hasattr(value, "__len__")


def _is_one_image(value: object, one_row: bool) -> bool:
    if not isinstance(value, np.ndarray):
        return False
    return value.ndim == 2 or (value.ndim == 3 and (one_row or value.shape[-1] in _CHANNELS))


def _is_one_list(value: object) -> bool:
    return isinstance(value, list | tuple) and not any(isinstance(image, list | tuple) for image in value)
