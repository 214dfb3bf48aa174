"""Check that the parts of a loaded fit agree, so that a bad file is refused at once and not in use."""

import ast
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from math import prod
from typing import Any

import numpy as np

from semireg.errors import SemiregError
from semireg.language import functions
from semireg.language.expression import Expression
from semireg.language.syntax import dotted
from semireg.records import Borrowed
from semireg.report.details import Fitted
from semireg.terms.coding import MAX_COLUMNS, Coded

_ALLOWED = (
    ast.Constant,
    ast.List,
    ast.Tuple,
    ast.UnaryOp,
    ast.BinOp,
    ast.Compare,
    ast.Call,
    ast.keyword,
    ast.Load,
)


def check_fitted(fitted: Fitted) -> None:
    model, posterior, details = fitted.model, fitted.posterior, fitted.details
    linear, names = model.linear, {variable.name for variable in model.variables}
    for part in _walk(fitted):
        if isinstance(part, Expression):
            _check_expression(part)
            _require(part is model.outcome or names.issuperset(part.columns), "columns")
        elif isinstance(part, Coded) and part.coding is not None:
            _require(part.coding.shape == (len(part.levels), len(part.names)), "contrasts")
    size = sum(prod(len(factor.names) for factor in item.factors) for item in linear.products)
    _require(all(0 <= block.size <= MAX_COLUMNS for term in model.terms for block in term.blocks), "blocks")
    _require(
        0 < size <= MAX_COLUMNS and all(0 <= block.size <= MAX_COLUMNS for block in details.blocks), "width"
    )
    count, draws = model.width + model.family.n_aux + bool(model.groupings), len(posterior.draws)
    shapes = [
        (linear.shift, (size,)),
        (linear.means, (size,)),
        (linear.spread, (size,)),
        (linear.scaling, (size, size)),
        (posterior.mean, (count,)),
        (posterior.covariance, (count, count)),
        (posterior.draws, (draws, count)),
        (details.gamma, (len(details.blocks),)),
        (model.profile.means, (len(model.profile.names),)),
        (model.profile.sds, (len(model.profile.names),)),
        (model.profile.whitening, (len(model.profile.names),) * 2),
    ]
    if sources := posterior.sources:
        shapes += [
            (sources.mixing, (count, len(sources.skewness))),
            (sources.kurtosis, sources.skewness.shape),
        ]
    _require(
        all(a.shape == shape and a.dtype == float and np.isfinite(a).all() for a, shape in shapes), "arrays"
    )
    _require(
        posterior.block_sds.shape in [(rows, len(details.blocks)) for rows in (1, draws)], "prior scales"
    )
    _require(
        draws > 1 and posterior.chains > 0 and draws % posterior.chains == 0 and details.nobs > 1, "draws"
    )
    _require(
        len(model.inputs) == len(model.terms) and sum(b.size for b in details.blocks) >= model.width, "terms"
    )
    numeric = {variable.name for variable in model.variables if variable.kind == "number"}
    _require(numeric.issuperset(model.profile.names), "columns")
    _require(all(v.kind in ("number", "level", "image") for v in model.variables), "columns")


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise SemiregError(f"it is damaged: its {what} do not fit the rest of the model.")


def _walk(value: Any) -> Iterator[Any]:
    yield value
    if is_dataclass(value) and not isinstance(value, Borrowed):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        for item in value:
            yield from _walk(item)


def _check_expression(expression: Expression) -> None:
    """Evaluation would refuse these too, but only once someone predicts."""
    known = {*functions.ROWWISE, "Q", *(item.name for item in expression.borrowed)}
    nodes: list[ast.AST] = [expression.tree]
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        allowed = isinstance(node, _ALLOWED) or type(node) in functions.OPERATORS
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
