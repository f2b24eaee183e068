"""The other end of `ServeBackend`: what every replica that holds stages answers."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from triptych.errors import TriptychError
from triptych.graph.calls import StageCall
from triptych.graph.client import Middleware, Replies, chain, errors_as_values, only_reply


class StageServer(ABC):
    """Serve needs one method for each shape of reply. A refusal is sent as a reply."""

    def __init__(self, *middleware: Middleware) -> None:
        self._middleware = (errors_as_values, *middleware)

    @abstractmethod
    def find_stage(self, model: str, name: str) -> Any:
        """Raises `Unavailable` if the model failed to load."""

    async def call(self, model: str, call: StageCall[Any, Any]) -> Any:
        return await only_reply(self._run(model, call))

    async def stream(self, model: str, call: StageCall[Any, Any]) -> AsyncGenerator[Any, None]:
        async with aclosing(self._run(model, call)) as replies:
            async for reply in replies:
                yield reply

    async def store(self, model: str, call: StageCall[Any, Any]) -> AsyncGenerator[Any, None]:
        """The header and the payload go as two items, so that the caller can keep the payload by reference."""
        reply = await only_reply(self._run(model, call))
        if isinstance(reply, TriptychError):
            yield reply
            return
        header, payload = reply
        yield header
        yield await payload.get()

    def _run(self, model: str, call: StageCall[Any, Any]) -> Replies:
        def run(call: StageCall[Any, Any]) -> Replies:
            return call.replies(self.find_stage(model, call.stage))

        return chain(run, *self._middleware)(call)
