"""The studies of docs/multilevel.md. Times are processor seconds.

Usage: python benchmarks/multilevel.py [STUDY [part of a row's name]]. The peers are those of ``peers.py``.
"""

import resource
import sys
import time
import warnings

import numpy as np
import pandas as pd
from common import continuous, data_folder, peak_megabytes, print_row, seconds, timed
from coverage_centres import outcome, results
from peers import run_peer, run_r

import semireg
from semireg.inference.diagnostics import convergence

SEED = 2  # the methods were tuned on seed 1
PATIENCE = 21  # Bambi is stopped after so many times our seconds
LIMITS = [0.025, 0.975]
LONG_RUN = semireg.MCMC(2, 10_000)
# The limits of these have such long tails that Stan's own error would be 0.05 to 0.1 SD after that run.
LONGER_RUNS = {
    "Slopes in 5 groups, 30 rows": semireg.MCMC(2, 60_000),
    "Two smooths, few events": semireg.MCMC(2, 60_000),
    "30 rows, nested, counts": semireg.MCMC(2, 30_000),
}


def processor_time():
    """Of this process and of the children that have ended, which Stan's chains are."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def table(rng, family, g, sd, slope_sd=0.0, other=None, other_sd=0.0, base=-0.5):
    """The slope of ``x`` is 0.5. ``t`` is given to every other group of ``g``, and ``h`` is ``other``."""
    data = pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "t": g % 2})
    intercepts, rest = rng.normal(size=(2, g.max() + 1))[:, g]
    eta = (
        base
        + 0.3 * data.t
        + sd * intercepts
        + data.x * (0.5 + slope_sd * (0.3 * intercepts + 0.91**0.5 * rest))
    )
    if other is not None:
        data["h"] = other
        eta += rng.normal(0, other_sd, other.max() + 1)[other]
    return data.assign(y=outcome(rng, family, eta))


def in_groups(count, size):
    return np.arange(count).repeat(size)


def chosen(rows, part):
    return {name: row for name, row in rows.items() if part in name}.items()


# lme4 1.1-31: the coefficients, their standard errors, and the SDs.
LME4 = {
    "sleepstudy": (
        "Reaction ~ Days + (Days | Subject)",
        "gaussian",
        ([251.405, 10.4673], [6.8246, 1.54579], [25.5918, 24.7407, 5.92214]),
    ),
    "epil": (
        "y ~ np.log(base / 4) + trt + visit + (visit | subject)",
        "poisson",
        (
            [-0.00193891, 1.01137, -0.329825, -0.252647],
            [0.209876, 0.100255, 0.150315, 0.163877],
            [0.520488, 0.738519],
        ),
    ),
}


def references(part):
    print_row("Data", "Method", "Coefficients off by, SE", "SDs off by", header=True)
    for name, (formula, family, (params, errors, sds)) in chosen(LME4, part):
        for method in ("mle", "tmvi"):
            fit = semireg.fit(
                formula, pd.read_csv(data_folder() / "r" / f"{name}.csv"), method, family=family
            )
            off = np.abs((fit.params - params) / errors).max(), np.abs(fit.scales[: len(sds)] / sds - 1).max()
            print_row(name, f"`{method}`", f"{off[0]:.3f}", f"{off[1]:.1%}")


def slope_covered(rng, family, method, rows, slope_sd):
    data = table(rng, family, in_groups(20, rows), 0.7, slope_sd)
    fit = semireg.fit("y ~ x + t + (x | g)", data, method, family=family, progress=False)
    lower, upper = fit.conf_int().loc["x"]
    return lower < 0.5 < upper, fit.converged


# The family, the method, each group's rows and the slopes' SD; then the runs.
COVERAGE = {
    ("gaussian", "mle", 8, 0.4): 600,
    ("gaussian", "mle", 8, 0.1): 300,
    ("bernoulli", "mle", 25, 0.5): 300,
    ("gaussian", "tmvi", 8, 0.4): 150,
}


def coverage(part):
    print_row("Family", "Method", "Rows a group", "Slopes' SD", "Runs", "Coverage", "Converged", header=True)
    for setting, runs in COVERAGE.items():
        if part in str(setting):
            found = results(slope_covered, setting, runs)
            print_row(*setting, len(found), *(f"{share:.3f}" for share in found.mean(0)))


def hard_cases(seed):
    """Each one's right-hand side, family and rows."""
    rng, intercept = np.random.default_rng(seed), "x + t + (1 | g)"
    curved = pd.DataFrame({"x": rng.normal(size=250), "z": rng.uniform(-2, 2, 250)})
    curved["y"] = outcome(rng, "bernoulli", np.sin(1.5 * curved.z) + 0.5 * curved.x - 2.5)
    raters = rng.integers(5, size=240)
    return {
        "4 centres, binary": (intercept, "bernoulli", table(rng, "bernoulli", in_groups(4, 50), 0.7)),
        "An SD of 0, counts": (intercept, "poisson", table(rng, "poisson", in_groups(25, 6), 0.0)),
        "40 patients by 5 raters, binary": (
            f"{intercept} + (1 | h)",
            "bernoulli",
            table(rng, "bernoulli", in_groups(40, 6), 1.0, 0.0, raters, 0.7),
        ),
        "Slopes in 10 groups, binary": (
            "x + t + (x | g)",
            "bernoulli",
            table(rng, "bernoulli", in_groups(10, 20), 0.8, 0.5),
        ),
        "Slopes in 5 groups, 30 rows": (
            "x + (x | g)",
            "gaussian",
            table(rng, "gaussian", in_groups(5, 6), 1.0, 0.5),
        ),
        "Rare events in 100 patients": (
            intercept,
            "bernoulli",
            table(rng, "bernoulli", in_groups(100, 3), 1.5, base=-3.5),
        ),
        "Two smooths, few events": ("s(x) + s(z)", "bernoulli", curved),
        "30 rows, nested, counts": (
            "x + (1 | h/g)",
            "poisson",
            table(rng, "poisson", in_groups(10, 3), 0.5, 0.0, in_groups(10, 3) // 3, 0.5, 0.5),
        ),
    }


def reported(fit, data):
    """The 95% limits of the coefficients, the scales, and the link scale at 8 rows, each with an SD."""
    draws, state, rows = fit.draws(), fit._state, slice(None, None, len(data) // 8)
    links = fit.predict(data.iloc[rows], which="linear", interval=True)[["lower", "upper"]]
    links["sd"] = state.posterior.sd(fit._training.design.values[rows])
    limits = draws.quantile(LIMITS).T.set_axis(["lower", "upper"], axis=1).assign(sd=draws.std())
    return pd.concat([limits, links.rename(index="row {}".format)])


def limit_errors(fit, data, exact):
    return (reported(fit, data) - exact)[["lower", "upper"]].div(exact.sd, axis=0).abs().max(axis=1)


def hard(part):
    print_row("Posterior", "Stan's effective draws", "`tmvi`", "Time", "`gauss_vi`", header=True)
    for name, (terms, family, data) in chosen(hard_cases(SEED), part):

        def fit_by(method, terms=terms, data=data, family=family):
            with warnings.catch_warnings(record=True, action="always") as caught:
                fit = semireg.fit(f"y ~ {terms}", data, method, family=family, progress=False)
            return fit, ", warns" * bool(caught)

        stan = fit_by(LONGER_RUNS.get(name, LONG_RUN))[0]
        elapsed, flow = timed(lambda: fit_by("tmvi"), 1, clock=processor_time)
        errors = [
            f"{limit_errors(fit, data, reported(stan, data)).max():.2f}{warns}"
            for fit, warns in (flow, fit_by("gauss_vi"))
        ]
        print_row(name, f"{stan.diagnostics['ess']:,.0f}", errors[0], seconds(elapsed), errors[1])


def large_cases(seed):
    rng = np.random.default_rng(seed)
    return {
        "`(x \\| g)`, 20,000 rows, 2,000 groups": (
            "y ~ x + t + (x | g)",
            table(rng, "bernoulli", in_groups(2000, 10), 1.0, 0.5),
        ),
        "2,000 by 600 crossed groups, 10,000 rows": (
            "y ~ x + t + (1 | g) + (1 | h)",
            table(rng, "bernoulli", in_groups(2000, 5), 1.0, 0.0, rng.integers(600, size=10_000), 0.7),
        ),
    }


def fitting(formula, data, method="tmvi", **options):
    """The seconds, and the fit."""
    return timed(
        lambda: semireg.fit(formula, data, method, progress=False, **options), 2, 1.5, processor_time
    )


def compared(part, peer):
    print_row("Binary outcome", "`tmvi`", "Its SDs", "Peer", "Its SDs", "Ratio", header=True)
    for name, (formula, data) in chosen(large_cases(SEED), part):
        ours, fit = fitting(formula, data)
        theirs, sds = peer(formula, data, PATIENCE * ours)
        more = "" if len(sds) else "more than "
        ours_sds, sds = (", ".join(f"{sd:.3f}" for sd in own) for own in (fit.scales.filter(like="sd("), sds))
        print_row(name, seconds(ours), ours_sds, more + seconds(theirs), sds, f"{more}{theirs / ours:.1f}")


def glmer(part):
    def peer(formula, data, _):
        code = f"""suppressMessages(library(lme4)); t <- system.time(m <- glmer({formula}, d, binomial))
        cat(t[1] + t[2], unlist(lapply(VarCorr(m), attr, 'stddev')))"""
        elapsed, *sds = run_r(code, data)
        return elapsed, sds

    compared(part, peer)


def bambi(part):
    compared(part, lambda formula, data, limit: run_peer("bambi_sds", data, formula, limit))


def corner_cases(seed):
    rng, one, two = np.random.default_rng(seed), "y ~ x + t + (1 | g)", "y ~ x + t + (1 | g) + (1 | h)"
    fives, patients = in_groups(10_000, 5), in_groups(2000, 5)
    lone, giant = np.append(np.arange(4999), 0), np.append(np.zeros(4500, int), 1 + in_groups(100, 5))
    for family in ("bernoulli", "gaussian"):
        found = {
            "50,000 rows in fives, SD 1": (one, table(rng, family, fives, 1.0)),
            "50,000 rows in fives, SD 0": (one, table(rng, family, fives, 0.0)),
            "2,000 by 490 groups": (
                two,
                table(rng, family, patients, 1.0, 0, rng.integers(490, size=10_000), 0.5),
            ),
            "2,000 patients in 600 hospitals": (
                two,
                table(rng, family, patients, 1.0, 0, patients % 600, 0.5),
            ),
            "One of 4,999 patients repeats": (one, table(rng, family, lone, 1.0)),
            "One group of 4,500 in 5,000 rows": (one, table(rng, family, giant, 1.0)),
            "20 centres of 1,000, slopes": (
                "y ~ x + t + (x | g)",
                table(rng, family, in_groups(20, 1000), 0.5, 0.2),
            ),
        }
        yield from ((f"{name}, {family}", (*case, family)) for name, case in found.items())


def small_cases(seed):
    """Each one's formula, rows and options."""
    rng, one, fives = np.random.default_rng(seed), "y ~ x + t + (1 | g)", in_groups(60, 5)

    def classes(g, count):
        data = table(rng, "gaussian", g, 1.0)
        eta = rng.normal(0, 0.8, (g.max() + 1, count))[g] + np.outer(data.x, np.linspace(0, 1, count))
        return one, data.assign(y=(eta + rng.gumbel(size=eta.shape)).argmax(1)), {"family": "multinomial"}

    return {
        "Binary, `(1 \\| g)`, 300 rows in 60 groups": (one, table(rng, "bernoulli", fives, 1.0), {}),
        "The same with `(x \\| g)`": ("y ~ x + t + (x | g)", table(rng, "bernoulli", fives, 1.0, 0.5), {}),
        "Gaussian, with `(1 \\| g)` in `sigma=` too": (
            one,
            table(rng, "gaussian", fives, 1.0),
            {"family": "gaussian", "sigma": "~ x + (1 | g)"},
        ),
        "3 classes, 300 rows in 60 groups": classes(fives, 3),
        "5 classes, 400 rows in 40 groups": classes(in_groups(40, 10), 5),
        "7 classes, 1,000 rows in 100 groups": classes(in_groups(100, 10), 7),
    }


def small(part):
    print_row("Case", "`tmvi`", "`mle`", header=True)
    for name, (formula, data, options) in chosen(small_cases(SEED), part):
        print_row(
            name, *(seconds(fitting(formula, data, method, **options)[0]) for method in ("tmvi", "mle"))
        )


def corners(part):
    print_row("Case", "`tmvi`", "`mle`", "Peak MB", "Warnings", header=True)
    for name, (formula, data, family) in chosen(dict(corner_cases(SEED)), part):
        with warnings.catch_warnings(record=True, action="always") as caught:
            times = [seconds(fitting(formula, data, method, family=family)[0]) for method in ("tmvi", "mle")]
        peak = peak_megabytes(lambda: semireg.fit(formula, data, family=family, progress=False))  # noqa: B023
        print_row(name, *times, f"{peak:.0f}", ", ".join({own.message.code for own in caught}))


def sampler(part):
    formula, data = continuous(30_000, 8)
    ours, fit = fitting(formula, data, "mcmc", prior=semireg.Normal(0, 5))
    theirs, draws = run_peer("bambi_draws", data, formula, 5, "process_time")
    rates = fit.diagnostics["ess"] / ours, convergence(draws).ess.min() / theirs
    print_row("Effective draws a second", "`mcmc`", "Bambi, nutpie", "Ratio", header=True)
    print_row("30,000 rows by 8", *(f"{rate:.0f}" for rate in rates), f"{rates[0] / rates[1]:.1f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", semireg.SemiregWarning)
    fitting(
        "y ~ x + (1 | g)", hard_cases(0)["Rare events in 100 patients"][2], "mle"
    )  # imports are not timed
    name, part = sys.argv[1:] + ["all", ""][len(sys.argv) - 1 :]
    for study in (references, coverage, hard, glmer, bambi, small, corners, sampler):
        if name in ("all", study.__name__):
            study(part)
