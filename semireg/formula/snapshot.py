"""Keep the caller's functions as they are when the formula is read."""

import copy
import types
from collections.abc import Iterator
from contextlib import suppress

import numpy as np


def imported(value: object) -> object:
    """What a ``lazy import`` stands for. A namespace holds a placeholder until Python code uses the name."""
    return value.resolve() if isinstance(value, types.LazyImportType) else value


def snapshot(function: object, copies: dict[int, types.FunctionType] | None = None) -> object:
    """A copy of the function that keeps seeing the variables, and the helpers, that it sees now."""
    if not isinstance(function, types.FunctionType):
        return function
    copies = {} if copies is None else copies
    if id(function) in copies:
        return copies[id(function)]

    def kept(value: object) -> object:
        with suppress(ImportError):  # the function may never reach that name
            value = imported(value)
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            return snapshot(value, copies)
        return copy.copy(value) if isinstance(value, list | dict | set | np.ndarray) else value

    variables, cells = dict(function.__globals__), function.__closure__ or ()
    closure = tuple(types.CellType() for _ in cells)
    result = copies[id(function)] = types.FunctionType(function.__code__, variables, closure=closure)
    variables |= {name: kept(variables[name]) for name in _names(function.__code__) if name in variables}
    for old, new in zip(cells, closure, strict=True):
        if old != types.CellType():  # a variable that is assigned later has an empty cell
            new.cell_contents = kept(old.cell_contents)
    result.__defaults__ = tuple(map(kept, function.__defaults__ or ()))
    result.__kwdefaults__ = {name: kept(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return result


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
