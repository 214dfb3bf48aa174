"""Numbers rounded as a journal prints them."""

import numpy as np

_SMALLEST_P = 0.001
_DECIMALS = 2  # of numbers below 10; each further digit before the point takes one away
_MOST_DECIMALS = 8
_STEPS = 10  # an interval spans at least so many steps of its last digit
_PLAIN = (1e-4, 1e6)  # a ratio outside this range gets an exponent, and so does any larger number


def with_interval(estimate: float, lower: float, upper: float, is_ratio: bool) -> str:
    """As in ``1.52 (0.98 to 2.36)``, with more decimals where the interval is too narrow for two."""
    needed = int(np.clip(np.ceil(-np.log10(max(upper - lower, 1e-300) / _STEPS)), 0, _MOST_DECIMALS))
    # Differences share their decimals. A ratio's limits can lie orders of magnitude apart.
    largest = max(abs(lower), abs(upper))

    def rounded(value: float) -> str:
        size = value if is_ratio else largest
        if abs(value) >= _PLAIN[1] or (is_ratio and value < _PLAIN[0]):
            return f"{value:.1e}"
        decimals = max(_DECIMALS - int(np.log10(max(size, 1))), needed)
        if is_ratio and value < 0.1:
            decimals = max(decimals, 1 - int(np.floor(np.log10(value))))  # two significant digits
        return f"{value:z.{decimals}f}"

    return f"{rounded(estimate)} ({rounded(lower)} to {rounded(upper)})"


def p_value(p: float) -> str:
    if np.isnan(p):
        return ""
    return f"<{_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def count(number: float) -> str:
    return "" if np.isnan(number) else f"{number:,.0f}"
