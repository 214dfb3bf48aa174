"""Bayesian regression on tables and images, with odds ratios you can report."""

from importlib.metadata import version

from semireg import datasets
from semireg.api import fit, load
from semireg.errors import SemiregError, SemiregWarning
from semireg.fitted import Fit
from semireg.inference.methods import MCMC, MLE, TMVI, EvidenceARD, GaussVI
from semireg.inference.methods.toolchain import install_stan
from semireg.terms.linear_prior import Normal
lazy import semireg.sklearn as sklearn  # noqa: F401
lazy from semireg.vision.reading.cache import clear_cache
lazy from semireg.workflows.comparison import compare
lazy from semireg.workflows.optimism import validate
lazy from semireg.workflows.pooling import pool
lazy from semireg.workflows.predictions import (
    calibration_table,
    decision_table,
    evaluate,
    plot_calibration,
    plot_decision,
    plot_roc,
    roc_table,
)
lazy from semireg.workflows.selection import Selection, select_inputs
lazy from semireg.workflows.validation import CrossValidation, Resampling, cross_validate, resample

__version__ = version("semireg")

__all__ = [
    "MCMC",
    "MLE",
    "TMVI",
    "CrossValidation",
    "EvidenceARD",
    "Fit",
    "GaussVI",
    "Normal",
    "Resampling",
    "Selection",
    "SemiregError",
    "SemiregWarning",
    "calibration_table",
    "clear_cache",
    "compare",
    "cross_validate",
    "datasets",
    "decision_table",
    "evaluate",
    "fit",
    "install_stan",
    "load",
    "plot_calibration",
    "plot_decision",
    "plot_roc",
    "pool",
    "resample",
    "roc_table",
    "select_inputs",
    "validate",
]
