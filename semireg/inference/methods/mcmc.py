"""NUTS through cmdstanpy, in coordinates where the posterior is nearly standard normal."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from cmdstanpy import CmdStanModel

from semireg.errors import SemiregError, check_count
from semireg.families import Family
from semireg.inference.diagnostics import convergence
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import METHODS, Method, Run, Solution
from semireg.inference.methods.stan_program import stan_data
from semireg.inference.methods.toolchain import executable
from semireg.inference.posterior import Posterior
from semireg.inference.subsampling import SubsampledLikelihood
from semireg.inference.target import Target, coordinates
from semireg.util.arrays import Array
from semireg.util.files import scratch_folder
from semireg.util.notices import Notice
from semireg.util.progress import visible

_STATISTICS = {"lp": "lp__", "diverging": "divergent__", "energy": "energy__", "tree_depth": "treedepth__"}
# The limits that Vehtari et al. (2021) recommend.
_LARGEST_RHAT, _FEWEST_EFFECTIVE_A_CHAIN = 1.01, 100
_START_RANGE = 1.5  # chains start within this many posterior SDs of the mode
_LONG_RUN = 10**7  # likelihood values, past which a progress bar is worth showing


class _Attempt(NamedTuple):
    """Stan's settings. Trajectories have fewer than ``2 ** depth`` steps."""

    metric: str
    warm_up: int
    acceptance: float
    depth: int = 10


# Each is tried in turn until no transition diverges. Without learnt scales the coordinates need no tuning,
# and warm-up only finds the step size.
_PLAIN = tuple(_Attempt("unit_e", 120, acceptance) for acceptance in (0.8, 0.95, 0.995))
_HIERARCHICAL = tuple(_Attempt("diag_e", 300, acceptance) for acceptance in (0.9, 0.99))
_HIERARCHICAL_COST = 4  # a draw's relative time
# With many rows the posterior is so near normal that a quarter turn gives an independent draw, and NUTS would
# go on to a half. A quarter turn takes about this many steps, times the fourth root of the dimension.
_QUARTER_TURN, _SHORT_WARM_UP, _SHORT_ACCEPTANCE = 1.6, 60, 0.6
_LEAST_EFFECTIVE_SHARE = 0.25  # of the draws; with less, those short trajectories are given up


@METHODS.register
@dataclass(frozen=True)
class MCMC(Method):
    """NUTS in Stan: ``draws`` from each of ``chains``. After a divergence it reruns with smaller steps."""

    name = "mcmc"

    chains: int = 4
    draws: int = 1000

    def __post_init__(self) -> None:
        check_count("chains", self.chains, 1, 64)
        check_count("draws", self.draws, 10, 1_000_000)

    @property
    def title(self) -> str:
        return f"NUTS, {self.chains} chains of {self.draws:,} draws"

    def check(self, family: type[Family]) -> None:
        executable(family)

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        target = Target(laplace, SubsampledLikelihood.exact(laplace), coordinates(laplace))
        u, sampler = self._sample(laplace, target, run)
        theta, log_sds = target.space.parameters(u)
        rhats, sizes = convergence(np.hstack([theta, log_sds]).reshape(self.chains, self.draws, -1))
        rhat, ess, divergences = float(rhats.max()), float(sizes.min()), int(sampler["diverging"].sum())
        fewest = _FEWEST_EFFECTIVE_A_CHAIN * self.chains
        # R-hat's own noise is about chains / ess, and we take the worst of many.
        mixed = rhat <= _LARGEST_RHAT + self.chains / max(ess, fewest) * np.log(len(rhats) + 1)
        problems = []
        if not mixed:
            problems.append(f"R-hat is {rhat:.3f}, so the chains disagree")
        if ess < fewest:
            problems.append(f"the effective sample size is only {ess:.0f}")
        if divergences:
            problems.append(f"{divergences} transition(s) diverged")
        advice = "Intervals may be wrong: take more draws, as in MCMC(draws=4000), or simplify the model."
        notice = Notice("unreliable_mcmc", f"MCMC is unreliable here: {'; '.join(problems)}. {advice}")
        posterior = Posterior.from_draws(theta, laplace.block_sds(log_sds), int(self.chains))
        diagnostics = {"rhat": rhat, "ess": ess, "divergences": divergences}
        return Solution(posterior, diagnostics, bool(mixed), (notice,) if problems else (), sampler)

    def _sample(self, laplace: Laplace, target: Target, run: Run) -> tuple[Array, dict[str, Array]]:
        """Draws in the target's coordinates, and the sampler's statistics."""
        is_plain = not (len(target.space.log_sd) or laplace.regression.groupings)
        attempts, total = _PLAIN if is_plain else _HIERARCHICAL, self.draws * self.chains
        is_long = (
            len(laplace.likelihood.response) * total * (1 if is_plain else _HIERARCHICAL_COST) > _LONG_RUN
        )
        if is_plain and is_long:
            depth = int(np.ceil(np.log2(1 + _QUARTER_TURN * target.space.size**0.25)))
            attempts = (_Attempt("unit_e", _SHORT_WARM_UP, _SHORT_ACCEPTANCE, depth), *attempts)
        # The folder holds the rows, so it must not linger.
        with scratch_folder() as folder, _quiet():
            path = folder / "data.json"
            path.write_text(json.dumps(stan_data(laplace, target), default=lambda array: array.tolist()))
            with warnings.catch_warnings(action="ignore"):  # on import, in notebooks that lack widgets
                model = CmdStanModel(exe_file=executable(type(laplace.regression.family)))
            for number, attempt in enumerate(attempts):
                try:
                    result = model.sample(
                        path,
                        chains=int(self.chains),
                        iter_warmup=attempt.warm_up,
                        iter_sampling=int(self.draws),
                        metric=attempt.metric,
                        adapt_delta=attempt.acceptance,
                        max_treedepth=attempt.depth,
                        inits=_START_RANGE,
                        seed=run.seed,
                        sig_figs=9,
                        parallel_chains=run.n_jobs if run.n_jobs and run.n_jobs > 0 else None,
                        output_dir=folder / str(number),
                        show_progress=is_long and visible(run.progress),
                    )
                except RuntimeError as error:
                    raise SemiregError(f"Stan could not sample this model: {str(error)[:1000]}") from error
                draws, names = result.draws(concat_chains=True), list(result.column_names)
                sampler = {name: draws[:, names.index(column)].copy() for name, column in _STATISTICS.items()}
                u = draws[:, [name.startswith(("free", "shrunk", "scales")) for name in names]]
                is_short = attempt.warm_up == _SHORT_WARM_UP
                if (
                    is_short
                    and convergence(u.reshape(self.chains, self.draws, -1)).ess.min()
                    < _LEAST_EFFECTIVE_SHARE * total
                ):
                    continue
                if not sampler["diverging"].any():
                    break
        return u, sampler


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back cmdstanpy's log, since the fit reports the same faults in its own words."""
    logger = logging.getLogger("cmdstanpy")

    def drop(_: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
