"""The columns that each task gives, and the rest of a stored row."""

import pyarrow as pa

from triptych.jobs.items import Task

_TEXT, _NUMBER = pa.string(), pa.int64()
_OUTCOME = {"status": _TEXT, "error": _TEXT}

RESULTS: dict[Task, pa.Schema] = {
    "caption": pa.schema(_OUTCOME | {"caption": _TEXT, "finish_reason": _TEXT}),
    "parse": pa.schema(
        _OUTCOME | {"page": _NUMBER, "markdown": _TEXT, "pages": _NUMBER, "page_status": _TEXT, "blocks": _TEXT}
    ),
}
# From the item.
ORIGINS: dict[Task, pa.Schema] = {
    "caption": pa.schema(dict.fromkeys(("source", "version", "name", "origin", "prompt"), _TEXT)),
    "parse": pa.schema(dict.fromkeys(("source", "version", "name", "origin"), _TEXT)),
}
STORED = {task: pa.unify_schemas([ORIGINS[task], RESULTS[task]]) for task in RESULTS}
