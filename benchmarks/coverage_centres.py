"""Coverage, false positives and calibration with few centres, clustered patients and overdispersed counts.

Usage: python benchmarks/coverage_centres.py [study or "all"] [runs] [part of a row's name]

The tests run small versions of the same studies.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import stdtrit

import semireg

EFFECT = 0.5


def outcome(rng, family, eta):
    match family:
        case "gaussian":
            return rng.normal(eta)
        case "bernoulli":
            return (eta > rng.logistic(size=len(eta))).astype(int)
        case "ordinal":
            return np.digitize(eta + rng.logistic(size=len(eta)), [-1, 0, 1])
        case "poisson":
            return rng.poisson(np.exp(eta))
    return rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(eta)))


def centres(rng, family, sizes, treated, sd, intercept=0.0):
    """The first ``treated`` centres have ``t`` = 1. Neither it nor the skewed ``x`` has an effect."""
    g = np.repeat(np.arange(len(sizes)), sizes)
    y = outcome(rng, family, intercept + rng.normal(0, sd, len(sizes))[g])
    return pd.DataFrame({"g": g, "t": 1.0 * (g < treated), "x": rng.lognormal(size=len(g)), "y": y})


def skewed_sizes(rng, count, median, spread=1.0):
    return np.maximum(rng.lognormal(np.log(median), spread, count).round(), 1).astype(int)


def covers(fit, name, truth=0.0):
    """A coefficient that ARD has pruned has no limits, and claims that there is no effect."""
    lower, upper = fit.conf_int().loc[name].fillna(0.0)
    return lower <= truth <= upper


def fit_with(allowance, data, method, family):
    formula, groups = ("y ~ t", "g") if allowance == "groups=" else (f"y ~ t + {allowance}", None)
    return semireg.fit(formula, data, method, family=family, groups=groups)


def against_jackknife(data, family, method):
    """Coverage, and the width beside that of CR3 with t on one fewer than the clusters."""
    fit = semireg.fit("y ~ t", data, method, family=family, groups="g")
    plain = fit if method == "mle" else semireg.fit("y ~ t", data, "mle", family=family, groups="g")
    reference = 2 * plain.bse["t"] * stdtrit(data.g.max(), 0.975)
    return covers(fit, "t"), np.ptp(fit.conf_int().loc["t"]) / reference


def unequal_clusters(rng, family, method, count=24, treated=5):
    return against_jackknife(centres(rng, family, skewed_sizes(rng, count, 20), treated, 0.5), family, method)


def few_with_events(rng, method, exposure):
    """71 patients with about 243 rows. Five have the event in all their rows, whatever their exposure."""
    g = np.repeat(np.arange(71), skewed_sizes(rng, 71, 2.5, 0.8))
    t = rng.normal(size=71) if exposure == "normal" else rng.lognormal(size=71)
    return against_jackknife(pd.DataFrame({"g": g, "t": t[g], "y": 1 * (g < 5)}), "bernoulli", method)


def extreme_rates(rng, allowance):
    """Counts of 60 patients whose log rates have SD 1.5, so that a few patients have most of the events."""
    return (
        covers(fit_with(allowance, centres(rng, "poisson", np.full(60, 8), 30, 1.5), "mle", "poisson"), "t"),
    )


def by_centre(rng, family, method, sd=0.5, equal=True):
    """Six centres, of which three are treated."""
    data = centres(rng, family, np.full(6, 30) if equal else 5 + skewed_sizes(rng, 6, 20), 3, sd)
    return (not covers(semireg.fit("y ~ t + (1 | g)", data, method, family=family), "t"),)


def three_centres(rng, family, method, sd=0.6, equal=True, allowance="(1 | g)"):
    """The mean prediction over the observed mean, and whether the marginal effect's interval holds zero."""
    sizes = np.full(3, 80) if equal else np.array([15, 45, 180])
    data = centres(rng, family, sizes, 0, sd, -2.0 if family == "bernoulli" else 0.0)
    data["t"] = np.arange(len(data)) % 2
    fit = fit_with(allowance, data, method, family)
    effect, ratio = fit.marginal_effects(data.head(2)).loc["t"], fit.predict(data).mean() / data.y.mean()
    return ratio, abs(ratio - 1), effect.lower < 0 < effect.upper


def patients(rng, signal):
    """60 patients of eight rows, with inputs that are constant within a patient."""
    data = pd.DataFrame(rng.normal(size=(60, 3)), columns=list("abc")).assign(g=range(60), t=[0, 1] * 30)
    data["own"] = rng.normal(signal * np.sin(2 * data.a))
    data = data.loc[data.index.repeat(8)]
    return data.assign(y=rng.normal(data.own, 0.5))


def memorising(rng, term, method, signal=0.0):
    """R^2 on new patients, beside that of a fit to each patient's mean; and the treatment's coverage."""
    data, formula = patients(rng, signal), f"y ~ t + {term}"
    fit = semireg.fit(formula, data, method, family="gaussian", groups="g", progress=False)
    means = semireg.fit(formula, data.groupby("g").mean(), method, family="gaussian", progress=False)
    new = pd.concat([patients(rng, signal) for _ in range(5)], ignore_index=True)
    explained = [1 - ((new.y - one.predict(new)) ** 2).mean() / new.y.var() for one in (fit, means)]
    return *explained, covers(fit, "t")


def absent_raters(rng, family):
    """Whether the likelihood-ratio test at 5%, and AIC, take up raters who do not differ."""
    data = centres(rng, family, np.full(40, 5), 20, 1.0).assign(rater=rng.integers(15, size=200))
    one, two = (
        semireg.fit(f"y ~ t + (1 | g){more}", data, "mle", family=family) for more in ("", " + (1 | rater)")
    )
    return 2 * (two.llf - one.llf) > 3.841, two.aic < one.aic


