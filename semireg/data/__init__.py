"""The one layer that reads and checks the caller's tables."""
