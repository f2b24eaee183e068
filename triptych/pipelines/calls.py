"""The call from the ingress to a pipeline's deployment."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol, Self

from triptych.errors import Abandoned, Interrupted
from triptych.graph.calls import StreamCall

PIPELINE = "pipeline"


class PipelineStage(Protocol):
    def run(self, body: bytes, is_batch: bool) -> AsyncGenerator[str, None]: ...


@dataclass(frozen=True)
class RunPipeline(StreamCall[PipelineStage, str]):
    """`body` is the request's JSON. Only the pipeline's deployment can validate it, since that may run user code."""

    stage = PIPELINE
    body: bytes
    is_batch: bool
    streams: bool

    def replies(self, stage: PipelineStage) -> AsyncGenerator[str, None]:
        return stage.run(self.body, self.is_batch)

    def resumable(self, send: Callable[[Self], AsyncGenerator[str, None]]) -> Callable[[], AsyncGenerator[str, None]]:
        """The function runs again only if it has given nothing yet, because its second run may give other events."""

        async def attempt() -> AsyncGenerator[str, None]:
            has_replied = False
            try:
                async with aclosing(send(self)) as replies:
                    async for reply in replies:
                        has_replied = True
                        yield reply
            except Interrupted as error:
                if not has_replied:
                    raise
                if self.streams:
                    raise Abandoned(error.message, error.code) from error

        return attempt
