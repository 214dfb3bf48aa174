"""Maximum likelihood on R's own tables, against survival 3.5-3, nnet 7.3-18, lme4 1.1-31 and mgcv 1.8-41."""

import numpy as np
import pandas as pd
import pytest
from entry_points import mle
from numpy.testing import assert_allclose

pytestmark = pytest.mark.filterwarnings("ignore:dropped", "ignore:cluster-robust intervals from only")


@pytest.fixture
def read(shared_data):
    def table(name):
        if not (path := shared_data / "r" / f"{name}.csv").exists():
            pytest.skip(f"needs r/{name}.csv; see data-raw/README.md")
        return pd.read_csv(path)

    return table


LUNG = "Surv(time, status) ~ age + sex + ph_ecog"
ROTTERDAM = (
    "Surv(months, event) ~ I((age/100)**3) + I((age/100)**3 * log(age/100)) + meno + size_gt20 + size_gt50"
    " + I(nodes**-0.5) + I(er/1000) + hormon"
)
WEIGHTED = [0.0132437, 0.685929, 0.428667]
# The table, the formula, options, and coxph's coefficients and standard errors
COX = {
    "ties": ("lung", LUNG, {}, [0.0110668, 0.552612, 0.463728], [0.00926741, 0.167739, 0.113577]),
    "strata": (
        "lung",
        "Surv(time, status) ~ age + ph_ecog + strata(sex)",
        {},
        [0.0105663, 0.462424],
        [0.00924137, 0.114761],
    ),
    "frequencies": ("lung", LUNG, {"weights": "w"}, WEIGHTED, [0.00810754, 0.142711, 0.0950788]),
    "sampling": ("lung", LUNG, {"sampling_weights": "w"}, WEIGHTED, [0.0104561, 0.174874, 0.122053]),
    "node-positive": (
        "rotterdam_ra",
        ROTTERDAM,
        {},
        [1.07392, 9.13296, 0.462778, 0.234452, 0.30719, -1.73722, -0.337703, -0.346554],
        [0.397896, 2.644, 0.123171, 0.0794806, 0.0843456, 0.144761, 0.133809, 0.0843168],
    ),
    "smooths": (
        "rotterdam_ra",
        "Surv(months, event) ~ s(age) + s(log(nodes)) + meno + size_gt20 + size_gt50 + hormon",
        {},
        [0.376111, 0.243815, 0.298546, -0.352484],
        [0.127752, 0.0795123, 0.0848643, 0.0845593],
    ),
    "rotterdam": (
        "rotterdam",
        "Surv(rfstime, rfs) ~ age + meno + C(size, levels=['<=20', '>50', '20-50']) + grade + nodes + pgr"
        " + er + hormon + chemo",
        {},
        [0.003209, 0.04724, 0.6483, 0.3582, 0.3236, 0.07416, -1.044e-4, -1.611e-5, -0.1319, -0.08705],
        [0.003283, 0.08534, 0.08229, 0.05469, 0.0603, 0.004428, 9.695e-5, 9.3e-5, 0.07763, 0.06971],
    ),
    "delayed entry": (
        "mgus2",
        "Surv(entry_age_months, exit_age_months, death) ~ sex + hgb + mspike",
        {},
        [0.496531, -0.145063, 0.00436765],
        [0.0676538, 0.0172189, 0.0592565],
    ),
    "competing risks": (
        "mgus2",
        "Surv(etime, event, censored='censored') ~ age + sex + mspike",
        {},
        [0.0652003, 0.388899, -0.0592603, 0.0163522, -0.00503002, 0.884078],
        [0.00364873, 0.0699276, 0.0638686, 0.00837395, 0.18845, 0.165211],
    ),
}


def cox_fit(read, name):
    table, formula, options, *_ = COX[name]
    return mle(formula, read(table).eval("w = 1 + (age > 65)"), **options)


@pytest.mark.parametrize("name", COX)
def test_cox_models(read, name):
    fit, (*_, coefficients, errors) = cox_fit(read, name), COX[name]
    assert_allclose((fit.params - coefficients) / errors, 0, atol=0.2)
    assert_allclose(fit.bse, errors, rtol=0.05)


def test_with_few_clusters_the_jackknife_is_a_little_wider(read):
    fit, errors = mle(LUNG, read("lung"), groups="inst"), np.array([0.00688873, 0.112287, 0.117616])
    assert_allclose((fit.params - [0.0112322, 0.556593, 0.469216]) / errors, 0, atol=0.2)
    assert (fit.bse / errors).between(1, 1.15).all()


def test_curves_and_the_test_of_proportional_hazards(read):
    fit, patients = cox_fit(read, "ties"), {"age": [60, 70], "sex": ["female", "male"], "ph_ecog": [0, 2]}
    found = fit.predict(patients, times=[180, 365, 730], which="survival")
    assert_allclose(found, [[0.87247, 0.67377, 0.37668], [0.51196, 0.14402, 0.0083]], atol=0.03)
    assert_allclose(fit.check()["p_value"], [0.2156, 0.664597, 0.128922, 0.151782], atol=0.003)


