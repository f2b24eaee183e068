"""The first requests to a new server: the launcher's health poll, and an example for the user to paste."""

import json
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from triptych.graph.kind import ModelKind


def poll_health(url: str) -> dict[str, Any] | None:
    """Returns the body of /health, or None if the ingress does not answer yet."""
    try:
        try:
            response = build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5)
        except HTTPError as error:
            response = error
        with response:
            return dict(json.load(response))
    except (OSError, ValueError):
        return None


def example_request(url: str, kind: ModelKind, has_key: bool) -> str:
    key = ' -H "Authorization: Bearer $TRIPTYCH_API_KEY"' if has_key else ""
    example = kind.example_request()
    if not example:
        return f"curl {url}/v1/models{key}"
    route, fields = example
    body = json.dumps({"model": kind.model.name, **fields})
    return f"curl {url}/v1/{route} -H 'Content-Type: application/json'{key} -d '{body}'"
