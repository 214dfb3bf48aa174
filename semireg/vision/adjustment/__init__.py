"""From the networks' readings to columns that adjust the other terms."""
