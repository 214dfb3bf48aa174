"""Priors on the linear coefficients."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from semireg.errors import SemiregError, listing, suggestion
from semireg.inference.adaptive_prior import LinearColumns
from semireg.inference.methods.base import DefaultPrior
from semireg.inference.regression import Block, Regression
from semireg.inference.sampling import matrix_power
from semireg.inference.uninformed import UNSEEN
from semireg.terms.linear import Linear
from semireg.terms.wide import WideLinear
from semireg.util.arrays import Array

SLOPE_SD = 2.5
CONSTANT_SD = 5.0
_ADAPTED = "(weighted by information), with a Jeffreys-type correction for small-sample bias"
_MOST_DESCRIBED = 20  # stated priors, in the summary
_TWO_VALUED_SD = 0.51  # a column with two values is scaled by its range, which leaves it an SD of at most 1/2
_LEAST_CONSTANT_SD = 0.5  # under ARD, so that the intercept is never pruned


@dataclass(frozen=True)
class Normal:
    """A normal prior on a coefficient, in the units of its column as typed."""

    mean: float = 0.0
    sd: float = 1.0

    def __post_init__(self) -> None:
        numbers = isinstance(self.mean, Real) and isinstance(self.sd, Real)
        if not (numbers and abs(self.mean) < 1e100 and 1e-100 < self.sd < 1e100):
            raise SemiregError(f"Normal needs a finite mean and a positive, finite sd, not {self}.")


type Prior = Normal | Mapping[str, Normal] | None


def stated_priors(prior: object, linear: Linear) -> dict[str, Normal]:
    """The user's prior for each coefficient that has one."""
    names = list(linear.coefficients)
    if prior is None or isinstance(prior, Normal):
        return dict.fromkeys(names, prior) if prior else {}
    if not isinstance(prior, Mapping) or not all(isinstance(value, Normal) for value in prior.values()):
        raise SemiregError(
            "prior must be semireg.Normal(mean, sd), or a dict from coefficient or term names to such."
        )
    terms = {label: [linear.names[j] for j in columns] for label, columns in linear.columns_by_term.items()}
    known = dict.fromkeys([*names, *(label for label, own in terms.items() if own[0] in linear.coefficients)])
    for key in prior:
        if key not in known:
            raise SemiregError(
                f"prior names {key!r}, which is no linear coefficient or term. {suggestion(key, known)}"
            )
    by_term = {name: prior[label] for label, own in terms.items() if label in prior for name in own}
    return by_term | {name: prior[name] for name in names if name in prior}


def linear_regression(
    base: Regression, linear: Linear, design: Array, prior: object, default: DefaultPrior
) -> Regression:
    """The regression on the linear terms, given one that holds only the outcome and the offsets."""
    family, response, offset = base.family, base.response, base.offset
    unit, intercept = family.effect_scale(response, offset), family.null_intercept(response, offset)
    found = linear_prior(linear, prior, default, unit, intercept, family.ard_intercept(response, offset))
    return Regression(
        family, response, design, offset, found.blocks, found.map, found.mean, found.start, unit
    )


class LinearPrior(NamedTuple):
    """As in ``Regression``."""

    blocks: tuple[Block, ...]
    map: Array
    mean: Array
    start: Array


def linear_prior(
    linear: Linear, prior: object, default: DefaultPrior, unit: float, intercept: float, ard_intercept: float
) -> LinearPrior:
    stated = stated_priors(prior, linear)
    if stated and default is DefaultPrior.FLAT:
        raise SemiregError("method='mle' uses no prior. Leave prior= out, or choose a Bayesian method.")
    if isinstance(linear, WideLinear):
        own = {name: stated[name] for name in linear.kept.names if name in stated}
        return _with_pooled(
            linear_prior(linear.kept, own, default, unit, intercept, ard_intercept), linear, own
        )
    # With no constant, the slopes must be able to reach the outcome's level by themselves.
    slope_sd = SLOPE_SD * (unit if linear.constant.any() else float(np.hypot(unit, intercept)))
    start = linear.constant * intercept
    prior_map, prior_mean, blocks = np.eye(len(start)), start.copy(), []
    for label, columns in linear.columns_by_term.items():
        is_constant, has_stated = linear.constant[columns[0]], any(linear.names[j] in stated for j in columns)
        scale = CONSTANT_SD * unit if is_constant else slope_sd
        if default is DefaultPrior.FLAT:
            scale = np.inf
        elif default is DefaultPrior.ARD and not has_stated:
            floor = _LEAST_CONSTANT_SD * unit if is_constant else 0.0
            blocks.append(Block(label, len(columns), scale, learnt=True, floor=floor))
            if is_constant:
                prior_mean[columns] = ard_intercept
            continue
        elif not has_stated and _is_against_reference(linear, columns):
            # Independent priors on many contrasts would together pin the reference level to the others' mean.
            # This gives every pair of levels the same prior, whichever is the reference.
            prior_map[np.ix_(columns, columns)] = matrix_power((np.eye(len(columns)) + 1) / 2, -0.5)
        for j in columns:
            if normal := stated.get(linear.names[j]):
                prior_map[j], prior_mean[j] = linear.to_user[j], normal.mean
            blocks.append(Block(linear.names[j], 1, float(normal.sd if normal else scale)))
    return LinearPrior(tuple(blocks), prior_map, prior_mean, start)


