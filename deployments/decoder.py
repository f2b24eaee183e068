"""The replica of a chat model's decoder, which also takes calls over a link."""

from contextlib import aclosing
from typing import Any

from cluster.sharing import Sharing
from deployments.links.replicas import listen
from deployments.links.server import Reply
from deployments.model import ModelReplica
from deployments.ray_private import set_request_id
from triptych.graph.calls import StageCall
from triptych.graph.kind import ModelKind, StageGroup


class DecoderReplica(ModelReplica):
    def __init__(self, kind: ModelKind, group: StageGroup, gpu_memory: float, sharing: Sharing | None = None) -> None:
        super().__init__(kind, group, gpu_memory, sharing)
        self._links = listen(self._answer)

    async def _answer(self, reply: Reply, request_id: str, model: str, call: StageCall[Any, Any]) -> None:
        set_request_id(request_id)
        async with aclosing(self.stream(model, call)) as chunks:
            async for chunk in chunks:
                reply(chunk)

    async def __del__(self) -> None:  # type: ignore[override]
        await self._links.drain()
        super().__del__()
