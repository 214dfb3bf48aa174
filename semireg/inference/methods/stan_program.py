"""A family's Stan program, and the data that it takes."""

from collections.abc import Iterable
from pathlib import Path
from string import Template

import numpy as np
from scipy.sparse import csr_array, hstack

from semireg.families import FAMILIES, Family
from semireg.families.response import Response
from semireg.inference.laplace import Laplace
from semireg.inference.priors import half_t_scales
from semireg.inference.regression import Regression
from semireg.inference.target import Coordinates, Target
from semireg.util.arrays import Array

_CORE = Path(__file__).with_name("core.stan")


def stan_program(family: type[Family]) -> str:
    """The shared core, with a function and its data for each family that is compiled with this one."""
    parts: dict[str, list[str]] = {
        name: [] for name in ("functions", "data", "calls", "plain_calls", "multi_predictor_calls")
    }
    for number, kind in enumerate(_compiled_together(family), start=1):
        arguments = [f"data vector {name}" for name in ("weights", *kind.stan.vectors)]
        arguments += [f"data array[] int {name}" for name in kind.stan.indices]
        eta = "array[] vector eta" if kind.multi_predictor else "vector eta"
        parts["functions"].append(
            f"void family_{number}_lp({eta}, vector aux, {', '.join(arguments)}) {{\n{kind.stan.model}\n}}"
        )
        names = _data_names(kind, number)
        for own, name in names.items():
            declared = f"array[n_{name}] int" if own in kind.stan.indices else f"vector[n_{name}]"
            parts["data"].append(f"int n_{name}; {declared} {name};")
        given = ", ".join(["eta", "aux", "weights", *names.values()])
        calls = parts["multi_predictor_calls" if kind.multi_predictor else "calls"]
        calls.append(f"if (family == {number}) family_{number}_lp({given});")
        if kind.stan.plain:
            signature = f"data matrix design, data vector shift, vector w, vector aux, {', '.join(arguments)}"
            parts["functions"].append(f"void plain_{number}_lp({signature}) {{\n{kind.stan.plain}\n}}")
            given = ", ".join(["design", "shift[1]", "w", "aux", "weights", *names.values()])
            parts["plain_calls"].append(f"if (family == {number}) plain_{number}_lp({given});")
    core = Template(_CORE.read_text(encoding="utf-8"))
    return core.substitute({key: "\n".join(lines) for key, lines in parts.items()})


def _compiled_together(family: type[Family]) -> list[type[Family]]:
    """Compiling takes a minute however short the program, so the package's own families share one."""
    own = [kind for _, kind in sorted(FAMILIES.items()) if kind.__module__.startswith("semireg.")]
    return own if family in own else [family]


def _data_names(family: type[Family], number: int) -> dict[str, str]:
    """The family's arrays, and their names in the program."""
    return {name: f"family_{number}_{name}" for name in (*family.stan.vectors, *family.stan.indices)}


def _family_data(family: Family, response: Response) -> dict[str, object]:
    """The arrays of the program's other families are empty."""
    kinds, arrays = _compiled_together(type(family)), family.stan_data(response)
    data: dict[str, object] = {"family": kinds.index(type(family)) + 1}
    for number, kind in enumerate(kinds, start=1):
        for own, name in _data_names(kind, number).items():
            values = arrays[own] if kind is type(family) else np.empty(0)
            data |= {name: values, f"n_{name}": len(values)}
    return data


