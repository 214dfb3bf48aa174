"""Hand a regression to a method, less any part of it whose posterior is known exactly."""

from dataclasses import replace

from semireg.inference.crowded import exact_posterior, is_crowded
from semireg.inference.laplace import Guess, Laplace, approximate
from semireg.inference.methods.base import Method, Run, Solution
from semireg.inference.uninformed import informed, informed_part, uninformed, widened_posterior


def solve(method: Method, laplace: Laplace, run: Run) -> Solution:
    regression = laplace.regression
    if method.samples_scales and len(uninformed(regression)):
        guess = Guess(*informed_part(laplace))
        solution = solve(method, approximate(informed(regression), bayesian=True, earlier=guess), run)
        return replace(solution, posterior=widened_posterior(solution.posterior, laplace, run.seed))
    if method.samples_scales and is_crowded(regression, bayesian=True):
        posterior = exact_posterior(laplace, run.seed)
        return Solution(posterior, {"exact_draws": len(posterior.draws)}, laplace.converged)
    return method.solve(laplace, run)
