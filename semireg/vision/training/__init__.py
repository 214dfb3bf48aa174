"""Training an ensemble with cross-fitting."""
