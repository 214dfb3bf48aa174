"""The one module that speaks to ArviZ, whose 0.x and 1.x lines differ."""

import warnings
from typing import Any

import numpy as np

from semireg.errors import SemiregError
from semireg.model.state import FitState, TrainingRows
from semireg.results.coefficients import coefficient_draws, pruned, scale_draws
from semireg.results.prediction import link_draws, needs_rows
from semireg.util.arrays import Array, chunks

CHAINS = 4  # independent draws are dealt into this many, since ArviZ's summaries want several


def to_arviz(state: FitState, training: TrainingRows | None, log_likelihood: bool | None) -> Any:
    posterior, details = state.posterior, state.details
    if posterior.df is not None:
        raise SemiregError("method='mle' has no posterior to export. Use a Bayesian method.")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 0.23 announces 1.0 on import
        import arviz

    count = len(posterior.draws)
    # Antithetic pairs in sequence would look like a chain with a strong negative correlation.
    order = np.arange(count) if details.sampler else np.random.default_rng(0).permutation(count)

    def shaped(values: Array) -> Array:
        return values[order].reshape(posterior.chains if details.sampler else CHAINS, -1, *values.shape[1:])

    columns = [*coefficient_draws(state).loc[:, ~pruned(state)].items(), *scale_draws(state).items()]
    named = {name: values.to_numpy() for name, values in columns if np.ptp(values) > 0}
    named |= {
        term.label: posterior.draws[:, span]
        for term, span in zip(state.model.terms, state.model.spans, strict=True)
        if term.blocks
    }
    groups: dict[str, Any] = {
        "posterior": {_variable(name): shaped(values) for name, values in named.items()}
    }
    if details.sampler:
        groups["sample_stats"] = {
            name: shaped(v > 0 if name == "diverging" else v) for name, v in details.sampler.items()
        }
    if log_likelihood or (log_likelihood is None and training and count * details.nobs <= 25_000_000):
        training, outcome = needs_rows(training), _variable(state.model.outcome.label)
        groups["log_likelihood"] = {outcome: shaped(_pointwise(state, training))}
        groups["observed_data"] = {outcome: training.y}
    return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)


def _variable(name: str) -> str:
    """xarray's trees read a slash as a path, and ArviZ has two dimension names of its own."""
    return name.replace("/", "\N{DIVISION SLASH}") + "_" * (name in ("chain", "draw"))


def _pointwise(state: FitState, training: TrainingRows) -> Array:
    """Each row's log-likelihood under each draw, given its own group's intercept: (draws, rows)."""
    model, posterior, design, codes = state.model, state.posterior, training.design, training.group_codes
    result, aux = np.empty((len(posterior.draws), len(training.y))), model.aux(posterior.draws)
    for rows in chunks(len(training.y), 32):
        eta = link_draws(state, design[rows], None if codes is None else codes[rows])
        result[:, rows] = model.family.score(training.y[rows, None], eta, aux).value.T
    return result
