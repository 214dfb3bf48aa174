"""R's spellings. Those with a plain meaning are translated; for others, the error gives semireg's."""

import ast
import re
from collections.abc import Callable
from functools import reduce

from semireg.errors import SemiregError
from semireg.formula.syntax import STRING, dotted, parse

PACKAGE = r"(?:base|stats|splines|rms|mgcv|survival)::"
FACTOR = r"(?:C|factor|as\.factor)"

OTHER_FUNCTIONS = {
    "interaction": "Write a:b.",
    "ordered": "Write C(x, Poly, levels=[...]), with the levels from lowest to highest.",
    **dict.fromkeys(("pspline", "lo"), "For a penalised smooth, write s(x)."),
    **dict.fromkeys(("ti", "t2"), "For a smooth surface, write te(x, z)."),
    "cluster": "Pass groups= to fit.",
    "frailty": "Write (1 | group).",
}
_UNTRANSLATED = {
    r"\w\$\w": "Name a column alone, as x and not data$x.",
    r"%%|%/%": "For R's %% and %/%, write % and //.",
    r"%in%\s*\d+\s*:": "For x %in% 1:3, write x.isin([1, 2, 3]).",
    r"\bis\.na\s*\(": "Missing values never reach a formula. Compute that column first.",
}
_SPELLING = re.compile(
    rf"(?P<text>{STRING})|(?P<package>{PACKAGE})|(?P<operator>!(?!=)|%in%|&&?|\|\|?)"
    r"|(?P<dotted>\bas\.(?=\w+\s*\()|\b[A-Za-z]+\.(?=[a-z]+\s*=(?!=)))"
)
_OPERATORS = {"!": "not", "%in%": "in", "&": "and", "&&": "and", "|": "or", "||": "or"}
_ONLY_IN_R = re.compile(r"!(?!=)|%in%|&&|\|\||\bifelse\s*\(")

_CONSTANTS = {"TRUE": "True", "FALSE": "False", "NULL": "None", "Inf": "np.inf", "pi": "np.pi"}
_INITIALS = {"T": "True", "F": "False"}  # only as options, since elsewhere they may be a misspelt column
_RENAMED = {"ifelse": "np.where", "ceiling": "np.ceil", "quantile": "np.quantile", "cut": "pd.cut"} | {
    name: f"np.{name}"
    for name in ("floor", "trunc", "sign", "log1p", "expm1", "sin", "cos", "tan", "tanh", "mean", "median")
}
_OPTIONS = {"breaks": "bins", "intercept": "include_intercept"}
_CASTS = {"as_numeric": "float", "as_double": "float", "as_integer": "int", "as_logical": "bool"}
_OTHER_SMOOTHS = {"re": "(1 | group)", "cc": "cc(x, df=5, constraints='center')", "fs": "s(x, by=group)"}
_PLAIN_SMOOTHS = ("tp", "cr", "ps", "bs")


def refuse_untranslated(formula: str) -> None:
    bare = re.sub(rf"{STRING}|`[^`]*`", "x", formula)
    for pattern, advice in _UNTRANSLATED.items():
        if re.search(pattern, bare):
            raise SemiregError(f"cannot read the R in {formula[:200]!r}. {advice}")


def as_python(text: str) -> str:
    """Text that Python can parse. Its ``not``, ``and`` and ``or`` bind as R's ``!``, ``&`` and ``|`` do."""
    is_r = _ONLY_IN_R.search(re.sub(STRING, "", text))

    def spelt(found: re.Match[str]) -> str:
        if found["package"]:
            return ""
        if found["dotted"]:
            return found[0].replace(".", "_")
        return f" {_OPERATORS[found[0]]} " if found["operator"] and is_r else found[0]

    return _SPELLING.sub(spelt, text)


