"""Run many fits through joblib, and speak of their warnings once."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from semireg.errors import check_count, check_flag, gathered_warnings, warn
from semireg.util.progress import bar

MOST_QUOTED = 5


class Workers:
    """Runs jobs on joblib's active backend, and keeps their warnings until ``report``."""

    def __init__(self, n_jobs: int | None, progress: bool) -> None:
        if n_jobs is not None:
            check_count("n_jobs", n_jobs or False, -1024, 1024)
        check_flag("progress", progress)
        self.n_jobs, self.progress, self._done = n_jobs, progress, 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def run[T](self, description: str, jobs: Sequence[Callable[[], T]]) -> list[T]:
        import joblib

        streams = joblib.parallel.get_active_backend()[0].supports_return_generator
        pool = joblib.Parallel(self.n_jobs, return_as="generator" if streams else "list")
        results = []
        with bar(description, len(jobs), self.progress) as shown:
            for result, messages in pool(joblib.delayed(_quietly)(job) for job in jobs):
                results.append(result)
                # Warnings that differ only in their figures, or in a network's inputs, are one warning.
                kinds = {re.sub(r"mlp\(.*\)|(?<!\w)\d[\d.,]*", "", message): message for message in messages}
                self._counts.update(kinds.keys())
                self._examples = kinds | self._examples
                shown.update(1)
        self._done += len(jobs)
        return results

    def report(self) -> None:
        lines = [
            f"in {count} of {self._done} fits: {self._examples[kind]}"
            for kind, count in self._counts.most_common(MOST_QUOTED)
        ]
        if len(self._counts) > MOST_QUOTED:
            lines.append(f"There were {len(self._counts) - MOST_QUOTED} other, rarer warnings.")
        if lines:
            warn("\n".join(lines))


def _quietly(job: Callable[[], Any]) -> tuple[Any, list[str]]:
    with gathered_warnings() as messages:
        return job(), messages
