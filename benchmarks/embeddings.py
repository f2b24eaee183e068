"""The served rate of embeddings beside sentence-transformers' batched rate, on the same cores, in alternating rounds.

The peer gets all of a round's texts in one call, in this process, and so sorts them all by length. The server is idle
then, and its processes are paused, so that the peer does not pay for Ray's background work.
"""

import asyncio
import base64
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median
from typing import Annotated, Any

import aiohttp
import numpy as np
import psutil
import typer

from benchmarks.corpus.words import Words
from benchmarks.embeddings_peer import reference
from benchmarks.server import Server, serving

_PEER_BATCH_SIZES = (8, 16, 32, 64)
# Longer pauses could make Ray take the server's node for dead.
_MAX_PAUSE_SECONDS = 10
# The texts in a request, and the requests in flight.
_LOADS = {"64 texts a request": (64, 4), "1 text a request": (1, 64)}


def make_texts(count: int) -> list[str]:
    """They have one to eight sentences, as the chunks of a document do."""
    words = Words(0)
    return [" ".join(words.sentence() for _ in range(words.randint(1, 8))) for _ in range(count)]


async def embed_served(url: str, texts: list[str], size: int, in_flight: int) -> Any:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=in_flight)) as session:

        async def embed(part: list[str]) -> list[Any]:
            # The `openai` client asks for base64 too.
            body = {"model": "embed", "input": part, "encoding_format": "base64"}
            async with session.post(f"{url}/v1/embeddings", json=body, raise_for_status=True) as response:
                data = (await response.json())["data"]
            return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]

        parts = await asyncio.gather(*(embed(texts[start : start + size]) for start in range(0, len(texts), size)))
    return np.concatenate(parts)


@contextmanager
def paused(server: Server) -> Iterator[None]:
    processes = [server.process, *server.process.children(recursive=True)]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def peer_rate(peer: Any, texts: list[str], batch_size: int) -> float:
    start = time.perf_counter()
    peer.encode(texts, batch_size=batch_size)
    return len(texts) / (time.perf_counter() - start)


def main(
    source: str = "sentence-transformers/all-MiniLM-L6-v2",
    rounds: int = 5,
    seconds: Annotated[float, typer.Option(max=_MAX_PAUSE_SECONDS, help="About how long the peer's round takes.")] = 4,
) -> None:
    peer = reference(source)
    trial = make_texts(192)
    peer.encode(trial[:32])
    trial_rates = {size: peer_rate(peer, trial, size) for size in _PEER_BATCH_SIZES}
    batch_size = max(trial_rates, key=trial_rates.__getitem__)
    texts = make_texts(round(seconds * trial_rates[batch_size]))
    tokens = int(peer.preprocess(texts)["attention_mask"].sum())
    print(f"{len(texts)} texts of {tokens / len(texts):.0f} tokens on average. The peer's best batch is {batch_size}.")

    expected = peer.encode(texts)
    peer_rates = []
    rates: dict[str, list[float]] = {name: [] for name in _LOADS}
    difference = 0.0
    with serving({"models": {"embed": {"source": source, "encoder": {"gpus": 0}}}}) as server:
        asyncio.run(embed_served(server.url, texts, 64, 4))
        for _ in range(rounds):
            with paused(server):
                peer_rates.append(peer_rate(peer, texts, batch_size))
            time.sleep(1)  # Ray catches up with its timers.
            for name, load in _LOADS.items():
                start = time.perf_counter()
                vectors = asyncio.run(embed_served(server.url, texts, *load))
                rates[name].append(len(texts) / (time.perf_counter() - start))
                difference = max(difference, np.abs(vectors - expected).max())

    print(f"sentence-transformers: {median(peer_rates):.0f} texts/s")
    for name, ours in rates.items():
        ratios = [rate / theirs for rate, theirs in zip(ours, peer_rates, strict=True)]
        spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
        print(f"Triptych, {name}: {median(ours):.0f} texts/s, {median(ratios):.0%} of the peer ({spread})")
    print(f"The largest difference in any vector: {difference:.1e}")


if __name__ == "__main__":
    typer.run(main)
