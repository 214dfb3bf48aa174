"""Replace all in an expression that depends on the whole table, such as a mean or knots, with its value."""

import ast

import numpy as np

from semireg.formula import functions
from semireg.formula.categories import compare_by_rank
from semireg.formula.interpreter import Interpreter, undefined
from semireg.formula.operators import floats
from semireg.formula.syntax import column_name, columns_in, literal, parse


class Freezer(ast.NodeTransformer):
    """Rewrites a tree from its leaves up. ``interpreter`` holds the training rows."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.label, self.table = interpreter.label, interpreter.table

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return compare_by_rank(node, self.table)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if column_name(node) is not None:
            return node
        self.generic_visit(node)
        if not columns_in(node):
            return literal(self.interpreter.value(node))
        name, nodes = self.interpreter.callee(node)
        uses_all_rows = name in functions.AGGREGATES or name in functions.LEARNERS
        if name in self.interpreter.user_functions or not uses_all_rows:
            return node
        arguments, options = self.interpreter.arguments(nodes, node)
        if arguments and np.any(bad := ~np.isfinite(floats(arguments[0]))):
            raise undefined(self.label, self.table, bad)
        if name in functions.AGGREGATES:
            return literal(functions.AGGREGATES[name](*arguments, **options))
        if not nodes:
            raise ValueError(f"give {name} its column first, without a name")
        frozen = functions.LEARNERS[name](*arguments, **options)
        keywords = [ast.keyword(key, literal(value)) for key, value in frozen.options.items()]
        return ast.Call(parse(frozen.function), nodes[:1], keywords)
