"""TrainingRows an ensemble with cross-fitting."""
