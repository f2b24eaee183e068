"""A batch's input file: a request on each line."""

import json
from pathlib import Path
from typing import Any, NamedTuple

MOST_REQUESTS, _MOST_FAULTS, _LONGEST_ID = 50_000, 20, 512


class Span(NamedTuple):
    """Where a request is in the file. Lines count from 1."""

    line: int
    start: int
    size: int


def check_input(path: Path, endpoint: str, most_bytes: int) -> tuple[list[Span], list[dict[str, Any]]]:
    """The requests, and the faults that stop the whole batch. A fault in a body fails only its request, later."""
    spans, faults, seen, start = list[Span](), list[dict[str, Any]](), set[str](), 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(most_bytes + 1), b""), start=1):
            if len(line) > most_bytes:
                return [], [*faults, fault("body_too_large", f"A line may have {most_bytes:,} bytes.", number)]
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                spans.append(Span(number, start, len(line)))
                if found := _check_line(line, endpoint, seen):
                    faults.append(fault(*found, number))
            start += len(line)
            if len(spans) > MOST_REQUESTS:
                faults.append(fault("too_many_requests", f"A batch may have {MOST_REQUESTS:,} requests.", number))
            if len(faults) >= _MOST_FAULTS or len(spans) > MOST_REQUESTS:
                break
    return spans, faults if spans else [fault("empty_file", "The input file has no requests.")]


def read_request(path: Path, span: Span) -> dict[str, Any]:
    with path.open("rb") as file:
        file.seek(span.start)
        return dict(json.loads(file.read(span.size).decode("utf-8-sig")))


def _check_line(line: bytes, endpoint: str, seen: set[str]) -> tuple[str, str] | None:
    try:
        request = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return "invalid_json_line", "The line is not UTF-8. Save the file as UTF-8."
    except (ValueError, RecursionError) as error:
        return "invalid_json_line", f"The line is not JSON: {error}. Each request takes one line."
    if not isinstance(request, dict) or not isinstance(request.get("body"), dict):
        return "missing_required_parameter", "The line must be an object, with an object as its body."
    if not isinstance(name := request.get("custom_id"), str) or not 0 < len(name) <= _LONGEST_ID:
        return "invalid_custom_id", f"custom_id must be a string of 1 to {_LONGEST_ID} characters."
    if name in seen:
        return "duplicate_custom_id", "An earlier line has the same custom_id."
    seen.add(name)
    # Mistral's batch files name neither.
    if str(request.get("method", "POST")).upper() != "POST" or request.get("url", endpoint) != endpoint:
        return "invalid_url", f"The method must be POST, and the url the batch's endpoint, {endpoint}."
    return None


def fault(code: str, message: str, line: int | None = None) -> dict[str, Any]:
    return {"code": code, "message": message, "param": None, "line": line}
