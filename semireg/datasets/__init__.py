"""Simulated data with known effects, and readers for public data sets."""

from semireg.datasets.lesions import simulate_lesions

__all__ = ["simulate_lesions"]
