"""What each linear coefficient compares: by which unit or levels, and at which values of other predictors."""

from collections.abc import Mapping
from itertools import product
from math import prod
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from semireg.errors import SemiregError, suggestion
from semireg.model.state import FitState
from semireg.results.ties import Ties, is_basis
from semireg.terms.coding import Coded, product_names
from semireg.terms.linear import Linear, Product

type Unit = float | Literal["sd"]
type Per = Literal["sd"] | Mapping[str, Unit] | None


class Comparison(NamedTuple):
    """The coefficient times ``unit`` is the change on the link scale that ``text`` describes.

    ``order`` is 1 for an effect, more for an interaction, and 0 if the coefficient alone compares nothing.
    """

    unit: float
    text: str
    order: int

    def in_words(self, effect: str) -> str:
        """``effect`` names the family's kind, such as ``odds_ratio``. An interaction is a ratio of those."""
        if self.order <= 1:
            return self.text
        words = effect.split("_")
        return f"{words[-1]} of {' '.join(words)}s: {self.text}"


def comparisons(state: FitState, per: Per) -> dict[str, Comparison]:
    """One for each coefficient. A predictor's unit holds in every term; a coefficient's own overrides it."""
    linear, ties = state.model.linear, Ties(state.model)
    units, found = _Units(state, per), {}
    interactions = [item for item in linear.products if len(item.factors) > 1]
    for item in linear.products:
        varying = [factor for factor in item.factors if not _selects(factor)]
        others, tied = _interacting(varying, item, interactions), ties.of(varying)
        fixed = dict.fromkeys(map(_origin, others))
        changes = [_changes(factor) for factor in item.factors]
        # The first factor varies fastest among the columns.
        each = (columns[::-1] for columns in product(*reversed(changes)))
        for name, columns in zip(product_names(item.factors), each, strict=True):
            unit, scaled = units.of(name, varying)
            parts = list(zip(item.factors, columns, strict=True))
            if tied.column is not None:
                found[name] = Comparison(unit, f"no single effect; see curve({tied.column!r})", 0)
            elif tied.term is not None:
                found[name] = Comparison(unit, f"no single effect: it varies with {tied.term}", 0)
            elif curves := [factor.expression.label for factor in others if is_basis(factor)]:
                found[name] = Comparison(unit, f"no single effect: it varies with {curves[0]}", 0)
            elif any(text is None for factor, text in parts if factor.levels):
                found[name] = Comparison(unit, "a contrast of several levels; see params", 0)
            else:
                levels = [str(text) for factor, text in parts if factor.levels and not _selects(factor)]
                at = [*(str(text) for factor, text in parts if _selects(factor)), *fixed]
                words = [*scaled, *levels, *([f"at {' and '.join(at)}"] if at else []), *tied.held]
                found[name] = Comparison(unit, ", ".join(words), len(varying))
    return {name: found[name] for name in linear.coefficients}


def _selects(factor: Coded) -> bool:
    """Whether each column picks out the rows of one level, and compares it with none."""
    coding = factor.coding
    return (
        coding is not None
        and len(factor.names) == len(coding)
        and np.array_equal(coding, np.eye(len(coding)))
    )


def _changes(factor: Coded) -> list[str | None]:
    """The levels that each column picks out or compares. None for numbers and for other contrasts."""
    levels, coding = factor.levels, factor.coding
    if coding is None:
        return [None] * len(factor.names)
    if _selects(factor):
        return [f"{factor.expression.label} = {level}" for level in levels]
    if len(factor.names) < len(levels) - 1:
        return ["per 1 of its score" if len(factor.names) == 1 else None] * len(factor.names)
    texts: list[str | None] = []
    # Each coefficient is this weighted sum of the levels' values on the link scale.
    for weights in np.linalg.pinv(np.column_stack([np.ones(len(levels)), coding]))[1:]:
        top, bottom = weights.argmax(), weights.argmin()
        weights[top] -= 1
        if np.allclose(weights, -1 / len(levels)):
            texts.append(f"{levels[top]} vs the mean of the levels")
        else:
            weights[bottom] += 1
            texts.append(f"{levels[top]} vs {levels[bottom]}" if np.allclose(weights, 0) else None)
    return texts


