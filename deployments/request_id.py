"""A request's id, which Serve passes on with each call: in the log, and for work that is not inside a request."""

import contextvars
import logging

from ray.serve.context import _get_serve_request_context, _RequestContext, _serve_request_context

logger = logging.getLogger("ray.serve")


def log(message: str) -> None:
    """To the replica's file, under the request's id."""
    logger.info(message, extra={"log_to_stderr": False, "request_id": _get_serve_request_context().request_id})


def name_request(request_id: str) -> None:
    _serve_request_context.set(_RequestContext(request_id=request_id))  # type: ignore[arg-type]


def detached() -> contextvars.Context:
    """For shared work. It has this request's id, but Serve does not cancel its calls with this request."""
    context = contextvars.Context()
    context.run(name_request, _get_serve_request_context().request_id)
    return context
