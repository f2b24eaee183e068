"""What a job shows while it runs, and at its end."""

import time
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Self

from rich import progress
from rich.console import Console

from triptych.jobs.exports import SKIPPED_FILE
from triptych.jobs.folder import JobFolder
from triptych.jobs.job import Job, Row
from triptych.jobs.tables import column_key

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


def note_unknown_placeholders(job: Job, columns: Collection[str]) -> None:
    """A mistyped name is no error, because a prompt may have braces for other reasons."""
    known = set(map(column_key, columns))
    for name in job.used_columns if job.takes_prompts else ():
        if column_key(name) not in known:
            console.print(f"No input has a column named {name!r}, so {{{name}}} stays in the prompt as it is.")


def summarise(folder: JobFolder, new: int, skipped: Mapping[str, str], problems: list[tuple[str, str]]) -> None:
    counts = folder.counts
    out = Console(highlight=False, markup=False, soft_wrap=True)
    out.print(f"{counts['ok']:,} ok and {counts['failed']:,} failed in {folder.uri}, of which {new:,} are new.")
    if folder.job.takes_prompts and counts["text_only"]:
        out.print(f"{counts['text_only']:,} rows have no file, and were answered from their text alone.")
    if folder.job.takes_prompts and counts["truncated"]:
        out.print(f"{counts['truncated']:,} captions were cut off. --drop-truncated leaves those out of the exports.")
    if skipped:
        out.print(
            f"Skipped {len(skipped):,} files, which {SKIPPED_FILE} lists. Name such a file itself to have it read."
        )
        for source, reason in islice(skipped.items(), _SHOWN_FAILURES):
            out.print(f"  {source[:300]!r}: {reason}")
    if problems:
        advice = " Delete a document's Markdown to have them tried again." if folder.job.has_pages else ""
        out.print(f"{len(problems):,} exports were not made.{advice}")
        for source, reason in problems[:_SHOWN_FAILURES]:
            out.print(f"  {source[:300]!r}: {reason}")
    if counts["failed"]:
        rows = folder.rows(["source", "origin", "row", "status", "error"])
        for row in islice((row for row in rows if row["status"] == "failed"), _SHOWN_FAILURES):
            source = row["source"] or f"{row['origin']}#{row['row']}"
            out.print(f"  {source[:300]!r}: {row['error']}")
        out.print("Every reason is in the column 'error'. Add --retry-failed to try those rows again.")
