"""A fit's draws, as ArviZ takes them."""

from collections.abc import Collection

import numpy as np
lazy from arviz_base import from_dict
lazy from xarray import DataTree

from semireg.errors import SemiregError
from semireg.model.state import FitState
from semireg.model.training_rows import TrainingRows
from semireg.results.by_part import flat
from semireg.results.coefficients import all_draws, names, pruned
from semireg.results.prediction import link_draws, needs_rows
from semireg.util.arrays import Array, chunks

CHAINS = 4  # independent draws are split into this many, since ArviZ's summaries want several
_MOST_POINTWISE = 25_000_000  # log-likelihoods that are included by default: 200 MB
_ROWS_AT_ONCE = 32


def to_arviz(state: FitState, training: TrainingRows | None, log_likelihood: bool | None) -> DataTree:
    posterior, details = state.posterior, state.details
    if posterior.is_frequentist:
        raise SemiregError("method='mle' has no posterior to export. Use a Bayesian method.")

    count = len(posterior.draws)
    # Antithetic pairs in sequence would look like a chain with a strong negative correlation.
    order = np.arange(count) if details.sampler else np.random.default_rng(0).permutation(count)

    def shaped(values: Array) -> Array:
        return values[order].reshape(posterior.chains if details.sampler else CHAINS, -1, *values.shape[1:])

    draws = all_draws(state).drop(columns=list(map(flat, names(state)[pruned(state)])))
    named = [(str(name), values.to_numpy()) for name, values in draws.items() if np.ptp(values) > 0]
    named += [
        (term.label, posterior.draws[:, span])
        for term, span in state.model.placed_terms()
        if term.blocks and span.start >= state.model.layout.n_linear
    ]
    groups: dict[str, dict[str, Array]] = {"posterior": {}}
    for name, values in named:
        groups["posterior"][_variable(name, groups["posterior"])] = shaped(values)
    if details.sampler:
        groups["sample_stats"] = {
            name: shaped(v > 0 if name == "diverging" else v) for name, v in details.sampler.items()
        }
    if log_likelihood or (log_likelihood is None and training and count * details.nobs <= _MOST_POINTWISE):
        training, outcome = needs_rows(training), _variable(state.model.outcome.label)
        groups["log_likelihood"] = {outcome: shaped(_pointwise(state, training))}
        groups["observed_data"] = {outcome: training.response.value}
    return from_dict(groups)


def _variable(name: str, taken: Collection[str] = ()) -> str:
    """xarray's trees read a slash as a path, and ArviZ has two dimension names of its own."""
    name = name.replace("/", "\N{DIVISION SLASH}")
    while name in ("chain", "draw", *taken):
        name += "_"
    return name


def _pointwise(state: FitState, training: TrainingRows) -> Array:
    """Each row's log-likelihood under each draw, given its own group's intercept: (draws, rows)."""
    model, posterior, design, codes = state.model, state.posterior, training.design, training.group_codes
    result, aux = np.empty((len(posterior.draws), len(training.response))), model.aux(posterior.draws)
    for rows in chunks(len(training.response), _ROWS_AT_ONCE):
        eta = link_draws(state, design[rows], None if codes is None else codes[rows])
        result[:, rows] = model.family.log_likelihood(training.response.column(rows), eta, aux).value.T
    return result * training.response.weights
