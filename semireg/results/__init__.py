"""What a fit reports: coefficients, ratios, effects, predictions and the summary."""
