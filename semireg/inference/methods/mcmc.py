"""NUTS through cmdstanpy, in coordinates where the posterior is nearly standard normal."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from semireg.errors import SemiregError, check_count
from semireg.families import FAMILIES
from semireg.inference.diagnostics import convergence
from semireg.inference.laplace import Laplace
from semireg.inference.methods.base import Method, Run, Solution
from semireg.inference.methods.toolchain import executable
from semireg.inference.posterior import Posterior
from semireg.inference.quadrature import GroupedLikelihood
from semireg.inference.subsampling import SubsampledLikelihood
from semireg.inference.target import Target, coordinates
from semireg.util.arrays import Array
from semireg.util.progress import visible

_STATISTICS = {"lp": "lp__", "diverging": "divergent__", "energy": "energy__", "tree_depth": "treedepth__"}


@dataclass(frozen=True)
class MCMC(Method):
    """NUTS in Stan: ``draws`` from each of ``chains``. After a divergence it reruns with smaller steps."""

    name: ClassVar[str] = "mcmc"

    chains: int = 4
    draws: int = 1000

    def __post_init__(self) -> None:
        check_count("chains", self.chains, 1, 64)
        check_count("draws", self.draws, 10, 1_000_000)

    @property
    def title(self) -> str:
        return f"NUTS, {self.chains} chains of {self.draws:,} draws"

    def check(self) -> None:
        executable()

    def solve(self, laplace: Laplace, run: Run) -> Solution:
        target = Target(laplace, SubsampledLikelihood.exact(laplace), coordinates(laplace))
        u, sampler = self._sample(stan_data(laplace, target), run)
        theta, log_sds = target.space.unpack(u)[:2]
        rhats, sizes = convergence(np.hstack([theta, log_sds]).reshape(self.chains, self.draws, -1))
        rhat, ess, divergences = float(rhats.max()), float(sizes.min()), int(sampler["diverging"].sum())
        # R-hat's own noise is about chains / ess, and we take the worst of many.
        mixed = rhat <= 1.01 + (self.chains / max(ess, 100 * self.chains)) * np.log(len(rhats) + 1)
        problems = [
            *[f"R-hat is {rhat:.3f}, so the chains disagree"] * (not mixed),
            *[f"the effective sample size is only {ess:.0f}"] * (ess < 100 * self.chains),
            *[f"{divergences} transition(s) diverged"] * (divergences > 0),
        ]
        advice = "Intervals may be wrong: take more draws, as in MCMC(draws=4000), or simplify the model."
        said = (f"MCMC is unreliable here: {'; '.join(problems)}. {advice}",) if problems else ()
        posterior = Posterior.from_draws(theta, laplace.block_sds(log_sds), int(self.chains))
        return Solution(
            posterior, {"rhat": rhat, "ess": ess, "divergences": divergences}, bool(mixed), said, sampler
        )

    def _sample(self, data: dict[str, Any], run: Run) -> tuple[Array, dict[str, Array]]:
        with warnings.catch_warnings(action="ignore"):  # its tqdm warns in notebooks that lack widgets
            from cmdstanpy import CmdStanModel

        # Without learnt scales the coordinates need no tuning, and warm-up only finds the step size.
        plain = not (data["n_scales"] or data["n_groups"])
        options: dict[str, Any] = {"metric": "unit_e", "iter_warmup": 120} if plain else {"iter_warmup": 300}
        long = data["n_rows"] * self.draws * self.chains * (1 if plain else 4) > 10**7
        with (
            tempfile.TemporaryDirectory() as folder,
            _quiet(),
        ):  # the folder holds the rows, so it must not linger
            path = Path(folder) / "data.json"
            path.write_text(json.dumps(data, default=lambda array: array.tolist()))
            model = CmdStanModel(exe_file=executable())
            for acceptance in (0.8, 0.95, 0.995) if plain else (0.9, 0.99):
                try:
                    result = model.sample(
                        path,
                        chains=int(self.chains),
                        iter_sampling=int(self.draws),
                        adapt_delta=acceptance,
                        inits=1.5,
                        seed=run.seed,
                        sig_figs=9,
                        parallel_chains=run.n_jobs if run.n_jobs and run.n_jobs > 0 else None,
                        output_dir=Path(folder) / str(acceptance),
                        show_progress=long and visible(run.progress),
                        **options,
                    )
                except RuntimeError as error:
                    raise SemiregError(f"Stan could not sample this model: {str(error)[:1000]}") from error
                draws, names = result.draws(concat_chains=True), list(result.column_names)
                sampler = {name: draws[:, names.index(column)].copy() for name, column in _STATISTICS.items()}
                if not sampler["diverging"].any():
                    break
        return draws[:, [name.startswith(("free", "shrunk", "scales")) for name in names]], sampler


def stan_data(laplace: Laplace, target: Target) -> dict[str, Any]:
    """The data block of ``regression.stan``."""
    likelihood, space, width = laplace.likelihood, target.space, laplace.regression.width
    data = asdict(space) | {
        "family": list(FAMILIES).index(likelihood.family.name) + 1,
        "n_rows": len(likelihood.y),
        "width": width,
        "n_aux": len(laplace.mode) - width - isinstance(likelihood, GroupedLikelihood),
        "n_free": space.free_map.shape[1],
        "n_shrunk": len(space.owner),
        "n_scales": len(space.log_sd),
        "n_priors": len(target.root),
        "n_groups": 0,
        "y": likelihood.y,
        "weights": likelihood.weights,
        "shift": likelihood.offset,
        "design": likelihood.design,
        "owner": space.owner + 1,
        "log_constant": target.constant,
        "prior_root": target.root,
        "prior_target": target.target,
        "aux_scale": target.aux_scale,
    }
    if not isinstance(likelihood, GroupedLikelihood):
        return data | {name: [] for name in ("group", "group_strength", "group_pull", "group_slope")}
    mean, sd, slope = likelihood.intercepts(laplace.mode)
    return data | {
        "n_groups": likelihood.size,
        "group": likelihood.group + 1,
        "group_strength": (sd**-2 - np.exp(-2 * laplace.mode[-1])).clip(0),
        "group_pull": (mean - slope[:, :width] @ laplace.mode[:width]) / sd**2,
        "group_slope": slope[:, :width] / sd[:, None] ** 2,
    }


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
