"""Run many fits through joblib, and speak of their warnings once."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from semireg.errors import check_flag, check_jobs
from semireg.util.notices import Notice, gathered_notices, warn
from semireg.util.parallel import results_of
from semireg.util.progress import bar

MOST_QUOTED = 5


class Workers:
    """Runs jobs on joblib's active backend, and keeps their warnings until ``report``."""

    def __init__(self, n_jobs: int | None, progress: bool) -> None:
        check_jobs(n_jobs)
        check_flag("progress", progress)
        self.n_jobs, self.progress, self._done = n_jobs, progress, 0
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def run[T](self, description: str, jobs: Sequence[Callable[[], T]]) -> list[T]:
        results = []
        with bar(description, len(jobs), self.progress) as shown:
            for result, notices in results_of((partial(_quietly, job) for job in jobs), self.n_jobs):
                results.append(result)
                kinds = {notice.code: notice.text for notice in notices}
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
            warn("workflow_fits", "\n".join(lines))


def _quietly[T](job: Callable[[], T]) -> tuple[T, list[Notice]]:
    with gathered_notices() as notices:
        result = job()
    # These fits are never saved.
    return result, [notice for notice in notices if notice.code != "discloses_patients"]
