"""Priors on the linear coefficients."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from semireg.errors import SemiregError, listing, suggestion
from semireg.families import Family
from semireg.inference.regression import Block, Regression
from semireg.inference.sampling import matrix_power
from semireg.terms.linear import Linear
from semireg.util.arrays import Array

SLOPE_SD = 2.5
CONSTANT_SD = 5.0


@dataclass(frozen=True)
class Normal:
    """A normal prior on a coefficient, in the units of its column as typed."""

    mean: float = 0.0
    sd: float = 1.0

    def __post_init__(self) -> None:
        numbers = isinstance(self.mean, Real) and isinstance(self.sd, Real)
        if not (numbers and abs(self.mean) < 1e100 and 1e-100 < self.sd < 1e100):
            raise SemiregError(f"Normal needs a finite mean and a positive, finite sd, not {self}.")


def stated_priors(prior: Any, linear: Linear, names: list[str]) -> dict[str, Normal]:
    """The user's prior for each of the coefficients ``names`` that has one."""
    if prior is None or isinstance(prior, Normal):
        return dict.fromkeys(names, prior) if prior else {}
    if not isinstance(prior, Mapping) or not all(isinstance(value, Normal) for value in prior.values()):
        raise SemiregError(
            "prior must be semireg.Normal(mean, sd), or a dict from coefficient or term names to such."
        )
    terms = {label: [linear.names[j] for j in columns] for label, columns in linear.terms.items()}
    known = [*names, *(label for label, own in terms.items() if own[0] in names and label not in names)]
    for key in prior:
        if key not in known:
            raise SemiregError(
                f"prior names {key!r}, which is no linear coefficient or term. {suggestion(key, known)}"
            )
    by_term = {name: prior[label] for label, own in terms.items() if label in prior for name in own}
    return by_term | {name: prior[name] for name in names if name in prior}


def linear_regression(
    linear: Linear,
    design: Array,
    family: Family,
    y: Array,
    offset: Array,
    stated: dict[str, Normal],
    default: str,
) -> Regression:
    """The regression on the linear terms. The ``default`` prior is "weak", "flat" or "ard"."""
    unit, level = family.unit(y, offset), family.level(y, offset)
    # With no constant, the slopes must be able to reach the outcome's level by themselves.
    slope_sd = SLOPE_SD * (unit if linear.constant.any() else float(np.hypot(unit, level)))
    mixing, centre, start = np.eye(design.shape[1]), linear.constant * level, linear.constant * level
    blocks = []
    for label, columns in linear.terms.items():
        is_constant = linear.constant[columns[0]]
        scale = np.inf if default == "flat" else CONSTANT_SD * unit if is_constant else slope_sd
        if default == "ard" and not any(linear.names[j] in stated for j in columns):
            # MacKay's bias has its own precision about zero. The floor keeps it from being pruned.
            blocks.append(Block(label, len(columns), scale, True, 0.5 * unit * float(is_constant)))
            if is_constant and family.link == "logit":
                centre[columns] = -offset.mean()
            continue
        if (
            default == "weak"
            and _is_against_reference(linear, columns)
            and not stated.keys() & {linear.names[j] for j in columns}
        ):
            # Independent priors on many contrasts would together pin the reference level to the others' mean.
            # This gives every pair of levels the same prior, whichever is the reference.
            mixing[np.ix_(columns, columns)] = matrix_power((np.eye(len(columns)) + 1) / 2, -0.5)
        for j in columns:
            if normal := stated.get(linear.names[j]):
                mixing[j], centre[j] = linear.to_user[j], normal.mean
            blocks.append(Block(linear.names[j], 1, float(normal.sd if normal else scale)))
    return Regression(family, y, design, offset, tuple(blocks), mixing, centre, start, unit)


def _is_against_reference(linear: Linear, columns: list[int]) -> bool:
    """Whether these columns are one factor's indicators for all levels but one."""
    factors = linear.owners[columns[0]].factors
    coding = factors[0].coding if len(factors) == 1 else None
    if coding is None or coding.shape != (len(columns) + 1, len(columns)):
        return False
    return np.array_equal(coding[coding.any(1)], np.eye(len(columns)))


def describe_priors(regression: Regression, linear: Linear, stated: dict[str, Normal], default: str) -> str:
    by_prior: dict[Normal, list[str]] = {}
    for name, normal in stated.items():
        by_prior.setdefault(normal, []).append(name)
    parts = [f"N({n.mean:g}, {n.sd:g}) on {listing(names, 6)}" for n, names in by_prior.items()]
    rest = [j for j, name in enumerate(linear.names) if name not in stated]
    if rest and default == "ard":
        parts.append("normal, with a precision for each input that the evidence sets")
    elif default == "flat":
        parts.append("none on the linear coefficients")
    else:
        if slopes := [j for j in rest if not linear.constant[j]]:
            parts.append(
                f"N(0, {regression.blocks[slopes[0]].scale:.3g}) on effects per SD or between two categories"
            )
        if constants := [j for j in rest if linear.constant[j]]:
            j = constants[0]
            parts.append(
                f"N({regression.centre[j]:.3g}, {regression.blocks[j].scale:.3g}) on the centred intercept"
            )
    return "; ".join(parts) or "none needed"
