"""semireg beside its peers, in one run, with accuracy beside processor time.

Usage: python benchmarks/peers.py [name ...]. The R peers need Rscript with mgcv, lme4 and survival. Bambi,
pyGAM and lifelines run in the environment that `make bench` builds, or under the interpreter that PEER_PYTHON
names.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from common import continuous, data_folder, isic, isic_path, peak_megabytes, print_row, seconds, timed

import semireg
from semireg.inference.diagnostics import convergence
from semireg.inference.methods.toolchain import compile_program, find_cmdstan

FORMULA = "target ~ age + sex + site"
PRIOR = semireg.Normal(0, 5)
AGES = np.arange(20, 90, 10)


def report(work, ours, peer, theirs, accuracy):
    print_row(
        work,
        seconds(ours),
        peer,
        seconds(theirs),
        f"{theirs / ours:.3g}" if theirs < 999 * ours else f"{theirs / ours:,.0f}",
        accuracy,
    )


def limit_error(limits, exact):
    """The worst error of a 95% limit, in posterior SDs."""
    return np.abs((np.asarray(limits) - exact.conf_int().to_numpy()) / exact.bse.to_numpy()[:, None]).max()


@cache
def isic_exact():
    return semireg.fit(FORMULA, isic(), semireg.MCMC(draws=25_000), prior=PRIOR)


def run_peer(name, data, *arguments):
    """The seconds and the result of a function in peer_fits.py, which runs in the peers' environment."""
    python, script = (
        os.environ.get("PEER_PYTHON", ".venv-peers/bin/python"),
        Path(__file__).with_name("peer_fits.py"),
    )
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder) / "d.csv", index=False)
        subprocess.run([python, "-W", "ignore", script, name, folder, *map(str, arguments)], check=True)
        with np.load(Path(folder) / "result.npz") as saved:
            return float(saved["elapsed"]), saved["result"]


def limits_of(draws):
    return np.quantile(draws, [0.025, 0.975], axis=(0, 1)).T


