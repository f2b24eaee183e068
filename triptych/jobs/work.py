"""A row on its way through a job's stages."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from triptych.errors import BadRequest, JobError, TriptychError

logger = logging.getLogger(__name__)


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
    except BadRequest as error:
        return work.failed(stage, error.message)
    except TriptychError as error:
        raise JobError(error.message) from None
    except JobError:
        raise
    except Exception as error:
        logger.exception("A row failed")
        return work.failed(stage, f"{type(error).__name__}: {error}")
