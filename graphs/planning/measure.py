"""What each kind of request costs each stage, measured on a server that has no other work."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from cluster.planning.files import Cost, Profile, Traffic
from deployments.report import work_ms
from graphs.planning.samples import Samples

Seconds = dict[str, float]
_ALONE, _PROBE_LETTERS = 3, 200


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str) -> None:
        self._session, self._url, self._model = session, url.rstrip("/").removesuffix("/v1"), model

    async def send(self, route: str, body: dict[str, Any] | None = None) -> tuple[Any, Seconds]:
        """The reply, and its time in each stage."""
        async with self._session.request("POST" if body else "GET", self._url + route, json=body) as response:
            reply = await response.json()
        if not response.ok:
            raise ValueError(f"the server answered {response.status}: {reply.get('error', {}).get('message', reply)}")
        timings = re.findall(r"(\w+);dur=([\d.]+)", response.headers.get("Server-Timing", ""))
        return reply, {stage: float(milliseconds) / 1000 for stage, milliseconds in timings}

    async def work(self) -> Seconds:
        """So far, by stage."""
        stages = (await self.send("/v1/graph"))[0]["stages"]
        ours = {name: each for name, each in stages.items() if each["model"] == self._model or name == "media"}
        if len(ours) == 1:
            raise ValueError(f"the server has no model '{self._model}'")
        return {name.rpartition("-")[2]: work_ms(each) / 1000 for name, each in ours.items()}

    async def run(self, route: str, bodies: list[dict[str, Any]], at_once: bool) -> tuple[Seconds, Seconds]:
        """A request's work in each stage, and its median time there."""
        before, turn = await self.work(), asyncio.Semaphore(len(bodies) if at_once else 1)

        async def send(body: dict[str, Any]) -> Seconds:
            async with turn:
                return (await self.send(route, body))[1]

        times = await asyncio.gather(*map(send, bodies))
        work = {stage: max(total - before[stage], 0) / len(bodies) for stage, total in (await self.work()).items()}
        return work, {stage: median(each.get(stage, 0) for each in times) for stage in times[0]}


@asynccontextmanager
async def connect(url: str, model: str) -> AsyncIterator[Server]:
    key = os.environ.get("TRIPTYCH_API_KEY")
    headers, patience = {"Authorization": f"Bearer {key}"} if key else {}, aiohttp.ClientTimeout(sock_connect=10)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=patience
    ) as session:
        try:
            yield Server(session, url, model)
        except aiohttp.ClientError as error:
            raise ValueError(f"no Triptych server answers at {url}: {error}") from None


async def measure(
    url: str, traffic: Traffic, folder: Path, accelerator: str, burst: int, say: Callable[[str], None]
) -> Profile:
    kinds = {name: Samples(traffic.model, kind, folder) for name, kind in traffic.kinds.items()}
    async with connect(url, traffic.model) as server:
        stages: dict[Any, dict[str, Cost]] = {stage: {} for stage in await server.work()}
        for name, samples in kinds.items():
            say(f"Measuring {name}")
            await fit_text(server, samples)
            for stage, cost in (await _costs(server, samples, burst)).items():
                stages[stage][name] = cost
    return Profile(format=1, accelerator=accelerator, stages=stages)


async def fit_text(server: Server, samples: Samples) -> None:
    """Sets the letters that make a prompt's text as many tokens as its kind has."""
    if samples.kind.route == "chat":
        counts = []
        for samples.letters in (_PROBE_LETTERS, 2 * _PROBE_LETTERS):
            counts.append((await server.send(samples.route, samples.body([], 1)))[0]["usage"]["prompt_tokens"])
        samples.letters = max(round(samples.kind.prompt_tokens * _PROBE_LETTERS / (counts[1] - counts[0])), 1)


async def _costs(server: Server, samples: Samples, burst: int) -> dict[str, Cost]:
    """Stages that share a GPU slow each other down, so each one's work is taken from a run that leaves it alone."""
    route, is_chat = samples.route, samples.kind.route == "chat"

    def new(count: int, tokens: int | None = None) -> list[dict[str, Any]]:
        return [samples.body(samples.media(), tokens) for _ in range(count)]

    await server.send(route, new(1, 2)[0])
    singly, first = await server.run(route, new(_ALONE, 1 if is_chat else None), at_once=False)
    if is_chat:
        media = [samples.media() for _ in range(burst)]
        batched, _ = await server.run(route, [samples.body(each, 1) for each in media], at_once=True)
        _, alone = await server.run(route, new(1), at_once=False)
        # With the same media again, only the decoder works. One replica for all the stages must do all the work.
        bodies = [samples.body(each) for each in media] if "encoder" in batched else new(burst)
        whole, _ = await server.run(route, bodies, at_once=True)
    else:
        alone, batched = first, (whole := (await server.run(route, new(burst), at_once=True))[0])
    work = {stage: whole[stage] if stage == "decoder" else min(singly[stage], batched[stage]) for stage in whole}
    # The times of stages that have no deployment of their own go to the one that holds them.
    holder = "diffusion" if "diffusion" in work else "decoder"

    def within(stage: str, times: Seconds) -> float:
        return round(sum(each for name, each in times.items() if stage == (name if name in work else holder)), 5)

    return {
        stage: Cost(
            work=round(each, 5), alone=within(stage, alone if stage == holder else first), first=within(stage, first)
        )
        for stage, each in work.items()
    }