def run_r(code, data):
    """Run R code that finds the table in ``d`` and prints numbers."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(Path(folder) / "d.csv", index=False)
        script = f"d <- read.csv('d.csv', stringsAsFactors=TRUE); {code}"
        output = subprocess.run(
            ["Rscript", "-e", script], cwd=folder, capture_output=True, text=True, check=True
        )
    return np.array(output.stdout.split(), float)


def isic_point():
    data, exact = isic(), isic_exact()
    ours, fit = timed(lambda: semireg.fit(FORMULA, data, prior=PRIOR), 20)
    theirs, peer = timed(lambda: smf.logit(FORMULA, data).fit(disp=0), 20)
    errors = limit_error(fit.conf_int(), exact), limit_error(peer.conf_int().loc[fit.params.index], exact)
    report(
        "`tmvi`, ISIC", ours, "statsmodels", theirs, "limits off by {:.2f} SD; peer {:.2f}".format(*errors)
    )
    row = data.head(1)
    ours, found = timed(lambda: fit.predict(row, interval=True), 200)
    theirs, expected = timed(lambda: peer.get_prediction(row).summary_frame(), 200)
    gap = abs(found["mean"].iloc[0] - expected["predicted"].iloc[0])
    report("`predict(interval=True)`, one row", ours, "statsmodels", theirs, f"risks differ by {gap:.1g}")


def isic_samplers():
    """The peers run one chain, since each takes about a minute."""
    from cmdstanpy import CmdStanModel

    data, exact = isic(), isic_exact()
    quick, fit = timed(lambda: semireg.fit(FORMULA, data, prior=PRIOR), 20)
    elapsed, sampled = timed(lambda: semireg.fit(FORMULA, data, "mcmc", prior=PRIOR))
    ours, own = 1000 * elapsed / sampled.diagnostics["ess"], limit_error(sampled.conf_int(), exact)

    def report_sampler(name, elapsed, draws):
        accuracy = f"limits off by {own:.2f} SD; peer {limit_error(limits_of(draws), exact):.2f}"
        report(
            "`mcmc`, ISIC, 1,000 effective draws",
            ours,
            name,
            1000 * elapsed / convergence(draws)[1].min(),
            accuracy,
        )

    elapsed, draws = run_peer("bambi_draws", data, FORMULA, 5, "process_time", 1)
    errors = limit_error(fit.conf_int(), exact), limit_error(limits_of(draws), exact)
    report(
        "`tmvi`, ISIC",
        quick,
        "Bambi, nutpie, one chain",
        elapsed,
        "limits off by {:.2f} SD; peer {:.2f}".format(*errors),
    )
    report_sampler("Bambi, nutpie", elapsed, draws)

    design = smf.logit(FORMULA, data)
    x = pd.DataFrame(design.exog, columns=design.exog_names)[fit.params.index[1:]]
    with tempfile.TemporaryDirectory() as folder:
        compile_program(
            Path(__file__).with_name("plain_logit.stan").read_text(), find_cmdstan(), Path(folder) / "plain"
        )
        inputs = {"N": len(x), "K": x.shape[1], "X": x.to_numpy().tolist(), "y": data.target.tolist()}
        (Path(folder) / "data.json").write_text(json.dumps(inputs))
        model = CmdStanModel(exe_file=Path(folder) / "plain")
        elapsed, result = timed(
            lambda: model.sample(Path(folder) / "data.json", seed=0, chains=1, show_progress=False),
            1,
        )
    report_sampler("plain Stan", elapsed, result.draws()[..., -len(fit.params) :].swapaxes(0, 1))


def german():
    folder = data_folder() / "posteriordb"
    table = pd.read_csv(folder / "german.data-numeric", sep=r"\s+", header=None)
    x = table.iloc[:, :24].set_axis([f"x{i + 1}" for i in range(24)], axis=1)
    data, formula = ((x - x.mean()) / x.std(ddof=0)).assign(y=table[24] - 1), "y ~ " + " + ".join(x)
    ours, fit = timed(lambda: semireg.fit(formula, data, prior=semireg.Normal(0, 1)))
    theirs, draws = run_peer("bambi_draws", data, formula, 1)
    reference = pd.read_csv(folder / "german_credit-logistic.summary.csv", index_col=0).loc[fit.params.index]
    errors = [
        ((means - reference["mean"]) / reference["sd"]).abs().max()
        for means in (fit.params, draws.mean((0, 1)))
    ]
    report(
        "`tmvi`, German credit",
        ours,
        "Bambi, nutpie",
        theirs,
        "means off by {:.3f} SD; peer {:.3f}".format(*errors),
    )


def million():
    formula, data = continuous(1_000_000, 20)
    theirs, peer = timed(lambda: smf.logit(formula, data).fit(disp=0), 3, 6)
    memory = peak_megabytes(lambda: smf.logit(formula, data).fit(disp=0))
    for method in ("mle", "gauss_vi", "evidence_ard", "tmvi"):

        def work(method=method):
            return semireg.fit(formula, data, method)

        ours, fit = timed(work, 3)
        gaps = (fit.conf_int() - peer.conf_int()).div(peer.bse, axis=0)
        accuracy = f"limits within {gaps.abs().max().max():.2f} SD"
        report(
            f"`{method}`, 1,000,000 x 20",
            ours,
            "statsmodels",
            theirs,
            f"{accuracy}; {peak_megabytes(work):.0f} MB, peer {memory:.0f}",
        )
    ours, found = timed(lambda: fit.predict(data, interval=True), 3)
    theirs, expected = timed(lambda: peer.get_prediction(data).summary_frame(), 3)
    gap = np.abs(found.to_numpy() - expected[["predicted", "ci_lower", "ci_upper"]].to_numpy()).max()
    memory = peak_megabytes(lambda: fit.predict(data, interval=True))
    report(
        "`predict(interval=True)`, 1,000,000 rows",
        ours,
        "statsmodels",
        theirs,
        f"within {gap:.1g}; {memory:.0f} MB",
    )


def smooth():
    data = (
        pd.read_csv(isic_path())
        .dropna(subset="age_approx")
        .rename(columns={"age_approx": "age"})[["target", "age"]]
    )
    ours, fit = timed(lambda: semireg.fit("target ~ s(age)", data), 20)
    code = """suppressMessages(library(mgcv))
    t <- replicate(3, sum(system.time(m <<- gam(target ~ s(age), binomial, d, method='REML'))[1:2]))
    p <- predict(m, data.frame(age=seq(20, 80, 10)), se.fit=TRUE); cat(min(t), p$fit, p$se.fit)"""
    (theirs,), curve, se = np.split(run_r(code, data), [1, 8])
    error = np.abs((fit.predict({"age": AGES}, which="linear") - curve) / se).max()
    report("`tmvi`, `s(age)`, ISIC", ours, "mgcv", theirs, f"within {error:.2f} SE of mgcv")
    theirs, risk = run_peer("pygam_risks", data, *AGES)
    other = np.abs((np.log(risk / (1 - risk)) - curve) / se).max()
    report(
        "`tmvi`, `s(age)`, ISIC",
        ours,
        "pyGAM, grid search",
        theirs,
        f"within {error:.2f} SE of mgcv; peer {other:.2f}",
    )


def surface():
    rng = np.random.default_rng(41)
    x, z = rng.normal(size=(2, 20_000))
    shapes = {
        "a saddle": np.sin(1.5 * x) * np.tanh(z) + 0.4 * z - 0.5,
        "a bump": 2 * np.exp(-(x**2 + z**2) / 2) - 1.5,
        "two curves": np.sin(x) + 0.3 * z**2 - 1,
        "a plane": 0.5 * x - 0.3 * z,
    }
    code = """suppressMessages(library(mgcv))
    t <- replicate(3, sum(system.time(m <<- gam(y ~ te(x, z), binomial, d, method='REML'))[1:2]))
    p <- predict(m, d[1:200, ], se.fit=TRUE); cat(min(t), p$fit, p$se.fit)"""
    for name, eta in shapes.items():
        data = pd.DataFrame({"x": x, "z": z, "y": (eta > rng.logistic(size=len(x))).astype(int)})
        ours, fit = timed(partial(semireg.fit, "y ~ te(x, z)", data), 5)
        (theirs,), values, se = np.split(run_r(code, data), [1, 201])
        errors = np.abs((fit.predict(data.head(200), which="linear") - values) / se)
        accuracy = f"{errors.mean():.2f} SE from mgcv, at most {errors.max():.2f}"
        report(f"`tmvi`, `te(x, z)`, 20,000 rows, {name}", ours, "mgcv", theirs, accuracy)


def patients():
    data = isic()
    ours, fit = timed(lambda: semireg.fit(FORMULA + " + (1 | patient_id)", data), 3)
    code = """suppressMessages(library(lme4))
    t <- system.time(m <- glmer(target ~ age + sex + site + (1 | patient_id), d, binomial, nAGQ=15))
    cat(sum(t[1:2]), sqrt(unlist(VarCorr(m))))"""
    theirs, sd = run_r(code, data)
    report(
        "`tmvi`, random intercept, ISIC",
        ours,
        "lme4, `nAGQ=15`",
        theirs,
        f"patient SD {fit.scales.iloc[0]:.2f}; peer {sd:.2f}",
    )


def network():
    from sklearn.neural_network import MLPClassifier

    train, test = (pd.read_csv(data_folder() / "tabular" / f"Pima.{part}.csv") for part in ("tr", "te"))
    x = train.drop(columns="type")
    scaled, new = ((part[x.columns] - x.mean()) / x.std(ddof=0) for part in (train, test))
    for hidden in (2, 10):
        ours, fit = timed(
            lambda h=hidden: semireg.fit(f"type ~ mlp(., hidden={h})", train, semireg.EvidenceARD(1))
        )
        peer = MLPClassifier(hidden, "tanh", solver="lbfgs", alpha=0.01, max_iter=800, random_state=0)
        theirs, _ = timed(lambda peer=peer: peer.fit(scaled, train.type))
        risks = fit.predict(test), peer.predict_proba(new)[:, 1].clip(1e-12, 1 - 1e-12)
        scores = [np.log(np.where(test.type == "Yes", risk, 1 - risk)).mean() for risk in risks]
        report(
            f"`evidence_ard`, {hidden} hidden units, Pima",
            ours,
            "scikit-learn",
            theirs,
            "test log score {:.3f}; peer {:.3f}".format(*scores),
        )


def normal_columns(rng):
    data = pd.DataFrame(rng.normal(size=(100_000, 20))).add_prefix("x")
    return data, " + ".join(data)


def survival():
    rng = np.random.default_rng(0)
    data, terms = normal_columns(rng)
    death = rng.weibull(1.3, len(data)) * np.exp(data @ rng.normal(0, 0.15, 20))
    lost = rng.exponential(2, len(data))
    data = data.assign(time=np.minimum(death, lost), event=(death < lost) * 1)
    ours, fit = timed(lambda: semireg.fit(f"Surv(time, event) ~ {terms}", data), 3)
    code = """library(survival)
        used <- replicate(3, sum(system.time(model <<- coxph(Surv(time, event) ~ ., d))[1:2]))
        cat(min(used), coef(model))"""
    in_r = run_r(code, data)
    for peer, (theirs, found) in {
        "R's `coxph`": (in_r[0], in_r[1:]),
        "lifelines": run_peer("lifelines_cox", data),
    }.items():
        gap = ((fit.params - found) / fit.bse).abs().max()
        report("`tmvi`, survival, 100,000 x 20", ours, peer, theirs, f"means within {gap:.2f} SD")


def classes():
    rng = np.random.default_rng(0)
    x, terms = normal_columns(rng)
    data = x.assign(y=(x.to_numpy() @ rng.normal(0, 0.2, (20, 7)) + rng.gumbel(size=(len(x), 7))).argmax(1))
    ours, fit = timed(lambda: semireg.fit(f"y ~ {terms}", data, family="multinomial"), 3, 9)
    theirs, peer = timed(lambda: sm.MNLogit(data.y, sm.add_constant(x)).fit(disp=0), 3, 9)
    gap = ((fit.params - peer.params.to_numpy().T.ravel()) / fit.bse).abs().max()
    report("`tmvi`, 7 classes, 100,000 x 20", ours, "statsmodels", theirs, f"means within {gap:.2f} SD")


def cold_start():
    columns = "['age_approx', 'sex', 'anatom_site_general_challenge']"
    read = f"import pandas; d = pandas.read_csv({str(isic_path())!r}).dropna(subset={columns})"
    read += f"; f = 'target ~ ' + '+'.join({columns})"
    scripts = (
        "import semireg; print(semireg.fit(f, d).summary())",
        "import statsmodels.formula.api as smf; print(smf.logit(f, d).fit().summary())",
    )
    ours, theirs = (
        timed(
            lambda s=script: subprocess.run(
                [sys.executable, "-c", f"{read}; {s}"], check=True, capture_output=True
            ),
            5,
            10,
        )[0]
        for script in scripts
    )
    report("New process: import, read ISIC, fit, summary", ours, "statsmodels", theirs, "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print_row("Work", "semireg", "Peer", "Its time", "Times as fast", "Accuracy", header=True)
    for benchmark in (
        isic_point,
        isic_samplers,
        german,
        million,
        smooth,
        surface,
        patients,
        network,
        survival,
        classes,
        cold_start,
    ):
        if benchmark in (smooth, surface, patients, survival) and not shutil.which("Rscript"):
            print(f"{benchmark.__name__}: not run, since Rscript is not installed", file=sys.stderr)
        elif benchmark.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            benchmark()
