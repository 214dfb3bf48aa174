"""Simulated data with known effects, and readers for public data sets."""

from semireg.datasets.cohort import simulate_cohort
from semireg.datasets.dermoscopy import load_ham10000, load_isic2020
from semireg.datasets.lesions import simulate_lesions

__all__ = ["load_ham10000", "load_isic2020", "simulate_cohort", "simulate_lesions"]
