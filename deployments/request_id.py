"""Uses of a request's id, which Serve passes on with each call."""

import contextvars
import logging

from deployments.ray_private import get_request_id, set_request_id

logger = logging.getLogger("ray.serve")


def log(message: str) -> None:
    """Writes to the replica's log file, under the request's id."""
    logger.info(message, extra={"log_to_stderr": False, "request_id": get_request_id()})


def detached() -> contextvars.Context:
    """A context for work that requests share. It has this request's id, but is not cancelled with this request."""
    context = contextvars.Context()
    context.run(set_request_id, get_request_id())
    return context
