"""Work through joblib, on whichever backend the caller has made active."""

from collections.abc import Callable, Iterable
from typing import Literal

lazy import joblib


def results_of[T](
    jobs: Iterable[Callable[[], T]], n_jobs: int | None, batch_size: int | Literal["auto"] = "auto"
) -> Iterable[T]:
    """In the jobs' order, and each as soon as it is ready if the backend can do that."""
    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    workers = joblib.Parallel(n_jobs, return_as="generator" if streams else "list", batch_size=batch_size)
    return workers(joblib.delayed(job)() for job in jobs)
