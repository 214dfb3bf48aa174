"""Natural splines, and bases on tied values."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from entry_points import mle, reloaded
from numpy.testing import assert_allclose
from statsmodels.regression.linear_model import OLS

from semireg import SemiregError

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.lognormal(size=300)})
DATA["tied"] = DATA.x.where(RNG.random(300) > 0.41, 0)
DATA["y"] = np.sqrt(DATA.tied) + np.log(DATA.x) + RNG.normal(size=300)


def truncated_powers(x, knots):
    """Harrell's basis for a restricted cubic spline."""
    *inner, before, last = knots
    cube = {knot: np.maximum(x - knot, 0) ** 3 for knot in knots}
    curves = [
        cube[k] - (cube[before] * (last - k) - cube[last] * (before - k)) / (last - before) for k in inner
    ]
    return np.column_stack([np.ones(len(x)), x, *curves])


@pytest.mark.parametrize(
    ("term", "knots"),
    [
        ("ns(x, 3)", DATA.x.quantile([0, 1 / 3, 2 / 3, 1])),
        ("ns(x, knots=c(1, 2), Boundary.knots=c(0.5, 4))", [0.5, 1, 2, 4]),
        ("rcs(x, 3)", DATA.x.quantile([0.1, 0.5, 0.9])),
        ("rcs(x)", DATA.x.quantile([0.05, 0.275, 0.5, 0.725, 0.95])),
        ("rcs(x, c(0.5, 1, 3))", [0.5, 1, 3]),
    ],
)
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_natural_splines_match_truncated_powers(term, knots):
    expected = OLS(DATA.y, truncated_powers(DATA.x, list(knots))).fit()
    fit = reloaded(mle(f"y ~ {term}", DATA, family="gaussian"), disclose=True)
    for rows in (slice(None), slice(1), slice(0)):
        assert_allclose(fit.predict(DATA[rows]), expected.fittedvalues[rows], atol=1e-8)


@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_ties_at_a_boundary_leave_the_knots_to_the_other_values():
    inside = DATA.tied[(DATA.tied > 0) & (DATA.tied < DATA.tied.max())]
    expected = smf.ols(f"y ~ bs(tied, knots={inside.quantile([1 / 3, 2 / 3]).tolist()})", DATA).fit()
    assert_allclose(mle("y ~ bs(tied, df=5)", DATA, family="gaussian").params, expected.params, rtol=1e-6)


@pytest.mark.parametrize(
    "term", ["bs({}, df=5)", "ns({}, 5)", "rcs({}, 6)", "cr({}, df=5, constraints='center')"]
)
@pytest.mark.filterwarnings("ignore:save.. will refuse")
def test_a_basis_fits_tied_values_or_names_the_ties(term):
    data = DATA.assign(five=DATA.tied.round().clip(0, 4))
    for column in ("tied", "I(-tied)", "tied.clip(0, 2)"):
        assert len(mle(f"y ~ {term.format(column)}", data, family="gaussian").params) == 6
    with pytest.raises(SemiregError, match=r"ties leave too few distinct values.*there are 5.*are 0"):
        mle(f"y ~ {term.format('five')}", data, family="gaussian")
