"""Admits each request before its body is read, and gives the proxy's own errors OpenAI's shape."""

import asyncio
import contextvars
import json
import re
import time
import uuid
from contextlib import AsyncExitStack, suppress

import httpx
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.proxy.admission import BodyBudget, ProxyLimits, RefusalPacer, RequestCounter
from deployments.proxy.streams import RequestBody, ResponseSender
from triptych.errors import TriptychError, Unavailable

# The ingress's route for its `ProxyLimits`.
LIMITS_PATH = "/proxy-limits"
# A body up to this size is read at once, to find its model, and does not count towards the budget.
SMALL_BODY_BYTES = 2**20

_API_PATH = re.compile(r"(?P<prefix>.*?)/(v1/.*|health)")
_REFRESH_SECONDS = 10


def install() -> list[Middleware]:
    """Serve calls this as each proxy starts."""
    return [Middleware(AdmissionMiddleware)]


class _Graph:
    """A proxy's state for one application, which is known by its route prefix."""

    def __init__(self, limits: ProxyLimits) -> None:
        self.limits = limits
        self.requests = RequestCounter()
        self.bodies = BodyBudget(limits.max_buffered_bytes)
        self.checked_at = time.monotonic()


class AdmissionMiddleware:
    """Requests for an application that is not a Triptych graph pass through untouched."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._pacer = RefusalPacer()
        self._graphs: dict[str, _Graph] = {}
        self._lookups: dict[str, asyncio.Task[None]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _API_PATH.fullmatch(scope["path"]) if scope["type"] == "http" else None
        graph = await self._graph(path["prefix"], scope.get("root_path", "")) if path else None
        if graph is None:
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        response = ResponseSender(send, headers.get("x-request-id") or str(uuid.uuid4()))
        try:
            await self._forward(graph, scope, RequestBody(receive, headers), response)
        except TriptychError as error:
            if delay := self._pacer.delay(time.monotonic()):
                await asyncio.sleep(delay)
            await response.fail(error)
        if not response.finished:
            await response.fail(Unavailable("The ingress stopped during this request. Send it again.", "ingress_lost"))

    async def _forward(self, graph: _Graph, scope: Scope, body: RequestBody, response: ResponseSender) -> None:
        is_upload = scope["path"].endswith("/v1/files")
        body.limit = graph.limits.max_file_bytes if is_upload else graph.limits.max_body_bytes
        model = None
        async with AsyncExitStack() as admitted:
            if (data := await body.read_if_under(SMALL_BODY_BYTES)) is not None:
                if model := _model_of(data):
                    admitted.enter_context(graph.requests.admit(model, graph.limits.max_requests))
            elif not body.declared_too_large:
                # An upload goes to disk as it arrives, while JSON stays in memory in several forms.
                size = body.declared_size or body.limit
                await admitted.enter_async_context(graph.bodies.hold(size // 4 if is_upload else size))
            await self._app(scope, body.receive, response.send)
            if model and response.status == 429:
                graph.requests.note_refusal(model)
        body.check_not_stalled()

    async def _graph(self, prefix: str, root_path: str) -> _Graph | None:
        """Only the first requests wait for the limits. After that they are refreshed in the background."""
        graph = self._graphs.get(prefix)
        if graph and time.monotonic() - graph.checked_at < _REFRESH_SECONDS:
            return graph
        if prefix not in self._lookups:
            self._lookups[prefix] = asyncio.create_task(self._look_up(prefix, root_path), context=contextvars.Context())
        if graph is None:
            await asyncio.shield(self._lookups[prefix])
        return self._graphs.get(prefix)

    async def _look_up(self, prefix: str, root_path: str) -> None:
        """Asks the ingress through the proxy's own ASGI app, with no socket."""
        transport = httpx.ASGITransport(self._app, raise_app_exceptions=False, root_path=root_path)
        limits = None
        try:
            # An ingress that has just died sends no response, on which httpx asserts.
            with suppress(ValueError, TypeError, AssertionError, httpx.InvalidURL):
                request = httpx.Request("GET", httpx.URL("http://proxy", path=prefix + LIMITS_PATH))
                reply = await transport.handle_async_request(request)
                limits = ProxyLimits(**json.loads(await reply.aread()))
        finally:
            del self._lookups[prefix]
        graph = self._graphs.get(prefix)
        if limits and (graph is None or graph.limits != limits):
            self._graphs[prefix] = _Graph(limits)
        elif graph:
            graph.checked_at = time.monotonic()


def _model_of(body: bytes) -> str | None:
    """A body that names no model is left to the ingress, which says what is wrong with it."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(model := json.loads(body)["model"], str):
            return model
    return None
