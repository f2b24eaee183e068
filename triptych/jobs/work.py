"""A row on its way through a job's stages."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from triptych.errors import BadRequest, JobError, TriptychError
from triptych.media.fetch import Unreachable

logger = logging.getLogger(__name__)

# The stage in the `error` of a row whose URL may work later.
NETWORK = "network"
_MAYBE_THE_ROW = "encoder_failed", "engine_failed"


@dataclass(frozen=True)
class Work:
    """`payload` is the next stage's input, or None once the row is finished. `fields` are its result so far."""

    key: str
    payload: Any
    fields: dict[str, Any] = field(default_factory=dict)

    def finished(self, **fields: Any) -> Self:
        return replace(self, payload=None, fields=self.fields | {"status": "ok"} | fields)

    def failed(self, stage: str, reason: str) -> Self:
        return self.finished(status="failed", error=f"{stage}: {reason}", page_status="failed")


async def attempt(stage: str, work: Work, step: Callable[[Work], Awaitable[Work]]) -> Work:
    """A fault in the row fails only that row. A stage that is down fails the job, and is recorded nowhere."""
    if work.payload is None:
        return work
    try:
        return await step(work)
    except Unreachable as error:
        return work.failed(NETWORK, error.message)
    except BadRequest as error:
        return work.failed(stage, error.message)
    except TriptychError as error:
        raise JobError(error.message) from None
    except JobError:
        raise
    except Exception as error:
        logger.exception("A row failed")
        return work.failed(stage, f"{type(error).__name__}: {error}")


class Tested:
    """A model's step. When it fails on a row, an earlier row shows whether the stage still works."""

    def __init__(self, step: Callable[[Work], Awaitable[Work]]) -> None:
        self._step = step
        self._good: Work | None = None

    async def __call__(self, work: Work) -> Work:
        try:
            result = await self._step(work)
        except TriptychError as error:
            if error.code not in _MAYBE_THE_ROW or not self._good:
                raise
            await self._step(self._good)
            try:
                return await self._step(work)
            except TriptychError as again:
                raise (BadRequest(again.message) if again.code in _MAYBE_THE_ROW else again) from None
        self._good = work
        return result
