"""Reference posteriors that share no code with the package."""

import numpy as np
import pandas as pd
from scipy import stats


def logistic_posterior(design, y, counts, prior_sd, near, draws=200_000):
    """95% limits and SDs by importance sampling from a wide t distribution around the fit ``near``."""
    proposal = stats.multivariate_t(near.params, 1.1 * near.cov_params(), df=5, seed=1)
    beta = proposal.rvs(draws)
    parts = (part @ design.T for part in np.array_split(beta, draws // 500))
    log_weights = np.concatenate([(y * eta - np.logaddexp(0, eta)) @ counts for eta in parts])
    log_weights -= (beta**2).sum(1) / (2 * prior_sd**2) + proposal.logpdf(beta)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    assert 1 / (weights @ weights) > draws / 20
    limits = np.quantile(beta, [0.025, 0.975], axis=0, weights=weights, method="inverted_cdf").T
    return limits, np.sqrt(weights @ (beta - weights @ beta) ** 2)


def german_credit(folder):
    """The data, and the published moments indexed as our coefficients."""
    table = pd.read_csv(folder / "posteriordb" / "german.data-numeric", sep=r"\s+", header=None)
    x = table.iloc[:, :24].set_axis([f"x{i + 1}" for i in range(24)], axis=1)
    reference = pd.read_csv(folder / "posteriordb" / "german_credit-logistic.summary.csv", index_col=0)
    return ((x - x.mean()) / x.std(ddof=0)).assign(y=table[24] - 1), reference
