"""A URL from a request to its bytes: `data:`, guarded `http(s):`, and `file:` inside allowed folders."""

import asyncio
import errno
import random
import re
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

import aiohttp
import pybase64
from aiohttp.http_exceptions import ContentEncodingError
from yarl import URL

from triptych.errors import BadRequest
from triptych.media.addresses import is_allowed
from triptych.settings import Limits

_MAX_REDIRECTS = 5
_MAX_HEADER_BYTES = 65_536
_REDIRECT_STATUSES = {301, 302, 303, 307, 308}
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# The pause before each retry, as a share of `limits.fetch_seconds`.
_BACKOFF = (0.01, 0.03, 0.1)


class Unreachable(BadRequest):
    """The URL's server is down or busy, or the network is, so the same URL may work later."""

    retry_after = 0


class Fetcher:
    """Fetches one request's URLs. They share one deadline, and their files together must fit `max_body_bytes`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._bytes_left = limits.max_body_bytes
        self._deadline = asyncio.get_running_loop().time() + limits.fetch_seconds

    async def fetch(self, url: str | bytes) -> bytes:
        """Bytes are a file that the caller has already."""
        if isinstance(url, bytes):
            return url
        url = url.strip()
        scheme = url[:8].partition(":")[0].lower()
        if scheme in ("http", "https"):
            return await self._download(url)
        if scheme not in ("data", "file"):
            raise _invalid_url("the URL must start with https://, http:// or data: (as in data:image/png;base64,...).")
        read = decode_data_url if scheme == "data" else self._read_file
        return self._charge(await asyncio.to_thread(read, url))

    def _charge(self, data: bytes) -> bytes:
        self._check_size(len(data))
        self._bytes_left -= len(data)
        return data

    def _check_size(self, size: int) -> None:
        if size > self._bytes_left:
            raise BadRequest(
                f"the request's files are over the limit of {self._limits.max_body_bytes:,} bytes.", "file_too_large"
            )

    async def _download(self, url: str) -> bytes:
        for share in _BACKOFF:
            try:
                return await self._try_download(url)
            except Unreachable as error:
                pause = max(share * self._limits.fetch_seconds * random.uniform(1, 1.5), error.retry_after)
                if pause >= self._deadline - asyncio.get_running_loop().time():
                    raise
            await asyncio.sleep(pause)
        return await self._try_download(url)

    async def _try_download(self, url: str) -> bytes:
        blocked = []

        def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
            # Each connection starts here, after name resolution and after any redirect, with the address it will use.
            family, kind, protocol, _, (host, *_) = address
            if not is_allowed(host, self._limits.allowed_networks):
                blocked.append(host)
                raise OSError(errno.EACCES, "not a public address")
            return socket.socket(family, kind, protocol)

        response = None
        try:
            async with (
                asyncio.timeout_at(self._deadline),
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(socket_factory=open_socket),
                    headers={"User-Agent": "Triptych"},
                    max_field_size=_MAX_HEADER_BYTES,
                    max_line_size=_MAX_HEADER_BYTES,
                ) as session,
                await _get(session, url) as response,
            ):
                data = await self._read_body(response)
        except TimeoutError:
            # A server that never answered may be down. One that answered has a file that is too slow to fetch.
            error_class = Unreachable if response is None else BadRequest
            raise _invalid_url(
                f"the URL did not deliver within {self._limits.fetch_seconds:g} seconds.", error_class
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            if blocked and isinstance(error, aiohttp.ClientConnectorError):
                raise BadRequest(
                    "the URL leads to an address that is not public, nor in limits.allowed_networks.", "url_not_allowed"
                ) from None
            error_class = Unreachable if _is_transient(error) else BadRequest
            raise _invalid_url(f"the URL could not be fetched: {type(error).__name__}: {error}", error_class) from None
        if data[:256].lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise _invalid_url("the URL leads to an HTML page. Link to the file itself.")
        return data

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            reason = f"the URL answered with HTTP {response.status}."
            if response.status not in _TRANSIENT_STATUSES:
                raise _invalid_url(reason)
            error = Unreachable(reason, "invalid_url")
            if re.fullmatch("[0-9]{1,9}", seconds := response.headers.get("Retry-After", "")):
                error.retry_after = int(seconds)
            raise error
        self._check_size(response.content_length or 0)
        chunks = []
        try:
            async for chunk in response.content.iter_chunked(2**20):
                chunks.append(self._charge(chunk))
        except aiohttp.ClientError:
            # A download that broke off must not count against its own retry.
            self._bytes_left += sum(map(len, chunks))
            raise
        return b"".join(chunks)

    def _read_file(self, url: str) -> bytes:
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()
            folders = (folder.expanduser().resolve() for folder in self._limits.allowed_folders)
            if parts.netloc not in ("", "localhost") or not any(path.is_relative_to(folder) for folder in folders):
                raise BadRequest("a file: URL must lie in one of limits.allowed_folders.", "url_not_allowed")
            if not path.is_file():
                raise _invalid_url("there is no such file.")
            self._check_size(path.stat().st_size)
            return path.read_bytes()
        except (OSError, ValueError) as error:
            raise _invalid_url(f"the file cannot be read: {error}") from None


async def _get(session: aiohttp.ClientSession, url: str) -> aiohttp.ClientResponse:
    """aiohttp's own redirects either rewrite a target's escapes or leave its spaces bare, so they are followed here."""
    target = _resolve(url, URL())
    for _ in range(_MAX_REDIRECTS + 1):
        response = await session.get(target, allow_redirects=False)
        if response.status not in _REDIRECT_STATUSES or "Location" not in response.headers:
            return response
        response.close()
        target = _resolve(response.headers["Location"], target)
    raise _invalid_url(f"the URL redirects more than {_MAX_REDIRECTS} times.")


def _resolve(reference: str, base: URL) -> URL:
    """The URL to request. Its escapes stay as given, because a signature may cover them."""
    parts = urlsplit(reference)
    scheme = parts.scheme or base.scheme
    if scheme not in ("http", "https"):
        raise ValueError(f"a redirect leads to a {scheme}: URL")
    if parts.netloc:
        server = URL(f"{scheme}://{parts.netloc}")
        # A user name and password follow a redirect only within their own origin.
        if base.user and not server.user and server.origin() == base.origin():
            server = base.with_path("")
        base = server
    return base.join(URL.build(path=_escape(parts.path), query_string=_escape(parts.query), encoded=True))


def _escape(text: str) -> str:
    """Escapes only what a URL cannot hold, such as a space, an accent, or a % that starts no escape."""
    text = re.sub("%(?![0-9A-Fa-f]{2})", "%25", text)
    return quote(text, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")


def _is_transient(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return error.os_error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA)
    if isinstance(error, aiohttp.ClientSSLError) or isinstance(error.__cause__, ContentEncodingError):
        return False
    return isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)


def decode_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise _invalid_url("a data: URL needs a comma before its content, as in data:image/png;base64,...")
    is_base64 = header.strip().lower().endswith("base64")
    if is_base64:
        # Nearly all clients send plain base64. This path is much faster than the one below, and releases the GIL.
        with suppress(ValueError):
            return pybase64.b64decode(payload, validate=True)
    # Unquoting needs over 100 bytes of memory for each escape, so it runs on slices, each of which ends before a %.
    data = b"".join(unquote_to_bytes(match[0]) for match in re.finditer(r"(?s).{1,65536}[^%]*", payload))
    if not is_base64:
        return data
    try:
        # Encoders differ in line breaks, alphabet and padding.
        data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise _invalid_url(f"the data: URL is not valid base64: {error}.") from None


def _invalid_url(reason: str, error_class: type[BadRequest] = BadRequest) -> BadRequest:
    return error_class(reason, "invalid_url")
