"""Whether counts vary more than their family allows."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from semireg.families.links import TINY
from semireg.inference.laplace import Laplace

_LEVEL = 0.005  # of the test, so that well-specified fits are left alone
_HARMLESS = 1.1  # with this ratio, 95% intervals still cover 94%


class Dispersion(NamedTuple):
    """The counts' variance over what their family assumes, with a one-sided test of its being 1."""

    ratio: float
    df: float
    p_value: float

    @classmethod
    def of(cls, excess: float, expected: float, df: float) -> Dispersion | None:
        """None if the counts are too few to tell."""
        if df < 1:
            return None
        return cls(float(1 + excess / expected), float(df), float(chdtrc(df, max(df + excess, 0))))


def overdispersion(laplace: Laplace) -> float | None:
    """That ratio, if it is clearly above 1."""
    found = dispersion(laplace)
    return found.ratio if found and found.ratio >= _HARMLESS and found.p_value <= _LEVEL else None


def dispersion(laplace: Laplace) -> Dispersion | None:
    """None where the family has no fixed variance to test.

    The test is Dean and Lawless's (1989), weighted so that neither tiny nor huge means rule it. It is
    conditional on each total in the largest grouping, which frees it from that grouping's intercept.
    """
    regression = laplace.regression
    if "trials" in regression.response.arrays:
        return _among_trials(laplace)
    if regression.family.overdispersed_alternative is None:
        return None
    y, weights, rows = regression.response.value, regression.response.weights, regression.response.count
    eta, used, group = regression.link(laplace.mode), laplace.gamma.sum(), None
    for number, (grouping, moments) in enumerate(
        zip(regression.groupings, laplace.effects.each, strict=True)
    ):
        eta = eta + grouping.matrix(1) @ moments.effects.ravel()
        has_intercept = number == 0 and (grouping.values[:, 0] == 1).all()
        used += moments.effective_parameters[int(has_intercept) :].sum()
        group = grouping.codes if has_intercept else group
    mean, leverage = regression.family.link.inverse(eta), np.full(len(y), min(used / rows, 1))
    if group is not None:
        share = mean / np.bincount(group, weights * mean)[group]
        mean, leverage = share * np.bincount(group, weights * y)[group], share + (1 - share) * leverage
    scaled = weights / (1 + mean)
    excess = scaled @ ((y - mean) ** 2 - y + leverage * mean)
    expected = scaled * mean * (1 - leverage)
    df = expected @ (mean / (1 + mean))  # half the variance of ``excess``
    return Dispersion.of(excess, expected.sum(), df)


def _among_trials(laplace: Laplace) -> Dispersion | None:
    """The same for a row's events among its trials, by Dean's (1992) test. A lone trial shows nothing."""
    regression = laplace.regression
    if regression.group is not None:
        return None
    share, trials, copies = (
        regression.response.value,
        regression.response.arrays["trials"],
        regression.family.copies(regression.response),
    )
    risk, design = (
        regression.family.link.inverse(regression.link(laplace.mode)).clip(TINY, 1 - TINY),
        regression.design,
    )
    variance, error = risk * (1 - risk), share - risk
    leverage = trials * variance * np.einsum("ij,ij->i", design @ laplace.covariance, design)
    each = (trials**2 * error**2 + trials * (risk * error - share * (1 - risk))) / variance + (
        trials - 1
    ) * leverage
    # Dividing by the trials keeps the largest rows from ruling the test.
    excess, expected = copies @ (each / trials.clip(1)), copies @ ((1 - leverage) * (trials > 1))
    df = copies @ ((1 - leverage) * (1 - 1 / trials.clip(1)))
    return Dispersion.of(excess, expected, df)
