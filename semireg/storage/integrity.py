"""Check that the parts of a loaded fit agree, so that a bad file is refused at once and not in use."""

import ast
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from semireg.data.schema import Variable
from semireg.data.table import Levels, Table
from semireg.errors import SemiregError
from semireg.families.ordinal import MAX_CLASSES, Ordinal
from semireg.formula import functions
from semireg.formula.expression import Expression
from semireg.formula.syntax import dotted
from semireg.inference.regression import Block
from semireg.model.model import Model
from semireg.model.state import FitState
from semireg.terms.cnn import CNN
from semireg.terms.coding import MAX_COLUMNS, Coded
from semireg.terms.intercepts import GroupEffects
from semireg.util.arrays import Array
from semireg.util.records import UserObject

_SYNTAX = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.keyword, ast.Load)
_OPERATIONS = (ast.UnaryOp, ast.BinOp, ast.Compare, *functions.OPERATORS)


def check_fitted(state: FitState) -> None:
    model = state.model
    kinds = {variable.name: variable.kind for variable in model.variables}
    _require(len(kinds) == len(model.variables), "columns")
    for part in _walk(state):
        match part:
            case Expression():
                _check_code(part)
                known = all(kinds.get(name) in ("number", "level") for name in part.columns)
                _require(part.columns and (known or part is model.outcome), "columns")
            case Variable(kind="level"):
                codes = range(len(part.levels))
                _require(part.typical in codes and (part.fill is None or part.fill in codes), "levels")
            case Variable():
                _require(part.kind == "number" or (part.kind == "image" and part.fill is None), "columns")
            case Coded(coding=np.ndarray() as coding):
                _require(part.names and _fits(coding, len(part.levels), len(part.names)), "contrasts")
            case Coded():
                _require(part.names and not part.levels, "contrasts")
            case Block():
                _require(0 <= part.size <= MAX_COLUMNS, "blocks")
            case Ordinal():
                _require(2 <= len(set(part.levels)) == len(part.levels) <= MAX_CLASSES, "classes")
            case CNN():
                _check_network(part, kinds)
    _require(all(kinds.get(name) == "number" for name in model.profile.names), "columns")
    _require(len(model.inputs) == len(model.terms), "terms")
    _require(all(name in kinds for names in model.inputs for name in names), "columns")
    _require(all(grouping.columns and grouping.count > 1 for grouping in model.groupings), "groups")
    _check_linear(model)
    _check_posterior(state)
    if state.group_effects:
        _check_groups(state.group_effects, model, *state.posterior.draws.shape)
    _rehearse(model)


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise SemiregError(f"it is damaged: its {what} do not fit the rest of the model.")


def _fits(array: Array, *shape: int) -> bool:
    return array.shape == shape and array.dtype == float and bool(np.isfinite(array).all())


def _walk(value: Any) -> Iterator[Any]:
    yield value
    if is_dataclass(value) and not isinstance(value, UserObject):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        for item in value:
            yield from _walk(item)


def _check_code(expression: Expression) -> None:
    """Evaluation would refuse these too, but only once someone predicts."""
    known = {*functions.ROWWISE, "Q", *(item.name for item in expression.borrowed)}
    nodes: list[ast.AST] = [expression.tree]
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        allowed = isinstance(node, _SYNTAX + _OPERATIONS)
        if isinstance(node, ast.Call):
            callee, name = children.pop(0), dotted(node.func)
            if name is None and isinstance(callee, ast.Attribute):
                name = "." + callee.attr
                children.append(callee.value)
            allowed = name in known
        if not allowed:
            raise SemiregError(
                f"its formula holds code that semireg does not run: {expression.source[:80]!r}."
            )
        nodes.extend(children)


def _check_linear(model: Model) -> None:
    linear, profile = model.linear, model.profile
    size, count = sum(item.width for item in linear.products), len(profile.names)
    _require(size > 0 and _fits(linear.scaling, size, size) and model.width <= MAX_COLUMNS, "weights")
    _require(len(set(linear.names)) == size, "names")
    _require(all(_fits(array, size) for array in (linear.shift, linear.means, linear.spread)), "weights")
    moments = _fits(profile.means, count) and _fits(profile.sds, count)
    _require(moments and _fits(profile.whitening, count, count), "moments")


def _check_posterior(state: FitState) -> None:
    model, posterior, details = state.model, state.posterior, state.details
    count, draws = model.width + model.family.n_aux + bool(model.groupings), len(posterior.draws)
    moments = _fits(posterior.mean, count) and _fits(posterior.covariance, count, count)
    _require(moments and _fits(posterior.draws, draws, count), "weights")
    _require(draws > 1 and posterior.chains > 0 and draws % posterior.chains == 0, "draws")
    _require(details.nobs > 1 and (posterior.df is None or posterior.df > 0), "rows")
    _require(details.method != "mle" or posterior.df is not None, "method and weights")
    if sources := posterior.sources:
        size = len(sources.skewness)
        shapes = _fits(sources.skewness, size) and _fits(sources.kurtosis, size)
        _require(shapes and _fits(sources.mixing, count, size), "weights")
    blocks, sds = len(details.blocks), posterior.block_sds
    _require(sds.shape in ((1, blocks), (draws, blocks)) and sds.dtype == float, "prior scales")
    _require(_fits(details.gamma, blocks) and blocks >= len(model.groupings), "blocks")
    _require(model.width <= sum(block.size for block in details.blocks) <= 2 * MAX_COLUMNS, "blocks")


def _check_groups(effects: GroupEffects, model: Model, draws: int, parameters: int) -> None:
    first, *others = counts = [grouping.count for grouping in model.groupings]
    crossed = sum(others)
    _require(list(map(len, effects.labels)) == counts, "groups")
    _require(_fits(effects.mean, first) and _fits(effects.sd, first), "groups")
    _require(_fits(effects.slope, first, parameters + crossed), "groups")
    _require(_fits(effects.crossed_mean, crossed) and _fits(effects.crossed_draws, draws, crossed), "groups")


def _check_network(term: CNN, kinds: dict[str, str]) -> None:
    """The layers are checked when they are built, which needs torch."""
    outputs, profile = term.blocks[0].size if term.blocks else 1, term.profile
    _require(kinds.get(term.column) == "image", "columns")
    _require(all(member["weight"].shape[1:] == (outputs,) for member in term.ensemble.members), "networks")
    components, size = profile.means.shape
    shapes = _fits(profile.whitening, components, size, size) and _fits(profile.heights, components)
    _require(shapes and components and profile.size == term.ensemble.size, "image statistics")


def _rehearse(model: Model) -> None:
    """Run each term on no rows, which tries its arrays' shapes. The caller's functions are not called."""
    empty = {"number": np.empty(0), "image": np.empty(0, object)}
    columns = {v.name: empty.get(v.kind, Levels(np.empty(0, int), v.levels)) for v in model.variables}
    for term in model.terms:
        if not any(isinstance(part, UserObject) for part in _walk(term)):
            values = term.columns(Table(columns, pd.RangeIndex(0))).values
            _require(values.shape == (0, sum(block.size for block in term.blocks)), "terms")
