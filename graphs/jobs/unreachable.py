"""URLs whose server or network is down. They get no rows, so that the next run tries them again."""

from triptych.errors import JobError
from triptych.jobs.folder import Row
from triptych.jobs.work import NETWORK

# This many in a row mean an outage, and not a list with some dead links.
_MAX_CONSECUTIVE = 200


class UnreachableUrls:
    """With `skip`, they are recorded as failed rows like any other."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self._reasons: dict[tuple[str, str], str] = {}
        self._consecutive: set[tuple[str, str]] = set()

    def holds_back(self, row: Row) -> bool:
        """Whether the row must stay out of the output. Raises `JobError` in an outage."""
        stage, _, reason = (row["error"] or "").partition(": ")
        if self._skip or stage != NETWORK:
            self._consecutive.clear()
            return False
        # A row with no file has only its version. A pipeline may still fetch a URL for it.
        key = (row["source"], "" if row["source"] else row["version"])
        self._reasons[key] = reason
        self._consecutive.add(key)
        if len(self._consecutive) >= _MAX_CONSECUTIVE:
            self.check()
        return True

    def check(self) -> None:
        if self._reasons:
            (url, _), reason = next(iter(self._reasons.items()))
            example = f", such as {url.partition('?')[0][:200]!r}" if url else ""
            raise JobError(
                f"could not reach {len(self._reasons):,} of the URLs{example}: "
                f"{' '.join(reason.split()).rstrip('.')}. What was finished is saved; run the command again to go on, "
                "or add --skip-unreachable to record them as failed"
            )
