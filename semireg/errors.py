"""The package's one error and one warning, and the wording that they share."""

import difflib
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral, Real

_MOST_CHOICES = 40
_MOST_JOBS = 1024
SEEDS = 2**32  # a seed is below this


class SemiregError(ValueError):
    """A mistake in the formula, the data or the options."""


class SemiregWarning(UserWarning):
    """Something about a result that its reader should know. ``code`` says of what kind it is."""

    def __init__(self, text: str, code: str = "") -> None:
        super().__init__(text)
        self.code = code


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items, and mark that there are more."""
    shown = [str(item)[:200] for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def nearest(name: object, known: Iterable[object]) -> str:
    """Name the known names that ``name`` may be a slip for, if there are any."""
    names = [str(item) for item in known]
    near = difflib.get_close_matches(str(name)[:100].casefold(), [n.casefold() for n in names])
    found = [repr(n) for close in dict.fromkeys(near) for n in names if n.casefold() == close]
    return f"Did you mean {listing(found)}?" if found else ""


def suggestion(name: object, known: Iterable[object]) -> str:
    """Name the nearest known names, or else the first few."""
    names = list(known)
    return nearest(name, names) or f"Choose from: {listing(names, 12)}."


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        advice = f"{nearest(value, choices)} Choose from: {listing(choices, _MOST_CHOICES)}."
        raise SemiregError(f"{what} cannot be {value!r}. {advice.strip()}")


def check_count(what: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise SemiregError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_seed(value: object) -> None:
    check_count("seed", value, 0, SEEDS - 1)


def check_jobs(value: object) -> None:
    """``n_jobs``, as joblib takes it."""
    if value is not None:
        check_count("n_jobs", value, -_MOST_JOBS, _MOST_JOBS)
    if value == 0:
        raise SemiregError("n_jobs must be a number of workers, or -1 for one on each core, not 0.")


def check_fraction(what: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise SemiregError(f"{what} must be a number between 0 and 1, not {value!r}.")


def check_flag(what: str, value: object) -> None:
    if value is not True and value is not False:
        raise SemiregError(f"{what} must be True or False, not {value!r}.")
