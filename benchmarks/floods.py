"""Clients that send far more than a server can take. Each group of them runs in a process of its own."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp

_HEADERS = {"Content-Type": "application/json"}


class Reply(NamedTuple):
    status: int
    sent: float  # on the clock of time.time(), which processes share
    received: float


def repeat(url: str, body: dict, clients: int, start: float, end: float, pause: float) -> list[Reply]:
    """Each client sends its next request as soon as it has an answer, and `pause` seconds after a 429."""
    data = json.dumps(body).encode()
    replies: list[Reply] = []

    async def client(session: aiohttp.ClientSession, number: int) -> None:
        await asyncio.sleep(start - time.time() + number / clients)
        while time.time() < end:
            replies.append(reply := await _post(session, url, data, len(data)))
            if reply.status == 429:
                await asyncio.sleep(pause)

    async def run() -> None:
        async with _session() as session:
            await asyncio.gather(*(client(session, number) for number in range(clients)))

    asyncio.run(run())
    return replies


def send_large(url: str, head: bytes, tails: list[bytes]) -> list[Reply]:
    """One request for each tail, all at once. They share their `head`, so that the client needs little memory."""

    async def chunks(tail: bytes) -> AsyncIterator[bytes]:
        for start in range(0, len(head), 2**18):
            yield head[start : start + 2**18]
        yield tail

    async def run() -> list[Reply]:
        async with _session() as session:
            return await asyncio.gather(*(_post(session, url, chunks(tail), len(head) + len(tail)) for tail in tails))

    return asyncio.run(run())


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=300))


async def _post(session: aiohttp.ClientSession, url: str, data: bytes | AsyncIterator[bytes], size: int) -> Reply:
    sent = time.time()
    headers = _HEADERS | {"Content-Length": str(size)}
    async with session.post(f"{url}/v1/chat/completions", data=data, headers=headers) as response:
        await response.read()
        return Reply(response.status, sent, time.time())
