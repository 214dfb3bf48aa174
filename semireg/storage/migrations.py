"""Bring the tree of an earlier format up to the current one. A migration never imports a record's class."""

from collections.abc import Callable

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


def migrate(tree: Tree, version: int) -> Tree:
    for earlier in range(version, FORMAT):
        tree = _MIGRATIONS[earlier](tree)
    return tree


def _from_format_1(tree: Tree) -> Tree:
    return _tagged(tree)


def _tagged(value: Tree) -> Tree:
    match value:
        case list():
            return [_tagged(item) for item in value]
        case {"borrowed": name}:
            return {"user_object": name}
        case {"record": name, "fields": dict(fields)}:
            return {"record": _TAGS[name], "fields": {key: _tagged(item) for key, item in fields.items()}}
    return value


_MIGRATIONS: dict[int, Callable[[Tree], Tree]] = {1: _from_format_1}
