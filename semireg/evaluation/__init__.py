"""Scores of predictions against observed outcomes."""
