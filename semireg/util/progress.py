"""Progress bars that appear only once work has passed a second."""

import os
import sys

# tqdm.auto warns in notebooks that lack ipywidgets; the plain bar works in all of them.
lazy from tqdm import tqdm


class _Silent:
    def update(self, n: float = 1) -> None:
        pass

    def __enter__(self) -> _Silent:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def visible(show: bool) -> bool:
    """Bars are drawn in a terminal or a notebook, never in a log."""
    if os.environ.get("TQDM_DISABLE"):  # cmdstanpy's sampler fails if its bar is disabled from outside
        return False
    return show and ("ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty()))


def bar(description: str, total: int | None, show: bool) -> tqdm | _Silent:
    """A context manager with ``update(n)``."""
    return tqdm(desc=description, total=total, delay=1, leave=False) if visible(show) else _Silent()
