"""Hamiltonian Monte Carlo on many short chains, which moves an approximation's draws to the posterior.

The chains start from the approximation, in coordinates where that is standard normal, so they need little
warm-up. All take one step size, and each leapfrog step is one evaluation of the density for all of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from semireg.inference.flow import LogDensity
from semireg.util.arrays import Array

CHAINS = 64
_WARM_UP, _WARM_UP_IF_NEAR, _KEPT = 24, 8, 64  # trajectories of each chain
_MOST_LEAPS = 40  # in a trajectory
_ACCEPTANCE = 0.75
_SHORTEST, _LONGEST = (
    1.2,
    2.4,
)  # a trajectory's time. For a standard normal, pi / 2 gives an independent draw.


class _State(NamedTuple):
    position: Array
    value: Array
    gradient: Array


def sample(
    log_density: LogDensity, start: Array, seed: int, tick: Callable[[], object], is_near: bool = False
) -> Array:
    """(chains, draws, size), from the points ``start``, (chains, size). ``is_near`` shortens the warm-up."""
    warm_up = _WARM_UP_IF_NEAR if is_near else _WARM_UP
    rng, size = np.random.default_rng([seed, 2]), start.shape[1]
    state, step, kept = _State(start, *log_density(start)), size**-0.25, []
    for turn in range(warm_up + _KEPT):
        leaps = int(min(np.ceil(rng.uniform(_SHORTEST, _LONGEST) / step), _MOST_LEAPS))
        state, chance = _trajectory(log_density, state, step, leaps, rng)
        if turn < warm_up:
            step *= np.exp(chance - _ACCEPTANCE)
        else:
            kept.append(state.position)
        tick()
    return np.stack(kept, axis=1)


def effective_draws(chains: Array) -> float:
    """The least over the last axis of (chains, draws, values), from the spread of the chains' means."""
    between = chains.mean(1).var(0, ddof=1).clip(1e-300)
    return float(len(chains) * (chains.var((0, 1)) / between).min())


def _trajectory(
    log_density: LogDensity, state: _State, step: float, leaps: int, rng: np.random.Generator
) -> tuple[_State, float]:
    """The next state, and the mean chance of acceptance."""
    momentum = rng.standard_normal(state.position.shape)
    energy, end = (momentum**2).sum(1) / 2 - state.value, state
    with np.errstate(all="ignore"):  # a chain that flies off is rejected
        for _ in range(leaps):
            momentum += step / 2 * end.gradient
            position = end.position + step * momentum
            end = _State(position, *log_density(position))
            momentum += step / 2 * end.gradient
        chance = np.nan_to_num(np.exp(energy + end.value - (momentum**2).sum(1) / 2).clip(max=1))
    accepted = rng.random(len(chance)) < chance
    moved = (np.where(accepted, new.T, old.T).T for new, old in zip(end, state, strict=True))
    return _State(*moved), float(chance.mean())
