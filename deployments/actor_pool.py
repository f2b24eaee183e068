"""A model's stages in plain Ray actors, for a job whose rows call them in any order. They end with its driver."""

import asyncio
import random
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from cluster.placement import placement
from cluster.pools import Share
from deployments.backend import header_and_ref, lost
from deployments.model import StageHost
from triptych.errors import Interrupted, Unavailable
from triptych.graph.calls import StageCall, StoredCall, StreamCall
from triptych.graph.client import raise_if_error
from triptych.graph.kind import ModelKind, StageGroup

T = TypeVar("T")

# A stage queues its own calls, and the job's workers bound how many there are.
_MAX_CALLS = 10_000


class ActorPool:
    """The actors live as long as the driver holds this. A worker's copy sends each call to the least busy of them."""

    def __init__(self, kind: ModelKind, group: StageGroup, share: Share, size: int) -> None:
        self._model = kind.model.name
        self._name = f"The {group.stages[-1]} of '{self._model}'"
        options = placement(share)["ray_actor_options"] | {"num_cpus": 0, "max_concurrency": _MAX_CALLS}
        actor: Any = ray.remote(max_restarts=-1, **options)(StageHost)
        self._names = [f"{kind.model.name} {group.stages[-1]} {uuid.uuid4().hex}" for _ in range(size)]
        self._handles = [actor.options(name=name).remote(kind, group, share.memory) for name in self._names]
        self._calls = [0] * size
        self._restarting: dict[int, asyncio.Future[Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker finds the actors by name. Ray warns of an actor that has handles among its own arguments."""
        return vars(self) | {"_handles": []}

    @property
    def _actors(self) -> list[Any]:
        self._handles = self._handles or [ray.get_actor(name) for name in self._names]
        return self._handles

    def wait_until_loaded(self) -> None:
        """Raises `Unavailable` if the stages cannot be loaded, or if loading them kills the actor three times."""
        try:
            failures = ray.get([actor.load_failure.options(max_task_retries=2).remote() for actor in self._actors])
        except (RayActorError, OutOfMemoryError) as error:
            raise Unavailable(f"{self._name} dies as it loads, perhaps for lack of memory.") from error
        if any(failures):
            raise Unavailable(max(failures), "model_load_failed")

    async def send(self, call: StageCall[Any, T]) -> AsyncGenerator[T, None]:
        """Leaving early cancels the call."""
        index = await self._choose()
        actor = self._actors[index]
        if isinstance(call, StoredCall):
            response = actor.store.remote(self._model, call)
        elif isinstance(call, StreamCall):
            response = actor.stream.remote(self._model, call)
        else:
            response = actor.call.remote(self._model, call)
        self._calls[index] += 1
        try:
            if isinstance(call, StoredCall):
                yield await header_and_ref(response)
            elif isinstance(call, StreamCall):
                async for reply in response:
                    yield raise_if_error(await reply)
            else:
                yield raise_if_error(await response)
        except (RayActorError, OutOfMemoryError) as error:
            self._await_restart(index)
            raise Interrupted(f"{self._name} died ({type(error).__name__}).", "stage_unavailable") from error
        except ObjectLostError as error:
            raise lost() from error
        except (asyncio.CancelledError, GeneratorExit):
            ray.cancel(response)
            raise
        finally:
            self._calls[index] -= 1

    async def _choose(self) -> int:
        while len(self._restarting) == len(self._actors):
            await asyncio.wait(self._restarting.values(), return_when=asyncio.FIRST_COMPLETED)
        running = [index for index in range(len(self._actors)) if index not in self._restarting]
        return min(running, key=lambda index: (self._calls[index], random.random()))

    def _await_restart(self, index: int) -> None:
        """Ray fails a call to an actor that is restarting, unless the call may be retried, as this one may."""

        async def restart() -> None:
            with suppress(RayActorError):
                await self._actors[index].load_failure.options(max_task_retries=-1).remote()
            del self._restarting[index]

        if index not in self._restarting:
            self._restarting[index] = asyncio.ensure_future(restart())