def test_cumulative_incidence(read):
    patients = {"age": [60, 80], "sex": ["F", "M"], "mspike": [1.2, 2]}
    found = cox_fit(read, "competing risks").predict(patients, times=[60, 120, 240])
    assert_allclose(found["pcm"], [[0.03056, 0.06614, 0.12417], [0.06275, 0.10128, 0.12]], atol=0.03)
    assert_allclose(found["death"], [[0.12183, 0.25451, 0.48849], [0.47546, 0.73382, 0.86812]], atol=0.03)


@pytest.mark.parametrize(
    ("horizon", "observed", "expected"),
    [(24, 0.253769, [0.683611, 0.174948, 0.907707]), (60, 0.508355, [0.698527, 0.220343, 0.960752])],
)
def test_external_validation(read, horizon, observed, expected):
    found = cox_fit(read, "node-positive").evaluate(read("gbsg_ra"), horizon=horizon)["estimate"]
    assert_allclose(found.iloc[:4], [0.657899, 0.971804, *expected[:2]], atol=0.005)
    # The ratio magnifies the gap between a smooth curve and Cox's steps, so the predicted risks are compared.
    assert observed / found["observed_expected"] == pytest.approx(observed / expected[2], abs=0.005)


def test_multinomial_with_frequencies(read):
    formula = "Sat ~ C(Infl, Treatment('Low')) + C(Type, Treatment('Tower')) + C(Cont, Treatment('Low'))"
    fit = mle(formula, read("housing"), family="multinomial", reference="Low", weights="Freq")
    assert_allclose(
        fit.params["High"],
        [-0.138743, 1.61263, 0.734863, -0.735632, -0.407978, -1.41233, 0.481827],
        atol=1e-4,
    )
    assert_allclose(
        fit.bse["High"], [0.15923, 0.167132, 0.136938, 0.155271, 0.211497, 0.200149, 0.124137], atol=1e-4
    )
    assert fit.llf == pytest.approx(-1735.04193, abs=1e-4)


def test_counts_of_trials(read):
    formula = "cbind(incidence, size - incidence) ~ C(period)"
    with pytest.warns(UserWarning, match="overdispersed"):
        fit = mle(formula, read("cbpp"))
    assert_allclose([*fit.params, fit.llf], [-1.26902, -1.17076, -1.30141, -1.78228, -99.029199], atol=1e-4)
    assert_allclose(fit.bse, [0.14492, 0.291468, 0.312881, 0.413056], atol=1e-4)
    fit = mle(f"{formula} + (1 | herd)", read("cbpp"))
    assert_allclose(
        [*fit.params, *fit.scales, fit.llf],
        [-1.39922, -0.991409, -1.12781, -1.57948, 0.64752, -91.983369],
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("kind", "errors"),
    [
        ("weights", [0.705336, 0.00326336, 0.014071, 0.00782847]),
        ("sampling_weights", [0.906283, 0.00422811, 0.0179227, 0.0106042]),
    ],
)
def test_the_two_meanings_of_a_weight(read, kind, errors):
    fit = mle("type ~ glu + bmi + age", read("pima").eval("w = 1 + 2 * (type == 'No')"), **{kind: "w"})
    assert_allclose(fit.params, [-10.143, 0.0344469, 0.0791922, 0.0419343], atol=1e-4)
    assert_allclose(fit.bse, errors, atol=1e-4)


def test_a_modelled_sd(read):
    fit = mle("Reaction ~ Days", read("sleepstudy"), family="gaussian", sigma="~ Days")
    assert_allclose([*fit.params, fit.llf], [252.944, 10.058, 3.38915, 0.0904449, -938.716366], rtol=1e-5)
    assert_allclose(fit.bse, [4.77237, 1.17436, 0.0988748, 0.0185904], atol=1e-4)


def test_a_smooth_mean_and_sd(read):
    """mgcv's thin-plate basis spaces its flexibility evenly, and ours by the rows, so the SDs differ more."""
    fit = mle("accel ~ s(times, k=20)", read("mcycle"), family="gaussian", sigma="~ s(times, k=10)")
    found = fit.predict({"times": [5, 10, 15, 20, 30, 40, 50]}, which="linear")
    means, errors = (
        [-2.603, -3.207, -21.97, -113.6, 25.8, 4.059, -7.805],
        [0.573, 0.62, 2.59, 6.9, 9.19, 7.43, 5.61],
    )
    assert_allclose((found["mean"] - means) / errors, 0, atol=0.5)
    sds, errors = (
        [0.7777, 1.488, 12.21, 26.37, 30.15, 21.2, 11.04],
        [0.209, 0.228, 0.133, 0.178, 0.189, 0.192, 0.278],
    )
    assert_allclose((found["sigma"] - np.log(sds)) / errors, 0, atol=1)
