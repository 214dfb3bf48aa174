"""Formulas: their grammar, and an interpreter for the expressions in them."""
