"""A family's Stan program, and the data that it takes."""

from dataclasses import asdict
from pathlib import Path
from string import Template

import numpy as np

from semireg.families import FAMILIES, Family
from semireg.families.response import Response
from semireg.inference.laplace import Laplace
from semireg.inference.priors import half_t_scales
from semireg.inference.quadrature import GroupedLikelihood
from semireg.inference.target import Target

_CORE = Path(__file__).with_name("core.stan")


def stan_program(family: type[Family]) -> str:
    """The shared core, with a function and its data for each family that is compiled with this one."""
    parts: dict[str, list[str]] = {"functions": [], "data": [], "calls": [], "multi_predictor_calls": []}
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
    likelihood, space, layout = laplace.likelihood, target.space, laplace.layout
    in_predictor, n_normal = laplace.regression.membership.astype(float), layout.n_aux * layout.normal_aux
    return {
        **asdict(space),
        **_family_data(likelihood.family, likelihood.response),
        **_group_data(laplace),
        "multi_predictor": int(likelihood.family.multi_predictor),
        "n_rows": len(likelihood.response),
        "n_predictors": len(in_predictor),
        "width": layout.n_weights,
        "n_aux": layout.n_aux,
        "n_normal": n_normal,
        "n_free": space.free_map.shape[1],
        "n_shrunk": len(space.owner),
        "n_scales": len(space.log_sd),
        "n_priors": len(target.root),
        "weights": likelihood.response.weights,
        "shift": np.atleast_2d(likelihood.offset),
        "design": likelihood.design,
        "in_predictor": in_predictor,
        "owner": space.owner + 1,
        "log_constant": target.constant,
        "prior_root": target.root,
        "prior_target": target.target,
        "aux_scale": half_t_scales(laplace.regression)[n_normal:],
        "scale_powers": laplace.regression.scale_powers[n_normal:],
    }


def _group_data(laplace: Laplace) -> dict[str, object]:
    """Each random intercept's normal approximation, given the weights, which Stan standardises it by."""
    likelihood, weights = laplace.likelihood, laplace.layout.weights
    if not isinstance(likelihood, GroupedLikelihood):
        empty = ("group", "group_data_precision", "group_precision_mean", "group_slope")
        return {"n_groups": 0, **{name: [] for name in empty}}
    mean, sd, slope = likelihood.intercepts(laplace.mode)
    return {
        "n_groups": likelihood.size,
        "group": likelihood.group + 1,
        "group_data_precision": (sd**-2 - np.exp(-2 * laplace.mode[laplace.layout.group_sd])).clip(0),
        "group_precision_mean": (mean - slope[:, weights] @ laplace.mode[weights]) / sd**2,
        "group_slope": slope[:, weights] / sd[:, None] ** 2,
    }
