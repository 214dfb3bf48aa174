"""Bring the tree of an earlier format up to the current one. A migration never imports a record's class."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from scipy.linalg import block_diag

from semireg.storage.archive import FORMAT, Tree

# Format 1 named each record by its class.
_TAGS = {
    "Bernoulli": "family.bernoulli",
    "Block": "block",
    "CNN": "term.cnn",
    "Coded": "coded_factor",
    "Details": "details",
    "Ensemble": "ensemble",
    "Expression": "expression",
    "Fitted": "fit",
    "Gaussian": "family.gaussian",
    "GroupEffects": "group_effects",
    "Grouping": "term.random_effects",
    "ImageProfile": "image_profile",
    "Inputs": "mlp_inputs",
    "Layer": "hidden_layer",
    "Linear": "term.linear",
    "Model": "model",
    "NegativeBinomial": "family.negbinomial",
    "Network": "term.mlp",
    "Offset": "term.offset",
    "Ordinal": "family.ordinal",
    "Poisson": "family.poisson",
    "Posterior": "posterior",
    "Product": "product",
    "Smooth": "term.smooth",
    "Sources": "independent_components",
    "TableProfile": "table_profile",
    "Variable": "variable",
}
_FIELDS = {
    ("Expression", "borrowed"): "user_functions",
    ("Grouping", "columns"): "group_columns",
    ("Network", "inputs"): "scaled_inputs",
    ("Network", "mixing"): "to_columns",
    ("Posterior", "sources"): "components",
    ("Sources", "mixing"): "loadings",
}


def migrate(tree: Tree, version: int) -> Tree:
    for earlier in range(version, FORMAT):
        tree = _MIGRATIONS[earlier](tree)
    return tree


def _from_format_1(tree: Tree) -> Tree:
    tree = _tagged(tree)
    fit = tree["fields"]
    model, details = fit["model"]["fields"], fit["details"]["fields"]
    posterior, crossed = fit["posterior"]["fields"], len(model["groupings"][1:])
    _gather_terms(model, details["blocks"])
    if fit["group_effects"]:
        _flatten_effects(fit["group_effects"]["fields"], crossed)
    if crossed:
        _move_crossed_sds(posterior, crossed)
    # Groupings had blocks of their own, after the terms'.
    count = sum(len(term["fields"]["blocks"]) for term in model["terms"])
    details |= {"blocks": details["blocks"][:count], "gamma": details["gamma"][:count]}
    posterior["block_sds"] = posterior["block_sds"][:, :count]
    details["samples_scales"] = details["method"] not in ("mle", "evidence_ard")
    details["ard"] = details["method"] == "evidence_ard"
    # Warnings had no codes. That of dropped rows came first, and is the only one that a summary leaves out.
    details["notices"] = [
        {"record": "notice", "fields": {"code": "", "text": text}} for text in details.pop("warnings")
    ]
    if details["dropped"]["dict"]:
        details["notices"][0]["fields"]["code"] = "dropped_rows"
    return tree


def _gather_terms(model: Tree, blocks: Tree) -> None:
    """The linear terms and the random intercepts stood beside the other terms, and had no label or blocks."""
    linear, groupings = model.pop("linear"), model.pop("groupings")
    del model["inputs"]
    ends = list(accumulate(block["fields"]["size"] for block in blocks))
    linear["fields"] |= {
        "label": "linear terms",
        "blocks": blocks[: ends.index(len(linear["fields"]["shift"])) + 1],
        "intercept_absorbed_by": "cutpoints" if model["family"]["record"] == "family.ordinal" else None,
    }
    intercept = {"record": "product", "fields": {"label": "Intercept", "factors": []}}
    for fields in (grouping["fields"] for grouping in groupings):
        label = f"(1 | {':'.join(fields['group_columns'])})"
        part = {
            "label": label,
            "products": [intercept],
            "shift": np.zeros(1),
            "scale": np.ones(1),
            "correlated": True,
        }
        fields |= {"label": label, "parts": [{"record": "varying_columns", "fields": part}]}
    for term in model["terms"]:
        if term["record"] == "term.mlp":
            term["fields"]["settled"] = not term["fields"].pop("warnings")
    model["terms"] = [linear, *model["terms"], *groupings]
    for term in model["terms"]:
        term["fields"].setdefault("blocks", [])


def _flatten_effects(effects: Tree, crossed: int) -> None:
    """The largest grouping's intercepts had a dense slope on the others', which stood apart."""
    slope, others = effects["slope"], effects.pop("crossed_mean")
    size = slope.shape[1] - len(others)
    rows, columns = np.nonzero(slope[:, size:])
    effects |= {
        "dimensions": [1] * (1 + crossed),
        "mean": np.append(effects["mean"], others),
        "slope": np.pad(slope[:, :size], ((0, len(others)), (0, crossed))),
        "residuals": effects.pop("crossed_draws") - others,
        "root": effects.pop("sd")[None, None],
        "link_values": slope[rows, size + columns],
        "link_rows": rows,
        "link_columns": columns,
    }


def _move_crossed_sds(posterior: Tree, crossed: int) -> None:
    """The SDs of all groupings but the largest were those of the last blocks."""
    block_sds, draws = posterior["block_sds"], posterior["draws"]
    logs = np.log(block_sds[:, -crossed:])
    deviations = logs - logs.mean(0)
    posterior |= {
        "mean": np.append(posterior["mean"], logs.mean(0)),
        "covariance": block_diag(posterior["covariance"], deviations.T @ deviations / len(logs)),
        "draws": np.hstack([draws, np.broadcast_to(logs, (len(draws), crossed))]),
    }
    if components := posterior["components"]:
        components["fields"]["loadings"] = np.pad(components["fields"]["loadings"], ((0, crossed), (0, 0)))


def _tagged(value: Tree) -> Tree:
    match value:
        case list():
            return [_tagged(item) for item in value]
        case {"borrowed": name}:
            return {"user_object": name}
        case {"record": name, "fields": dict(fields)}:
            renamed = {_FIELDS.get((name, key), key): _tagged(item) for key, item in fields.items()}
            return {"record": _TAGS[name], "fields": renamed}
    return value


_MIGRATIONS: dict[int, Callable[[Tree], Tree]] = {1: _from_format_1}
