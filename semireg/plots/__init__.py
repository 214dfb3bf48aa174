"""Figures of fits and of their performance."""
