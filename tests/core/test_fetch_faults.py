"""What a URL's server receives, and which of its faults are retried. All servers are on loopback."""

import socket

import pytest

from tests.servers import reply, web_server
from triptych.errors import BadRequest
from triptych.jobs.items import Item, read_item
from triptych.jobs.work import Work, run_step
from triptych.media.fetch import Fetcher
from triptych.settings import Limits

FILE = bytes(range(200))
SIGNED = "/a%26b%28c%29%3A%7e.png?Credential=key%2F2026%2Fs3&Signature=x%2By%3D&name=a%20b+c"


def limits(**more):
    return Limits(**{"allowed_networks": ["127.0.0.1/32"], "fetch_seconds": 2} | more)


async def fetch(url, **more):
    return await Fetcher(limits(**more)).fetch(url)


@pytest.mark.parametrize("route", ["direct", "relative redirect", "absolute redirect"])
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (SIGNED, SIGNED),
        ("/my café.png?q=春 x#top", "/my%20caf%C3%A9.png?q=%E6%98%A5%20x"),
        ("/100%.png?half=a%2Fb c", "/100%25.png?half=a%2Fb%20c"),
        ("/a/../b//c%2F.png", "/b//c%2F.png"),
    ],
)
async def test_escapes_are_sent_as_given_and_typed_characters_are_escaped(route, given, sent):
    def answer(target, count):
        if target == "/go":
            return reply(302, Location=url + given if route == "absolute redirect" else given)
        return reply(body=FILE)

    with web_server(answer) as (url, counts):
        assert await fetch(url + (given if route == "direct" else "/go")) == FILE
    assert list(counts)[-1] == sent


async def test_a_long_header_is_accepted_up_to_a_limit():
    with web_server(lambda target, _: reply(body=FILE, Content_Security_Policy="x" * int(target[1:]))) as (url, counts):
        assert await fetch(f"{url}/65000") == FILE
        with pytest.raises(BadRequest, match="more than 65536 bytes"):
            await fetch(f"{url}/66000")
    assert counts["/66000"] == 1


@pytest.mark.parametrize(
    "fault",
    [reply(503), reply(429, Retry_After=0), reply(body=FILE)[:-20], b""],
    ids=["503", "429", "cut off", "no answer"],
)
async def test_a_transient_fault_is_retried(fault):
    with web_server(lambda _, count: fault if count < 3 else reply(body=FILE)) as (url, _):
        assert await fetch(url, max_body_bytes=len(FILE)) == FILE


async def row_error(url, **more):
    work = await run_step("media", Work(url, Item(url)), lambda work: read_item(work.payload, limits(**more)))
    return work.fields["error"]


@pytest.mark.parametrize(
    ("fault", "requests", "error"),
    [
        (reply(404), 1, "media: the URL answered with HTTP 404."),
        (reply(403), 1, "media: the URL answered with HTTP 403."),
        (reply(body=FILE, Content_Encoding="gzip"), 1, "media: the URL could not be fetched"),
        (reply(503), 4, "network: the URL answered with HTTP 503."),
        (reply(429, Retry_After=3600), 1, "network: the URL answered with HTTP 429."),
    ],
    ids=["404", "403", "bad gzip", "503", "429 for an hour"],
)
async def test_a_lasting_fault_is_the_rows_or_the_networks(fault, requests, error):
    with web_server(lambda *_: fault) as (url, counts):
        assert (await row_error(url)).startswith(error)
    assert counts == {"/": requests}


@pytest.mark.parametrize("listening", [False, True], ids=["refuses", "never answers"])
async def test_a_server_that_is_down_is_the_networks_fault(listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        error = await row_error(f"http://127.0.0.1:{server.getsockname()[1]}", fetch_seconds=0.2)
    assert error.startswith("network: ")
