"""The API key. Only its digest is passed around, so the key is in no config or dashboard."""

import hashlib
import hmac
import os

from triptych.errors import Unauthorized


def key_digest_from_environment() -> bytes | None:
    key = os.environ.get("TRIPTYCH_API_KEY", "").strip()
    return hashlib.sha256(key.encode()).digest() if key else None


def check_key(authorization: str, digest: bytes) -> None:
    scheme, _, key = authorization.partition(" ")
    given = hashlib.sha256(key.strip().encode("latin-1")).digest()
    if scheme.lower() != "bearer" or not hmac.compare_digest(given, digest):
        raise Unauthorized(
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.", "invalid_api_key"
        )
