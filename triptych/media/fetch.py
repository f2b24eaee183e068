"""A URL from a request to its bytes: `data:`, guarded `http(s):`, and `file:` inside allowed folders."""

import asyncio
import base64
import errno
import re
import socket
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import aiohttp

from triptych.errors import BadRequest
from triptych.media.addresses import is_allowed
from triptych.settings import Limits

_MOST_REDIRECTS = 5


class Fetcher:
    """One request's URLs. They share one deadline, and their files together may be as large as a body."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._room = limits, limits.max_body_bytes
        self._deadline = asyncio.get_running_loop().time() + limits.fetch_seconds

    async def fetch(self, url: str) -> bytes:
        url = url.strip()
        scheme = url[:8].partition(":")[0].lower()
        if scheme in ("http", "https"):
            return await self._download(url)
        if scheme not in ("data", "file"):
            raise _refused("the URL must start with https://, http:// or data: (as in data:image/png;base64,...).")
        return self._counted(await asyncio.to_thread(decode_data_url if scheme == "data" else self._read_file, url))

    def _counted(self, data: bytes) -> bytes:
        self._check_room(len(data))
        self._room -= len(data)
        return data

    def _check_room(self, size: int) -> None:
        if size > self._room:
            raise BadRequest(
                f"the request's files are over the limit of {self._limits.max_body_bytes:,} bytes.", "file_too_large"
            )

    async def _download(self, url: str) -> bytes:
        blocked = []

        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            # Each connection starts here, after name resolution and after any redirect, with the address it will use.
            family, kind, protocol, _, (host, *_) = address
            if not is_allowed(host, self._limits.allowed_networks):
                blocked.append(host)
                raise OSError(errno.EACCES, "not a public address")
            return socket.socket(family, kind, protocol)

        try:
            async with (
                asyncio.timeout_at(self._deadline),
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(socket_factory=open_socket)) as session,
                session.get(url, max_redirects=_MOST_REDIRECTS + 1, headers={"User-Agent": "Triptych"}) as response,
            ):
                if response.status != 200:
                    raise _refused(f"the URL answered with HTTP {response.status}.")
                self._check_room(response.content_length or 0)
                data = b"".join([self._counted(chunk) async for chunk in response.content.iter_chunked(2**20)])
        except TimeoutError:
            raise _refused(f"the URL did not deliver within {self._limits.fetch_seconds:g} seconds.") from None
        except aiohttp.TooManyRedirects:
            raise _refused(f"the URL redirects more than {_MOST_REDIRECTS} times.") from None
        except (aiohttp.ClientError, ValueError) as error:
            if blocked and isinstance(error, aiohttp.ClientConnectorError):
                raise BadRequest(
                    "the URL leads to an address that is not public, nor in limits.allowed_networks.", "url_not_allowed"
                ) from None
            raise _refused(f"the URL could not be fetched: {type(error).__name__}: {error}") from None
        if data[:256].lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise _refused("the URL leads to an HTML page. Link to the file itself.")
        return data

    def _read_file(self, url: str) -> bytes:
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()
            folders = (folder.expanduser().resolve() for folder in self._limits.allowed_folders)
            if parts.netloc not in ("", "localhost") or not any(path.is_relative_to(folder) for folder in folders):
                raise BadRequest("a file: URL must lie in one of limits.allowed_folders.", "url_not_allowed")
            if not path.is_file():
                raise _refused("there is no such file.")
            self._check_room(path.stat().st_size)
            return path.read_bytes()
        except (OSError, ValueError) as error:
            raise _refused(f"the file cannot be read: {error}") from None


def decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise _refused("a data: URL needs a comma before its content, as in data:image/png;base64,...")
    # In slices that end before a %, because unquoting takes over a hundred bytes for each escape.
    data = b"".join(unquote_to_bytes(match[0]) for match in re.finditer(r"(?s).{1,65536}[^%]*", payload))
    if not header.strip().lower().endswith("base64"):
        return data
    try:
        # Encoders differ in line breaks, alphabet and padding.
        data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise _refused(f"the data: URL is not valid base64: {error}.") from None


def _refused(reason: str) -> BadRequest:
    return BadRequest(reason, "invalid_url")