def _interacting(varying: list[Coded], item: Product, interactions: list[Product]) -> list[Coded]:
    """The factors that extend this term. Its coefficient is the whole effect only where they are zero."""

    def key(factor: Coded) -> object:  # sex and C(sex) are one factor
        return factor.expression.columns if factor.levels else factor.expression.label

    found, own = [], {key(factor) for factor in item.factors}
    for other in interactions:
        if {key(factor) for factor in varying} <= {key(factor) for factor in other.factors}:
            found += [factor for factor in other.factors if key(factor) not in own]
    return found


def _origin(factor: Coded) -> str:
    """The value at which its columns are zero."""
    label = factor.expression.label
    if factor.coding is None:
        return f"{label} = 0"
    for level, row in zip(factor.levels, factor.coding, strict=True):
        if not row.any():
            return f"{label} = {level}"
    return f"the mean over {label}" if np.allclose(factor.coding.sum(0), 0) else f"a score of 0 for {label}"


class _Units:
    """``per=``, checked. Its keys name numeric factors, or whole coefficients."""

    def __init__(self, state: FitState, per: Per) -> None:
        linear = state.model.linear
        self.default: Unit = 1.0
        self.chosen: Mapping[str, Unit] = {}
        if isinstance(per, str) and per == "sd":
            self.default = "sd"
        elif isinstance(per, Mapping):
            check_per(per, [linear])
            self.chosen = per
        elif per is not None:
            raise SemiregError(f"per must be 'sd' or a dict such as {{'age': 10}}, not {per!r}.")
        # A predictor that is only in interactions has no column of its own.
        own = zip(linear.names, (linear.spread * _bessel(state)).tolist(), strict=True)
        self.sds = measurement_sds(state) | dict(own)

    def of(self, name: str, varying: list[Coded]) -> tuple[float, list[str]]:
        """The coefficient's multiplier, and that in words."""
        labels = [factor.expression.label for factor in varying if not factor.levels]
        wanted = {label: self.chosen.get(label, self.default) for label in labels}
        if name in self.chosen and (labels or self.chosen[name] != "sd"):
            wanted = {name: self.chosen[name]}
        elif any(unit == "sd" and label not in self.sds for label, unit in wanted.items()):
            wanted = {name: "sd"}
        sizes, words = [], []
        for label, unit in wanted.items():
            sizes.append(self.sds[label] if unit == "sd" else float(unit))
            size = f"SD of {sizes[-1]:.4g}" if unit == "sd" else f"{sizes[-1]:g}"
            words.append(f"per {size}" if label == name else f"per {size} in {label}")
        return prod(sizes), words


def measurement_sds(state: FitState) -> dict[str, float]:
    """The training SD of each numeric predictor that has more than two values."""
    profile = state.model.profile
    return dict(zip(profile.names, (profile.sds * _bessel(state)).tolist(), strict=True))


def _bessel(state: FitState) -> float:
    count = state.details.observations or state.details.nobs
    return float(np.sqrt(count / (count - 1)))


def _unit_keys(linear: Linear) -> list[str]:
    factors = [f for item in linear.products for f in item.factors if not f.levels and len(f.names) == 1]
    return [*linear.coefficients, *(factor.expression.label for factor in factors)]


def per_of(per: Per, linear: Linear) -> Per:
    """Without the keys that only other parts of the model have."""
    return (
        {key: unit for key, unit in per.items() if key in _unit_keys(linear)}
        if isinstance(per, Mapping)
        else per
    )


def check_per(per: Per, linears: list[Linear]) -> None:
    known = dict.fromkeys(key for linear in linears for key in _unit_keys(linear))
    for key, unit in per.items() if isinstance(per, Mapping) else ():
        if key not in known:
            raise SemiregError(f"per names {key!r}, which is no linear coefficient. {suggestion(key, known)}")
        check_unit(key, unit)


def check_unit(key: str, unit: object) -> None:
    if unit != "sd" and not (isinstance(unit, Real) and 0 < abs(float(unit)) < np.inf):
        raise SemiregError(f"per[{key!r}] must be 'sd' or a number other than zero, not {unit!r}.")
