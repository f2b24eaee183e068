"""What a job shows while it runs, and at its end."""

import time
from itertools import islice
from typing import Self

from rich import progress
from rich.console import Console

from triptych.jobs.exports import SKIPPED_FILE
from triptych.jobs.folder import JobFolder, Row

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_LOG_SECONDS = 30
_SHOWN_FAILURES = 10


class Progress:
    """Shows a bar on a terminal, and otherwise prints a line now and then. The rate counts from the first result."""

    def __init__(self, unit: str, total_items: int) -> None:
        self._unit = unit
        self._rows = 0
        self._failed = 0
        self._first_row_at = 0.0
        self._logged_at = 0.0
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
            console=console,
            speed_estimate_period=300,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("Loading the model", total=total_items)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self._bar.stop()

    def add(self, row: Row, item_fraction: float) -> None:
        """The bar counts inputs, so a page moves it by `item_fraction`, which is its share of its document."""
        now = time.monotonic()
        if not self._rows:
            self._first_row_at = now
            self._logged_at = now
        self._rows += 1
        if row["status"] == "failed":
            self._failed += 1
        text = f"{self._rows:,} {self._unit}, {self._failed:,} failed"
        elapsed = now - self._first_row_at
        if elapsed > 1:
            text += f", {(self._rows - 1) / elapsed:.3g} a second"
        self._bar.update(self._task, advance=item_fraction, description=text)
        if not console.is_terminal and now - self._logged_at > _LOG_SECONDS:
            self._logged_at = now
            task = self._bar.tasks[0]
            console.print(f"{task.percentage:.0f}%: {text}, about {task.time_remaining or 0:,.0f} s left")


def summarise(folder: JobFolder, new: int, skipped: dict[str, str], problems: list[tuple[str, str]]) -> None:
    counts = folder.counts
    out = Console(highlight=False, markup=False, soft_wrap=True)
    out.print(f"{counts['ok']:,} ok and {counts['failed']:,} failed in {folder.uri}, of which {new:,} are new.")
    if skipped:
        out.print(
            f"Skipped {len(skipped):,} files, which {SKIPPED_FILE} lists. Name such a file itself to have it read."
        )
        for source, reason in islice(skipped.items(), _SHOWN_FAILURES):
            out.print(f"  {source[:300]!r}: {reason}")
    if problems:
        out.print(f"{len(problems):,} exports were not made. Delete a document's Markdown to have them tried again.")
        for source, reason in problems[:_SHOWN_FAILURES]:
            out.print(f"  {source[:300]!r}: {reason}")
    if counts["failed"]:
        failed = (row for row in folder.rows(["source", "status", "error"]) if row["status"] == "failed")
        for row in islice(failed, _SHOWN_FAILURES):
            out.print(f"  {row['source'][:300]!r}: {row['error']}")
        out.print("Every reason is in the column 'error'. Add --retry-failed to try those rows again.")
