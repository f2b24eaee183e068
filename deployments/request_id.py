"""Serve passes a request's id on with each call. These do the same for work that is not inside a request."""

import contextvars

from ray.serve.context import _get_serve_request_context, _RequestContext, _serve_request_context


def name_request(request_id: str) -> None:
    _serve_request_context.set(_RequestContext(request_id=request_id))  # type: ignore[arg-type]


def detached() -> contextvars.Context:
    """For shared work. It has this request's id, but Serve does not cancel its calls with this request."""
    context = contextvars.Context()
    context.run(name_request, _get_serve_request_context().request_id)
    return context
