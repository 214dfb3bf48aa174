"""``fit`` and ``load``."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypedDict

from semireg.data.rows import MISSING, check_groups
from semireg.data.source import Data, Source
from semireg.data.weights import Weighting
from semireg.errors import SemiregError, check_choice, check_count, check_flag, check_jobs, check_seed
from semireg.families import Family
from semireg.fitted import Fit
from semireg.formula.freezing import spline_bounds
from semireg.formula.parser import Formula, read_formula, with_part
from semireg.inference.methods import METHODS
from semireg.inference.methods.base import DefaultPrior, Method, Run
from semireg.model.fitting import fit_model
from semireg.model.problem import Reading, read_problem
from semireg.terms.base import signatures
from semireg.terms.disclosure import refusal
from semireg.terms.linear_prior import Prior
from semireg.util.arrays import Device, torch_device
from semireg.util.notices import warn
lazy from semireg import storage

type MethodChoice = str | Method | type[Method]
type Event = str | float | bool | None
type Missing = Literal["drop", "raise", "impute"]

_MOST_IMPUTATIONS = 1000


class FitOptions(TypedDict, total=False):
    """The options that a workflow passes on to ``fit``."""

    method: MethodChoice
    family: str | type[Family] | None
    event: Event
    reference: Event
    sigma: str | None
    weights: str | None
    sampling_weights: str | None
    prior: Prior
    missing: Missing
    imputations: int | None
    device: Device
    seed: int


def fit(
    formula: str | Formula,
    data: Data,
    method: MethodChoice = "tmvi",
    *,
    family: str | type[Family] | None = None,
    event: Event = None,
    reference: Event = None,
    sigma: str | None = None,
    weights: str | None = None,
    sampling_weights: str | None = None,
    prior: Prior = None,
    groups: str | None = None,
    missing: Missing = "drop",
    imputations: int | None = None,
    device: Device = None,
    seed: int = 0,
    progress: bool = True,
    n_jobs: int | None = None,
) -> Fit:
    """Fit a regression on tabular and image terms.

    Args:
        formula: Such as ``"malignant ~ age + cnn(image)"``.
        data: A pandas or polars frame, or a dict of columns. It is never modified.
        method: ``"tmvi"``, ``"gauss_vi"``, ``"evidence_ard"``, ``"mcmc"`` or ``"mle"``, or a settings
            object such as ``TMVI(meanfield=True)``.
        family: ``"bernoulli"``, ``"binomial"``, ``"ordinal"``, ``"multinomial"``, ``"gaussian"``,
            ``"poisson"``, ``"negbinomial"`` or ``"survival"``. By default it is ``"survival"`` for
            ``Surv()``, ``"binomial"`` for ``cbind()``, and otherwise ``"bernoulli"``.
        event: The value of a binary outcome or status that is modelled, where that is not evident.
        reference: The multinomial class that the others are compared with. By default the first level.
        sigma: A one-sided formula for the log of a Gaussian's SD, such as ``"~ sex + s(age)"``.
        weights: A column of whole numbers: each row stands for that many.
        sampling_weights: A column of inverse probabilities. Intervals are robust, and the weights' scale
            does not matter.
        prior: A ``Normal`` for every linear coefficient, in the units of the columns as typed, or a
            dict from coefficient or term name to ``Normal``. The default is weakly informative.
        groups: A column that names the patient or lesion. No internal split separates its rows, and
            intervals are cluster-robust.
        missing: ``"drop"`` incomplete rows, ``"raise"`` an error, or ``"impute"`` predictors many times by
            chained equations, and pool the fits.
        imputations: How many. By default twice the percentage of incomplete rows, from 10 to 50.
        device: A torch device, for fitting and predicting. None takes a GPU when there is one and it pays.
        seed: The same seed gives the same fit on the same machine.
        progress: Show a progress bar once work passes about a second.
        n_jobs: Workers for ensemble members, restarts and chains, as in joblib.

    Raises:
        SemiregError: For a mistake in the formula, the data or the options.
    """
    reading = Reading(family, event, reference, groups, missing, Weighting.of(weights, sampling_weights))
    check_choice("missing", missing, MISSING)
    if imputations is not None:
        check_count("imputations", imputations, 2, _MOST_IMPUTATIONS)
        if missing != "impute":
            raise SemiregError("imputations= is for missing='impute'. Pass that too, or leave it out.")
    check_seed(seed)
    check_flag("progress", progress)
    check_jobs(n_jobs)
    _check_device(device)
    source = Source(data)
    settings = resolve_method(method)
    options = {"sigma": sigma, "weights": weights, "sampling_weights": sampling_weights}
    parsed = parse(formula, source, groups, options)
    with spline_bounds(exact=settings.default_prior is DefaultPrior.FLAT):
        problem = read_problem(parsed, source, reading)
    if problem.disclosures:
        warn("discloses_patients", f"save() will refuse this model, {refusal(problem.disclosures)}")
    run = Run(int(seed), device, progress, n_jobs)
    state, training = fit_model(problem, settings, prior, run, imputations)
    for notice in state.details.notices:
        notice.warn()
    return Fit(state, training)


def load(
    path: str | os.PathLike[str], provide: Mapping[str, object] | None = None, device: Device = None
) -> Fit:
    """Read a model that ``Fit.save`` wrote. Nothing in the file is run as code.

    Args:
        path: The file.
        provide: The caller's own functions and networks that the formula used, by their names there.
        device: The torch device on which networks predict. None takes a GPU when there is one.
    """
    state = storage.load(path, provide or {})
    if device is not None:
        _check_device(device)
        terms = tuple(term.on_device(str(device)) for term in state.model.terms)
        state = replace(state, model=replace(state.model, terms=terms))
    return Fit(state)


def _check_device(device: Device) -> None:
    if device is not None and str(device) != "cpu":  # a tabular fit on the processor needs no torch
        torch_device(device)


def resolve_method(method: MethodChoice) -> Method:
    return method if isinstance(method, Method) else METHODS.choose(method)()


def parse(
    formula: str | Formula, source: Source, groups: str | None, options: Mapping[str, object]
) -> Formula:
    """Read the formula in the scope of the nearest caller outside this package.

    ``options`` are those of ``fit``. Workflows do this once and pass the result to ``fit``, also in other
    processes.
    """
    check_groups(groups)
    if isinstance(formula, Formula):
        return formula
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "semireg":
        frame = frame.f_back
    scope = {**frame.f_globals, **frame.f_locals}
    weighting = Weighting.of(options.get("weights"), options.get("sampling_weights"))
    skip = [name for name in (groups, weighting and weighting.column) if name]
    context = dict.fromkeys(source.names), scope, signatures(), skip
    parsed, sigma = read_formula(formula, *context), options.get("sigma")
    return parsed if sigma is None else with_part(parsed, "sigma", sigma, *context)
