"""Procedures that call ``fit`` many times."""