def true_line(rng, family, skewed=False):
    """Whether AIC prefers a curve."""
    x = rng.lognormal(0, 0.6, 300) if skewed else rng.normal(size=300)
    data = {"x": x, "y": outcome(rng, family, EFFECT * x - 0.5)}
    line, curve = (semireg.fit(f"y ~ {term}", data, "mle", family=family) for term in ("x", "s(x)"))
    return (curve.aic < line.aic - 1e-3,)


def risk_ratio(rng, method):
    """Poisson on a common binary outcome. The width is beside that under ``mle``."""
    data = pd.DataFrame({"g": range(600), "t": [0, 1] * 300})
    data["y"] = 1 * (rng.random(600) < 0.6 * 1.25**data.t)
    fit, plain = (semireg.fit("y ~ t", data, m, family="poisson", groups="g") for m in (method, "mle"))
    return covers(fit, "t", np.log(1.25)), fit.bse["t"] / plain.bse["t"]


def poisson_fit(rng, counts, method, rows=300, term=""):
    """Coverage, the mean prediction over the observed mean, and whether ``negbinomial`` was named."""
    p, x = np.arange(rows) // 5, rng.lognormal(0, 0.5, rows)
    mean = np.exp(1 + EFFECT * x + (rng.normal(0, 0.5, rows)[p] if term else 0))
    mean *= {
        "Poisson": 1,
        "overdispersed": rng.gamma(2, 0.5, rows),
        "zero rows": rng.random(rows) < 0.6,
        "zero patients": (rng.random(rows) < 0.6)[p],
    }[counts]
    data = pd.DataFrame({"p": p, "x": x, "y": rng.poisson(mean)})
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = semireg.fit(f"y ~ x{term}", data, method, family="poisson")
    named = any("negbinomial" in str(warning.message) for warning in caught)
    return covers(fit, "x", EFFECT), fit.predict().mean() / data.y.mean(), named


# Each study's figures, and its settings.
STUDIES = {
    unequal_clusters: (
        ("Coverage", "Width over CR3's"),
        [
            ("gaussian", "mle"),
            ("gaussian", "tmvi"),
            ("bernoulli", "mle"),
            ("bernoulli", "tmvi"),
            ("poisson", "mle"),
            ("negbinomial", "tmvi"),
            ("ordinal", "mle"),
            ("gaussian", "mle", 10, 3),
            ("gaussian", "mle", 24, 2),
            ("gaussian", "mle", 24, 1),
        ],
    ),
    few_with_events: (
        ("Coverage", "Width over CR3's"),
        [("mle", "normal"), ("tmvi", "normal"), ("mle", "log-normal")],
    ),
    extreme_rates: (("Coverage",), [("groups=",), ("(1 | g)",)]),
    by_centre: (
        ("False positives",),
        [
            ("gaussian", "mle"),
            ("gaussian", "mle", 0.15, False),
            ("gaussian", "mle", 0.5, False),
            ("bernoulli", "mle"),
            ("poisson", "mle"),
            ("negbinomial", "mle", 0.5, False),
            ("ordinal", "mle", 1.0, False),
            ("gaussian", "evidence_ard"),
            ("gaussian", "tmvi"),
            ("bernoulli", "tmvi", 1.0, False),
        ],
    ),
    three_centres: (
        ("Predicted over observed", "Mean distance from 1", "Marginal effect's coverage"),
        [
            ("poisson", "tmvi"),
            ("bernoulli", "tmvi", 1.0, False),
            ("poisson", "mle", 1.0, False),
            ("poisson", "tmvi", 1.0, False, "groups="),
        ],
    ),
    memorising: (
        ("R² on new patients", "The same from their means", "Coverage"),
        [("mlp(a, b, c)", "tmvi"), ("s(a)", "mle"), ("s(a)", "tmvi", 1.5), ("mlp(a, b, c)", "mle", 1.5)],
    ),
    absent_raters: (("The test rejects", "AIC prefers raters"), [("gaussian",), ("bernoulli",)]),
    true_line: (("AIC prefers the curve",), [("gaussian",), ("bernoulli",), ("poisson", True)]),
    risk_ratio: (("Coverage", "SE over `mle`'s"), [("tmvi",)]),
    poisson_fit: (
        ("Coverage", "Predicted over observed", "Names `negbinomial`"),
        [
            ("Poisson", "tmvi"),
            ("overdispersed", "tmvi"),
            ("overdispersed", "tmvi", 50),
            ("zero rows", "tmvi"),
            ("Poisson", "mle", 300, " + (1 | p)"),
            ("zero rows", "mle", 300, " + (1 | p)"),
            ("zero patients", "mle", 300, " + (1 | p)"),
            ("zero rows", "tmvi", 300, " + (1 | p)"),
        ],
    ),
}


def results(study, setting, runs):
    """A row for each run. Under ``mle`` a table with separation has no fit, and is left out."""
    found = []
    with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
        for run in range(runs):
            try:
                found.append(study(np.random.default_rng([run, 14]), *setting))
            except semireg.SemiregError:
                continue
    return np.array(found, float)


if __name__ == "__main__":
    from common import print_row

    name, runs, part = sys.argv[1:] + ["all", "400", ""][len(sys.argv) - 1 :]
    for study, (figures, settings) in STUDIES.items():
        if name in ("all", study.__name__):
            print_row(study.__name__, "Fits", *figures, header=True)
            for setting in settings:
                if part in (label := ", ".join(map(str, setting))):
                    found = results(study, setting, int(runs))
                    print_row(
                        label.replace("|", "\\|"), len(found), *(f"{value:.3f}" for value in found.mean(0))
                    )
