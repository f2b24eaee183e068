"""Opens a file with one of docling's back ends. None of them may fetch or read what the file links to."""

import io
from typing import Any

from docling.datamodel.base_models import InputFormat
from docling.datamodel.document import InputDocument

from triptych.documents.office.archive import MAX_MEMBERS
from triptych.settings import Limits


def open_backend(backend: Any, options: Any, data: bytes, suffix: str) -> Any:
    """docling's DocumentConverter would also import its PDF pipelines, whose packages are not installed."""
    assert not options.enable_remote_fetch and not options.enable_local_fetch
    opened = InputDocument(io.BytesIO(data), InputFormat(suffix), backend, options, f"file.{suffix}")
    if rejection := opened._rejection:
        raise ValueError(rejection.message) from rejection.original_error
    return opened._backend


def archive_options(limits: Limits) -> dict[str, Any]:
    """They replace docling's own limits on an archive."""
    size = limits.max_unpacked_bytes
    return {"max_total_bytes": size, "max_file_bytes": size, "max_member_count": MAX_MEMBERS}
