"""What a job shows while it runs, and at its end."""

import time
from itertools import islice
from typing import Self

from rich import progress
from rich.console import Console

from triptych.jobs.folder import JobFolder, Row
from triptych.jobs.items import Task

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_LOG_SECONDS, _SHOWN_FAILURES = 30, 10


class Progress:
    """A bar on a terminal, and a line now and then in a log. Rates count from the first result."""

    def __init__(self, task: Task, total: int) -> None:
        self._unit = "pages" if task == "parse" else "items"
        self._rows, self._failed, self._first, self._logged = 0, 0, 0.0, 0.0
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
            console=console,
            speed_estimate_period=300,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("Loading the model", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def add(self, row: Row, share: float) -> None:
        now = time.monotonic()
        self._rows, self._failed = self._rows + 1, self._failed + (row["status"] == "failed")
        self._first = self._first or now
        rate = f", {(self._rows - 1) / (now - self._first):.3g} a second" if now - self._first > 1 else ""
        text = f"{self._rows:,} {self._unit}, {self._failed:,} failed{rate}"
        self._bar.update(self._task, advance=share, description=text)
        if not console.is_terminal and now - (self._logged or self._first) > _LOG_SECONDS:
            self._logged, task = now, self._bar.tasks[0]
            console.print(f"{task.percentage:.0f}%: {text}, about {task.time_remaining or 0:,.0f} s left")


def summarise(folder: JobFolder, new: int, skipped: int) -> None:
    counts, out = folder.counts, Console(highlight=False, markup=False, soft_wrap=True)
    out.print(f"{counts['ok']:,} ok and {counts['failed']:,} failed in {folder.uri}, of which {new:,} are new.")
    if skipped:
        out.print(f"Skipped {skipped:,} files of other kinds. Name such a file itself to have it read.")
    if counts["failed"]:
        failed = (row for row in folder.rows(["source", "status", "error"]) if row["status"] == "failed")
        for row in islice(failed, _SHOWN_FAILURES):
            out.print(f"  {row['source'][:300]!r}: {row['error']}")
        out.print("Every reason is in the column 'error'. Add --retry-failed to try those rows again.")
