"""A whole kind of model in one file. It splits a text into words, and counts them.

Put this folder on PYTHONPATH, and name the kind in a config. `source` is a folder whose config.json says how long the
counter pretends to compute, such as {"seconds": 0.1}.

    models:
      words:
        source: ./toy
        kind: toy_kind:WordCounter
        stages: {splitter: {min_replicas: 0}, counter: {min_replicas: 0, max_replicas: 2}}
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import BaseModel

from triptych.graph.calls import Call
from triptych.graph.kind import Hardware, LoadedStages, ModelKind, Route, StageGroup, Task, TaskContext
from triptych.jobs.job import Job, Step
from triptych.jobs.work import Work
from triptych.timing import Stopwatch


class ToyStage:
    """Stands in for a network. It works on one call at a time, and tells the autoscaler how busy it is."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._device = asyncio.Lock()
        self._busy = Stopwatch()
        self._queued = 0
        self._done = 0

    async def compute(self) -> None:
        self._queued += 1
        try:
            async with self._device:
                with self._busy.running():
                    await asyncio.sleep(self._seconds)
        finally:
            self._queued -= 1
        self._done += 1

    def stats(self) -> dict[str, int]:
        return self._busy.stats(self._queued, self._done)

    def check_health(self) -> None:
        """A stage that is broken would raise `Interrupted` here."""


@dataclass(frozen=True)
class Split(Call[ToyStage, list[str]]):
    stage = "splitter"
    text: str

    async def run(self, splitter: ToyStage) -> list[str]:
        return self.text.lower().split()


@dataclass(frozen=True)
class Count(Call[ToyStage, dict[str, int]]):
    stage = "counter"
    words: list[str]

    async def run(self, counter: ToyStage) -> dict[str, int]:
        await counter.compute()
        return Counter(self.words)


class CountRequest(BaseModel):
    model: str
    text: str


@dataclass(frozen=True)
class CountTask:
    """The route runs both steps in a row. The job runs each in the actor that holds its stage."""

    refusal: ClassVar[str] = "does not count words"
    context: TaskContext

    async def split(self, text: str) -> list[str]:
        return await self.context.client.call(Split(text))

    async def count(self, words: list[str]) -> dict[str, int]:
        return await self.context.client.call(Count(words))

    async def answer(self, request: CountRequest) -> dict[str, Any]:
        # With this, the autoscaler starts the counter while the request still waits for the splitter.
        with self.context.pending.expect(counter=1):
            return {"counts": await self.count(await self.split(request.text))}


class WordCounter(ModelKind):
    routes = (Route("/count", CountRequest, CountTask, CountTask.answer),)

    @property
    def groups(self) -> list[StageGroup]:
        return [StageGroup((name,), self.model.settings.stage(name)) for name in ("splitter", "counter")]

    def load_stages(self, names: tuple[str, ...], hardware: Hardware) -> LoadedStages:
        return LoadedStages({name: ToyStage(self.model.checkpoint.config["seconds"]) for name in names})

    def tasks(self, context: TaskContext) -> list[Task]:
        return [CountTask(context)]


class CountJob(Job):
    name = "count"
    suffixes = frozenset({".md"})
    columns: ClassVar = {"distinct_words": pa.int64()}

    @property
    def steps(self) -> dict[str, Step]:
        return {"splitter": self.split, "counter": self.count}

    async def split(self, context: TaskContext, work: Work) -> Work:
        return replace(work, payload=await CountTask(context).split(work.payload.decode()))

    async def count(self, context: TaskContext, work: Work) -> Work:
        return work.finished(distinct_words=len(await CountTask(context).count(work.payload)))
