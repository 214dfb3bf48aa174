"""A model's terms and family, and the path from a formula to a fitted state."""