def _with_pooled(kept: LinearPrior, linear: WideLinear, stated: dict[str, Normal]) -> LinearPrior:
    """The seen and unseen weights have SD 1. ``stated`` are the priors of the kept columns."""
    own, size = slice(linear.seen.start), linear.unseen.stop
    prior_map, (mean, start) = np.eye(size), np.zeros((2, size))
    prior_map[own, own], mean[own], start[own] = kept.map, kept.mean, kept.start
    mean[linear.seen] = linear.prior_means
    for j, name in enumerate(linear.kept.names):
        if name in stated:  # the user's intercept depends on the pooled columns' means too
            prior_map[j] = linear.to_user[linear.coefficients[name]]
    sizes = {"seen combinations": len(linear.prior_means), UNSEEN: size - linear.seen.stop}
    blocks = (Block(name, count, 1.0) for name, count in sizes.items() if count)
    return LinearPrior((*kept.blocks, *blocks), prior_map, mean, start)


def linear_columns(linears: Sequence[Linear], prior: object) -> LinearColumns:
    """What ``adapt_prior`` needs to know of the columns, given each predictor's linear terms."""
    each = [astuple(_columns_of(linear, prior)) for linear in linears]
    return LinearColumns(*map(np.concatenate, zip(*each, strict=True)))


def _columns_of(whole: Linear, prior: object) -> LinearColumns:
    stated, linear = stated_priors(prior, whole), whole.individual
    numbers = {label: number for number, label in enumerate(linear.columns_by_term)}
    categorical = np.array([owner.is_categorical for owner in linear.owners])
    pooled = np.zeros(whole.scaling.shape[1] - len(linear.names), bool)
    return LinearColumns(
        term=np.append(
            [numbers[owner.label] for owner in linear.owners], len(numbers) + np.arange(len(pooled))
        ),
        constant=whole.constant_weights,
        scaled=np.append(~categorical & (linear.spread * linear.scaling.diagonal() > _TWO_VALUED_SD), pooled),
        default=np.append([name not in stated for name in linear.names], pooled),
    )


def _is_against_reference(linear: Linear, columns: list[int]) -> bool:
    """Whether these columns are one factor's indicators for all levels but one."""
    factors = linear.owners[columns[0]].factors
    coding = factors[0].coding if len(factors) == 1 else None
    if coding is None or coding.shape != (len(columns) + 1, len(columns)):
        return False
    return np.array_equal(coding[coding.any(1)], np.eye(len(columns)))


def describe_priors(regression: Regression, whole: Linear, prior: object, default: DefaultPrior) -> str:
    stated, linear = stated_priors(prior, whole), whole.individual
    by_prior: dict[Normal, list[str]] = {}
    for name, normal in stated.items():
        by_prior.setdefault(normal, []).append(name)
    parts = [f"N({n.mean:g}, {n.sd:g}) on {listing(names, 6)}" for n, names in by_prior.items()]
    if len(parts) > _MOST_DESCRIBED:
        parts[_MOST_DESCRIBED:] = [f"{len(parts) - _MOST_DESCRIBED:,} more stated priors"]
    rest = [j for j, name in enumerate(linear.names) if name not in stated]
    if rest and default is DefaultPrior.ARD:
        parts.append("normal, with a precision for each input that the evidence sets")
    elif default is DefaultPrior.FLAT:
        parts.append("none on the linear coefficients")
    else:
        if slopes := [j for j in rest if not linear.constant[j]]:
            text = (
                f"N(0, {regression.blocks[slopes[0]].scale:.3g}) on effects between two categories or per SD"
            )
            parts.append(f"{text} {_ADAPTED}" if regression.family.adapts_prior else text)
        if constants := [j for j in rest if linear.constant[j]]:
            mean, sd = regression.start[constants[0]], regression.blocks[constants[0]].scale
            centre = "its part's level" if regression.family.multi_predictor else f"{mean:.3g}"
            parts.append(f"N({centre}, {sd:.3g}) on the centred intercept")
    return "; ".join(parts) or "none needed"
