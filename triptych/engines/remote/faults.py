"""What a remote server's error says: whose fault it is, and whether to try again."""

import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self

_MAX_MESSAGE_CHARACTERS = 500


class RemoteFault(Exception):
    """One attempt's failure. `status` is None if the server gave none, as when the connection breaks."""

    def __init__(
        self, cause: str, status: int | None = None, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = 0.0

    @classmethod
    def from_body(cls, body: str, redact: Callable[[str], str], status: int | None = None) -> Self:
        """`body` is an error's JSON, in OpenAI's shape or one like it, or any other text.

        An error within a stream has no status of its own, but vLLM and SGLang give one as its code.
        `redact` gets each text once it is decoded, because JSON can spell a secret in many ways.
        """
        fields: Any = {}
        with suppress(ValueError):
            fields = json.loads(body)
            body = json.dumps(fields, ensure_ascii=False)
        if isinstance(fields, dict):
            fields = fields.get("error") or fields
        if not isinstance(fields, dict):
            fields = {"message": fields}
        code = fields.get("code")
        param = fields.get("param")
        message = " ".join(redact(str(fields.get("message") or fields.get("detail") or body)).split())
        if status is None:
            status = code if isinstance(code, int) else 500
        return cls(
            message[:_MAX_MESSAGE_CHARACTERS] or "no reason was given",
            status,
            redact(code) if isinstance(code, str) else None,
            redact(param) if isinstance(param, str) else None,
        )

    @property
    def blames_request(self) -> bool:
        return self.status in (400, 413, 415, 422)

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 409, 429) or self.status >= 500


def retry_after_seconds(headers: Mapping[str, str]) -> float:
    """The header has seconds or a date. It is 0 without a header that can be read."""
    value = headers.get("Retry-After", "")
    seconds = 0.0
    with suppress(ValueError):
        seconds = parsedate_to_datetime(value).timestamp() - time.time()
    with suppress(ValueError):
        seconds = float(value)
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0