class Translator(ast.NodeTransformer):
    """Rewrites R's functions and constants in the term ``label``, but no name that the caller defines."""

    def __init__(
        self, label: str, is_variable: Callable[[str], bool], is_function: Callable[[str], bool]
    ) -> None:
        self.label, self.is_variable, self.is_function = label, is_variable, is_function

    def _refusal(self, spelling: str) -> SemiregError:
        return SemiregError(f"cannot read {self.label} as R would. Write {spelling}.")

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return parse(_CONSTANTS[node.id]) if node.id in _CONSTANTS and not self.is_variable(node.id) else node

    def visit_keyword(self, node: ast.keyword) -> ast.keyword:
        name = dotted(node.value)
        is_initial = name is not None and name in _INITIALS and not self.is_variable(name)
        return ast.keyword(node.arg, parse(_INITIALS[str(name)]) if is_initial else self.visit(node.value))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("np.logical_not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        op = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda left, right: ast.BinOp(left, op, right), node.values)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Compare(left=ast.BinOp(), ops=[ast.In() | ast.NotIn()]):  # %in% binds tighter than in
                raise self._refusal("x.isin([...]), with brackets around any arithmetic")
            case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() as op], comparators=[items]):
                test = _method(left, "isin", ast.List([items]) if isinstance(items, ast.Constant) else items)
                return test if isinstance(op, ast.In) else _call("np.logical_not", test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = dotted(node.func)
        if name in ("s", "te"):
            return self._smooth(node)
        if name is None or "." in name or self.is_function(name):
            return node
        if name in ("factor", "as_factor", "relevel"):
            return self._factor(name, node)
        if name in ("bs", "ns", "cut"):
            node.keywords = [keyword for old in node.keywords for keyword in _renamed_option(old)]
        node.keywords = [keyword for keyword in node.keywords if keyword.arg != "na_rm"]  # none is missing
        match name, node.args, node.keywords:
            case "c", items, []:
                return ast.List(items)
            case "pmax" | "pmin", [_, _, *_], []:
                return reduce(
                    lambda a, b: _call("np.maximum" if name == "pmax" else "np.minimum", a, b), node.args
                )
            case "sd", [x], []:
                return _method(x, "std")
            case _, [x], [] if name in _CASTS:
                if _is_factor(x):  # R gives the levels' positions
                    raise self._refusal("x.map({'low': 1, 'high': 2}), with each level's number")
                return _method(x, "astype", ast.Constant(_CASTS[name]))
        if name in _RENAMED:
            node.func = parse(_RENAMED[name])
        return node

    def _factor(self, name: str, node: ast.Call) -> ast.expr:
        second = "ref" if name == "relevel" else "levels"
        given = dict(zip(("x", second), node.args, strict=False)) | {k.arg: k.value for k in node.keywords}
        if "x" not in given or len(node.args) > 2 or given.keys() - {"x", second}:
            raise self._refusal("C(x), C(x, levels=[...]), C(x, Treatment('reference')) or C(x, Poly)")
        x = given["x"]
        factor = x if isinstance(x, ast.Call) and _is_factor(x) else _call("C", x)
        if "levels" in given:
            factor.keywords.append(ast.keyword("levels", given["levels"]))
        if name == "relevel":
            match given.get("ref"):
                case ast.Constant(value=str()) as level:
                    factor.args[1:] = [_call("Treatment", level)]
                case _:  # R takes a number as a position among the levels
                    raise self._refusal("C(x, Treatment(level)), with the level's value and not its position")
        return factor

    def _smooth(self, node: ast.Call) -> ast.expr:
        """mgcv's bases for one smooth curve give much the same fit, so all stand for ``s``'s own."""
        for keyword in list(node.keywords):
            match keyword:
                case ast.keyword(arg="bs", value=ast.Constant(value=str(basis))):
                    if basis not in _PLAIN_SMOOTHS:
                        raise self._refusal(_OTHER_SMOOTHS.get(basis, "s(x), a penalised cubic spline"))
                    node.keywords.remove(keyword)
                case ast.keyword(arg="fx" | "df"):
                    raise self._refusal("s(x, k=10), or ns(x, df=4) for fixed degrees of freedom")
        return node


def _renamed_option(keyword: ast.keyword) -> list[ast.keyword]:
    match keyword:
        case ast.keyword(arg="Boundary_knots", value=ast.List(elts=[low, high])):
            return [ast.keyword("lower_bound", low), ast.keyword("upper_bound", high)]
    return [ast.keyword(_OPTIONS.get(str(keyword.arg), keyword.arg), keyword.value)]


def _is_factor(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func) == "C"


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(parse(function), list(arguments))


def _method(owner: ast.expr, name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(owner, name), list(arguments))
