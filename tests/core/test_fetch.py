"""URLs. Connections go only to this file's own loopback servers; other ranges are checked as a pure function."""

import asyncio
import base64
import gzip
from contextlib import asynccontextmanager
from ipaddress import ip_network

import pytest
from aiohttp import web

from triptych.errors import BadRequest
from triptych.media.addresses import is_allowed
from triptych.media.fetch import Fetcher
from triptych.settings import Limits

PAYLOAD = bytes(range(250, 256)) * 20 + b"!"
ENCODED = base64.b64encode(PAYLOAD).decode()


@asynccontextmanager
async def mock(host="127.0.0.1"):
    seen = []

    async def answer(request):
        seen.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=PAYLOAD, content_type="text/html")
            case "/page":
                return web.Response(text="\n<!DOCTYPE html><p>Log in")
            case "/go":
                raise web.HTTPFound(request.query.get("to", "/go"))
            case "/large":
                return web.Response(body=bytes(5000))
            case "/packed":
                return web.Response(body=gzip.compress(bytes(10**5)), headers={"Content-Encoding": "gzip"})
            case "/drip":
                response = web.StreamResponse()
                await response.prepare(request)
                for _ in range(50):
                    await response.write(b".")
                    await asyncio.sleep(0.1)
        raise web.HTTPNotFound

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, host, 0).start()
    try:
        yield f"http://{host}:{runner.addresses[0][1]}", seen
    finally:
        await runner.cleanup()


async def fetch(url, **limits):
    return await Fetcher(Limits(**limits)).fetch(url)


async def test_an_allowed_url_is_read_through_a_redirect_whatever_its_type():
    async with mock() as (url, _):
        assert await fetch(f"{url}/go?to=/image", allowed_networks=["127.0.0.1/32"]) == PAYLOAD


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "HTTP 404"),
        ("/page", "HTML page"),
        ("/go", "redirects more than 5 times"),
        ("/go?to=file:///missing.png", "could not be fetched"),
        ("/drip", "within 1 seconds"),
        ("/large", "limit of 1,000 bytes"),
        ("/packed", "limit of 1,000 bytes"),
    ],
)
async def test_a_bad_url_is_refused(path, cause):
    async with mock() as (url, _):
        with pytest.raises(BadRequest, match=cause):
            await fetch(url + path, allowed_networks=["127.0.0.1/32"], fetch_seconds=1, max_body_bytes=1000)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1"])
async def test_loopback_is_not_contacted_by_default(host):
    async with mock() as (url, seen):
        with pytest.raises(BadRequest):
            await fetch(url.replace("127.0.0.1", host) + "/image")
    assert not seen


async def test_a_redirect_is_checked_like_the_first_address():
    async with mock() as (outer, _), mock("127.0.0.2") as (inner, seen):
        with pytest.raises(BadRequest, match="not public"):
            await fetch(f"{outer}/go?to={inner}/image", allowed_networks=["127.0.0.1/32"])
    assert not seen


def test_address_ranges():
    private = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.0.0.9", "169.254.169.254", "172.16.0.1", "192.168.1.1"]
    private += ["192.0.0.192", "168.63.129.16", "224.0.0.1", "255.255.255.255", "::", "::1", "fe80::1%eth0", "fd00::1"]
    private += ["fec0::1", "ff0e::1", "::10.0.0.1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1"]
    assert [address for address in private if is_allowed(address, ())] == []
    assert all(is_allowed(a, ()) for a in ("8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"))
    assert [is_allowed(a, [ip_network("10.1.0.0/16")]) for a in ("10.1.2.3", "10.2.0.1", "::1")] == [True, False, False]


async def test_files_are_read_only_inside_allowed_folders(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "é 1.png").write_bytes(PAYLOAD)
    (secret := tmp_path / "open-not").write_bytes(b"secret")
    (folder / "link").symlink_to(secret)
    assert await fetch((folder / "é 1.png").as_uri(), allowed_folders=[folder]) == PAYLOAD
    for path, folders in (
        (folder / "é 1.png", []),
        *((p, [folder]) for p in (secret, folder / "link", folder / "../open-not")),
    ):
        with pytest.raises(BadRequest, match="allowed_folders"):
            await fetch(path.as_uri(), allowed_folders=folders)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{ENCODED}",
        f" DATA:;BASE64,{ENCODED}\n",
        f"data:text/plain;charset=utf-8;base64,{ENCODED.rstrip('=')}",
        f"data:image/png;base64,{ENCODED.replace('=', '%3D')}",
        f"data:image/png;base64,{base64.encodebytes(PAYLOAD).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(PAYLOAD).decode()}",
    ],
    ids=range(6),
)
async def test_data_urls_as_encoders_write_them(url):
    assert await fetch(url) == PAYLOAD


async def test_a_long_percent_encoded_data_url():
    assert await fetch("data:,xx" + "%00%fFa" * 50_000) == b"xx" + b"\0\xffa" * 50_000


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64,b'AAAA'", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64", "needs a comma"),
        (ENCODED, "must start with"),
        ("/home/photo.jpg", "must start with"),
        ("http://", "could not be fetched"),
        ("http://[", "could not be fetched"),
        ("file:///\0", "cannot be read"),
    ],
)
async def test_malformed_urls(url, cause):
    with pytest.raises(BadRequest, match=cause):
        await fetch(url)
