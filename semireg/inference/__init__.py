"""From a regression to a posterior: likelihoods, the Laplace approximation, flows and the methods."""
