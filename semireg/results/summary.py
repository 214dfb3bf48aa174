"""What the summary of a fit says."""

from itertools import compress

import numpy as np

from semireg.data.rows import DROPPED_ROWS, counts
from semireg.model.parts import parts
from semireg.model.state import FitState
from semireg.results import coefficients
from semireg.results.by_part import flat
from semireg.results.document import Section, Summary
from semireg.results.sensitivity import adjustments

_PLAIN = (1e-3, 1e5)  # numbers outside this range get an exponent
_MOST_PRUNED = 50  # coefficients that are listed one by one
_FIXED = 1e-9  # a scale whose SD is less than this share of it was held at its estimate


def _number(value: float) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.4f}" if value == 0 or _PLAIN[0] <= abs(value) < _PLAIN[1] else f"{value:.3e}"


def summary(state: FitState, alpha: float) -> Summary:
    bounds = coefficients.limits(alpha)
    sections = [_about(state), _coefficients(state, bounds), _scales(state, bounds)]
    sections += [_image_adjustment(state), _terms(state)]
    return Summary(
        "semireg regression results", [section for section in sections if section.rows], _notes(state)
    )


def _about(state: FitState) -> Section:
    model, details = state.model, state.details
    rows = f"{details.nobs:,} used, {details.total - details.nobs:,} dropped"
    rows += f" (missing: {counts(details.dropped)})" if details.dropped else ""
    rows += f"; imputed: {counts(details.imputed)}" if details.imputed else ""
    rows += f"; {count} imputations pooled" if (count := state.posterior.imputations) > 1 else ""
    rows += f"; they stand for {details.observations:,} observations" if details.observations else ""
    sampled_by = model.weighting.column if model.weighting and model.weighting.sampled else None
    rows += f"; sampling weights: {sampled_by}" if sampled_by else ""
    intervals = "robust" if sampled_by else ""
    if details.clusters:
        intervals = f"cluster-robust, by {details.clustered_by} ({details.clusters:,} clusters)"
    priors = details.priors
    if details.samples_scales and (
        len(state.posterior.mean) > model.layout.logs.start or any(b.learnt for b in details.blocks)
    ):
        priors += "; half-t(3) on SDs and other scales"
    found = [
        f"{name} {value:,.0f}"
        if name in ("ess", "divergences", "resampled_from", "exact_draws")
        else f"{name} {value:.3f}"
        for name, value in details.diagnostics.items()
        if name != "importance_efficiency"
    ]
    lines = {
        "Formula": model.formula,
        "Family": f"{model.family.variant_of or model.family.name}, {model.family.link.name} link",
        "Modelled": model.modelled,
        "Method": details.title,
        "Rows": rows,
        "Events": _events(state),
        "Intervals": intervals,
        "Priors": priors,
        "Converged": "yes" if details.converged else "NO",
        "Diagnostics": ", ".join(found),
    }
    return Section(None, [[f"{name}:", text] for name, text in lines.items() if text], prose=True)


def _events(state: FitState) -> str:
    family, details = state.model.family, state.details
    names = [f"{name} " if family.multi_predictor else "" for name in family.parts]
    text = ", ".join(f"{name}{count:,}" for name, count in zip(names, details.events, strict=False))
    is_sampled = state.model.weighting and state.model.weighting.sampled
    if text and family.predicts_risk and not is_sampled:
        text += f" ({details.events[0] / (details.observations or details.nobs):.1%})"
    return text


def _interval_header(state: FitState, bounds: list[float]) -> list[str]:
    first = ["coef", "std err"] if state.posterior.is_frequentist else ["mean", "sd"]
    return ["", *first, f"[{bounds[0]:g}", f"{bounds[1]:g}]"]


def _coefficients(state: FitState, bounds: list[float]) -> Section:
    found, header, df = (
        coefficients.estimates(state, bounds),
        _interval_header(state, bounds),
        state.posterior.df,
    )
    rows = [
        [name, "pruned", "", "", ""] if off else [name, *map(_number, values)]
        for name, values, off in zip(
            map(flat, found.index), found.to_numpy(), coefficients.pruned(state), strict=True
        )
    ]
    if (is_off := coefficients.pruned(state)).sum() > _MOST_PRUNED:
        rows = [*compress(rows, ~is_off), [f"{is_off.sum():,} more", "pruned", "", "", ""]]
    if df is not None:
        letter = "t" if df < np.inf or state.posterior.df_varies else "z"
        header[3:3] = [letter, f"P>|{letter}|"]
        for row, ratio, p in zip(
            rows, found["mean"] / found["sd"], coefficients.p_values(state), strict=True
        ):
            row[3:3] = [f"{ratio:.3f}", f"{p:.3f}"]
    return Section(header, rows)


def _scales(state: FitState, bounds: list[float]) -> Section:
    draws, rows = coefficients.scale_draws(state), []
    for name, value in coefficients.scales(state).items():
        spread = [draws[name].std(), *draws[name].quantile(bounds)]
        # Some are held at their estimate, which an interval of no width would misstate.
        rows.append(
            [name, _number(value), *(map(_number, spread) if spread[0] > _FIXED * abs(value) else [""] * 3)]
        )
    return Section(_interval_header(state, bounds), rows)


def _image_adjustment(state: FitState) -> Section:
    header = ["", "without image", "with image", "allowance", "its sd"]
    rows = []
    for prefix, own in (
        {f"{name}: ": part.state for name, part in parts(state).items()} or {"": state}
    ).items():
        if allowance := own.model.allowance:
            for name, slope in adjustments(own, allowance).iterrows():
                shift, sd = 0.0 - allowance.unread * slope["removed"], allowance.sd * abs(slope["removed"])
                rows.append([f"{prefix}{name}", *map(_number, [slope["without"], slope["with"], shift, sd])])
    return Section(header, rows)


def _terms(state: FitState) -> Section:
    rows = [
        [label, f"{kind[0].upper()}{kind[1:]}." + (f" Intervals cover {covers}." if covers else "")]
        for term, gamma in state.terms_with_gamma()
        for label, kind, covers in term.describe(gamma)
    ]
    return Section(["Term", "What it is"], rows, prose=True)


def warnings_of(state: FitState) -> list[str]:
    return [f"Warning: {notice.text}" for notice in state.details.notices if notice.code != DROPPED_ROWS]


def _notes(state: FitState) -> list[str]:
    model, details, notes = state.model, state.details, warnings_of(state)
    if model.family.ratio and model.linear.expressions:
        ratio = model.family.ratio.replace("_", " ")
        notes.append(f"Coefficients are on the log scale. table() gives the {ratio}s.")
    if model.groupings and model.family.ratio:
        ratios, name = model.family.ratio.replace("_", " ").capitalize(), model.groupings[0].name
        notes.append(f"{ratios}s are within-{name}: they compare rows with the same random effects.")
    if details.ard and any(block.learnt and not block.floor for block in model.linear.blocks):
        notes.append("ARD shrinks and prunes weak inputs, and the intervals do not allow for that selection.")
    if model.allowance and model.allowance.unread:
        notes.append(
            f"Effects allow for confounding left unread in the image: {model.allowance.unread:.2f} "
            f"(sd {model.allowance.sd:.2f}) times what was removed. See sensitivity()."
        )
    notes += [one.note for one in state.recalibrations]
    if state.cut_off is not None:
        notes.append(f"The saved cut-off is {state.cut_off:g}: a risk that reaches it is positive.")
    return [*notes, *model.family.notes]
