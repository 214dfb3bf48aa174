"""How often 95% intervals cover the truth with clustered rows, and beside an ``mlp()``.

Usage: python benchmarks/coverage_tabular.py [clusters | networks] [runs]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from common import print_row
from scipy import integrate, stats
from scipy.special import expit, logit

import semireg

SLOPE = 0.7


def patients(rng, family):
    """100 patients with six rows each. Half are treated, and their intercepts have SD 1 (0.5 for counts)."""
    patient = np.repeat(np.arange(100), 6)
    treated = (patient % 2).astype(float)
    eta = (
        SLOPE * treated
        - 0.5
        + rng.normal(0, 1 if family in ("bernoulli", "gaussian", "ordinal") else 0.5, 100)[patient]
    )
    y = {
        "bernoulli": lambda: eta > rng.logistic(size=600),
        "ordinal": lambda: np.digitize(eta + rng.logistic(size=600), [-1, 0, 1]),
        "gaussian": lambda: rng.normal(eta),
        "poisson": lambda: rng.poisson(np.exp(eta + 2.5)),
        "negbinomial": lambda: rng.poisson(np.exp(eta + 2.5) * rng.gamma(3, 1 / 3, 600)),
    }[family]()
    return pd.DataFrame({"patient": patient, "treated": treated, "y": y})


def population_slope(family):
    """What a model without the intercepts estimates; a logit link makes it less than ``SLOPE``."""
    if family != "bernoulli":
        return SLOPE
    risks = [
        integrate.quad(lambda b, e=eta: expit(e + b) * stats.norm.pdf(b), -9, 9)[0]
        for eta in (-0.5, SLOPE - 0.5)
    ]
    return np.diff(logit(risks))[0]


def clusters(runs):
    print_row("Family", "Allowance for patients", "Method", "Coefficient", "New outcome", header=True)
    for family in ("bernoulli", "ordinal", "gaussian", "poisson", "negbinomial"):
        designs = [
            ("none", "tmvi"),
            ("groups=", "mle"),
            ("groups=", "tmvi"),
            ("intercept", "mle"),
            ("intercept", "tmvi"),
        ]
        for allowance, method in (
            designs if family == "bernoulli" else designs[2::2] if family == "gaussian" else designs[4:]
        ):
            truth, hits, outcomes = SLOPE if allowance == "intercept" else population_slope(family), [], []
            for run in range(runs):
                rng = np.random.default_rng([run, 5])
                formula = "y ~ treated" + " + (1 | patient)" * (allowance == "intercept")
                fit = semireg.fit(
                    formula,
                    patients(rng, family),
                    method,
                    family=family,
                    groups="patient" if allowance == "groups=" else None,
                )
                lower, upper = fit.conf_int().loc["treated"]
                hits.append(lower < truth < upper)
                if family not in ("bernoulli", "ordinal"):
                    new = patients(rng, family)
                    found = fit.predict(new, interval="prediction")
                    outcomes.append(new.y.between(found.lower, found.upper).mean())
            print_row(
                family,
                allowance,
                method,
                f"{np.mean(hits):.3f}",
                f"{np.mean(outcomes):.3f}" if outcomes else "",
            )


def networks(runs):
    print_row(
        "The net's inputs are",
        "Coverage",
        "Bias, in SEs",
        "Width against the true effect as a covariate",
        header=True,
    )
    for case in ("noise", "informative", "confounded", "weakly confounded"):
        found = []
        for run in range(runs):
            rng = np.random.default_rng([run, 6])
            z = rng.normal(size=(1000, 5))
            trait = (z[:, 0] ** 2 - 1 + np.sqrt(2) * z[:, 1] * z[:, 2] + np.sqrt(2) * z[:, 3]) / np.sqrt(6)
            tie, effect = {"noise": (0, 0), "informative": (0, 1), "confounded": (0.6, 1)}.get(
                case, (0.6, 0.25)
            )
            x = tie * trait + np.sqrt(1 - tie**2) * rng.normal(size=1000)
            data = (
                pd.DataFrame(z)
                .add_prefix("z")
                .assign(x=x, trait=trait, y=SLOPE * x + effect * trait > rng.logistic(size=1000))
            )
            fit, oracle = (
                semireg.fit("y ~ x + mlp(z0, z1, z2, z3, z4)", data),
                semireg.fit("y ~ x + trait", data, "mle"),
            )
            lower, upper = fit.conf_int().loc["x"]
            found.append(
                [
                    lower < SLOPE < upper,
                    (fit.params["x"] - SLOPE) / fit.bse["x"],
                    fit.bse["x"] / oracle.bse["x"],
                ]
            )
        print_row(case, *(f"{value:.3f}" for value in np.mean(found, axis=0)))


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    for study in (clusters, networks):
        if sys.argv[1:2] in ([], [study.__name__]):
            study(int(sys.argv[2]) if len(sys.argv) > 2 else 300)