def stan_data(laplace: Laplace, target: Target) -> dict[str, object]:
    """The data block of ``core.stan``."""
    likelihood, layout = laplace.likelihood, laplace.layout
    is_plain = (
        likelihood.family.stan.plain and not layout.covariances and (likelihood.response.weights == 1).all()
    )
    in_predictor, n_normal = laplace.regression.membership.astype(float), layout.n_aux * layout.normal_aux
    return {
        **_space_data(target.space),
        **_scale_data(laplace.regression),
        **_family_data(likelihood.family, likelihood.response),
        **_group_data(laplace),
        "is_plain": int(bool(is_plain)),
        "multi_predictor": int(likelihood.family.multi_predictor),
        "n_rows": len(likelihood.response),
        "n_predictors": len(in_predictor),
        "width": layout.n_weights,
        "n_aux": layout.n_aux,
        "n_normal": n_normal,
        "n_priors": len(target.root),
        "weights": likelihood.response.weights,
        "shift": np.atleast_2d(likelihood.offset),
        "design": likelihood.design,
        "in_predictor": in_predictor,
        "log_constant": target.constant,
        "prior_root": target.root,
        "prior_target": target.target,
    }


def _space_data(space: Coordinates) -> dict[str, object]:
    data = dict(vars(space))
    for part in ("bend", "funnel"):
        data |= {f"{part}_{name}": value for name, value in vars(data.pop(part)).items()}
    return data | {
        "owner": space.owner + 1,
        "funnel_places": space.funnel.places + 1,
        "n_free": space.free_map.shape[1],
        "n_shrunk": len(space.owner),
        "n_scales": len(space.log_sd),
        "n_bends": len(space.bend.centre),
        "n_funnel": len(space.funnel.centre),
        "n_axes": len(space.funnel.axes),
    }


def _scale_data(regression: Regression) -> dict[str, object]:
    """The priors of the logs and the correlations."""
    layout, shapes = regression.layout, regression.layout.beta_shapes
    places = np.arange(layout.size)[layout.scales]
    is_log = (shapes == 0) & (places >= layout.logs.start)
    return {
        "n_logs": int(is_log.sum()),
        "log_places": places[is_log] + 1,
        "log_scale": half_t_scales(regression)[is_log],
        "scale_powers": regression.scale_powers[is_log],
        "n_correlations": np.count_nonzero(shapes),
        "correlation_places": places[shapes > 0] + 1,
        "beta_shapes": shapes[shapes > 0],
    }


def _group_data(laplace: Laplace) -> dict[str, object]:
    """The random effects' columns, and the normal approximation by which Stan standardises the effects."""
    effects, layout, groupings = laplace.effects, laplace.layout, laplace.likelihood.groupings
    each = [*filter(None, [effects.integrated]), *effects.others]
    slopes = np.vstack(
        [np.empty((0, layout.n_weights)), *(own.score_slope.reshape(own.mean.size, -1) for own in each)]
    )
    score = _joined(own.score for own in each) - slopes @ laplace.mode[layout.weights]
    precisions, entries, link = _joined(own.data_precision for own in each), None, None
    if groupings:
        entries = hstack([own.matrix(len(laplace.regression.membership)) for own in groupings], format="csr")
    if effects.link is not None:
        link = effects.score_link()
        score[: link.shape[0]] -= link @ _joined(own.effects for own in effects.others)
    return {
        "n_groupings": len(groupings),
        "n_effects": len(score),
        "groups": [own.count for own in groupings],
        "dimension": [own.dimension for own in groupings],
        "covariance_start": [span.start + 1 for span in layout.covariance_spans],
        "covariance_size": [own.n_parameters for own in layout.covariances],
        "block_start": [start + 1 for own in layout.covariances for start in own.related.argmax(1)],
        "n_precisions": len(precisions),
        "effect_precision": precisions,
        "effect_score": score,
        "effect_score_slope": slopes,
        **_sparse_data("entry", "n_entries", entries),
        **_sparse_data("link", "n_links", link),
    }


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0), *(array.ravel() for array in arrays)])


def _sparse_data(name: str, count: str, matrix: csr_array | None) -> dict[str, object]:
    names = [f"{name}_{part}" for part in ("values", "columns", "starts")]
    if matrix is None or not matrix.nnz:
        return {count: 0, **dict.fromkeys(names, ())}
    return {
        count: matrix.nnz,
        **dict(zip(names, (matrix.data, matrix.indices + 1, matrix.indptr + 1), strict=True)),
    }
