"""A batch's input file: a request on each line."""

import json
from codecs import BOM_UTF8
from pathlib import Path
from typing import NamedTuple

from triptych.batches.database import Json

MAX_REQUESTS = 50_000
_MAX_ERRORS = 20
_MAX_ID_LENGTH = 512


class Span(NamedTuple):
    """Where a request is in the file. Lines count from 1, and `start` and `size` are in bytes."""

    line: int
    start: int
    size: int


def check_input(path: Path, endpoint: str, max_line_bytes: int) -> tuple[list[Span], list[Json]]:
    """Returns the requests, and the errors that fail the whole batch. A bad body fails only its request, later."""
    spans: list[Span] = []
    errors: list[Json] = []
    seen_ids: set[str] = set()
    start = 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(max_line_bytes + 1), b""), start=1):
            if len(line) > max_line_bytes:
                errors.append(batch_error("body_too_large", f"A line may have {max_line_bytes:,} bytes.", number))
                return [], errors
            if line.removeprefix(BOM_UTF8).strip():
                spans.append(Span(number, start, len(line)))
                if code_and_message := _check_line(line, endpoint, seen_ids):
                    errors.append(batch_error(*code_and_message, number))
            start += len(line)
            if len(spans) > MAX_REQUESTS:
                errors.append(batch_error("too_many_requests", f"A batch may have {MAX_REQUESTS:,} requests.", number))
                break
            if len(errors) >= _MAX_ERRORS:
                break
    if not spans:
        return [], [batch_error("empty_file", "The input file has no requests.")]
    return spans, errors


def read_request(path: Path, span: Span) -> Json:
    with path.open("rb") as file:
        file.seek(span.start)
        return dict(json.loads(file.read(span.size).decode("utf-8-sig")))


def _check_line(line: bytes, endpoint: str, seen_ids: set[str]) -> tuple[str, str] | None:
    try:
        request = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return "invalid_json_line", "The line is not UTF-8. Save the file as UTF-8."
    except (ValueError, RecursionError) as error:
        return "invalid_json_line", f"The line is not JSON: {error}. Each request takes one line."
    if not isinstance(request, dict) or not isinstance(request.get("body"), dict):
        return "missing_required_parameter", "The line must be an object, with an object as its body."
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _MAX_ID_LENGTH:
        return "invalid_custom_id", f"custom_id must be a string of 1 to {_MAX_ID_LENGTH} characters."
    if custom_id in seen_ids:
        return "duplicate_custom_id", "An earlier line has the same custom_id."
    seen_ids.add(custom_id)
    # Mistral's batch files have neither a method nor a url.
    if str(request.get("method", "POST")).upper() != "POST" or request.get("url", endpoint) != endpoint:
        return "invalid_url", f"The method must be POST, and the url the batch's endpoint, {endpoint}."
    return None


def batch_error(code: str, message: str, line: int | None = None) -> Json:
    return {"code": code, "message": message, "param": None, "line": line}
