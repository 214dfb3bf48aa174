"""Bring the tree of an earlier format up to the current one. A migration never imports a record's class."""

from collections.abc import Callable
from itertools import accumulate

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
    "Grouping": "term.random_intercept",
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
    _gather_terms(model, details["blocks"])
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
    for place, grouping in enumerate(groupings):
        fields = grouping["fields"]
        fields |= {"label": f"(1 | {':'.join(fields['group_columns'])})", "is_largest": place == 0}
    for term in model["terms"]:
        if term["record"] == "term.mlp":
            term["fields"]["settled"] = not term["fields"].pop("warnings")
    model["terms"] = [linear, *model["terms"], *groupings]
    for term in model["terms"]:
        term["fields"].setdefault("blocks", [])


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
