"""Admits each request before its body is read, and gives the proxy's own errors OpenAI's shape."""

import asyncio
import time
import uuid
from contextlib import AsyncExitStack
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api.cors import with_cors
from deployments.links.http import HAS_SMALL_BODY, IngressLinks
from deployments.proxy.admission import RefusalPacer
from deployments.proxy.graphs import Graph, GraphFinder
from deployments.proxy.queued import QueuedRequest
from deployments.proxy.streams import SMALL_BODY_BYTES, RequestBody, ResponseSender, model_of
from deployments.ray_private import divert_requests
from triptych.errors import TriptychError, Unavailable


def install() -> list[Middleware]:
    """Serve calls this as each proxy starts."""
    return [Middleware(AdmissionMiddleware)]


class AdmissionMiddleware:
    """Requests for an application that is not a Triptych graph pass through untouched."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._pacer = RefusalPacer()
        self._graphs = GraphFinder(app)
        divert_requests(app, IngressLinks())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        graph = None
        if scope["type"] == "http":
            graph = await self._graphs.find(scope["path"], scope.get("root_path", ""))
        if graph is None:
            await self._app(scope, receive, send)
            return
        # The ingress adds these headers too, but a page must also be able to read the proxy's own refusals.
        await with_cors(partial(self._serve, graph), graph.limits.cors_origins)(scope, receive, send)

    async def _serve(self, graph: Graph, scope: Scope, receive: Receive, send: Send) -> None:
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

    async def _forward(self, graph: Graph, scope: Scope, body: RequestBody, response: ResponseSender) -> None:
        is_upload = scope["path"].endswith("/v1/files")
        body.limit = graph.limits.max_file_bytes if is_upload else graph.limits.max_body_bytes
        scope[HAS_SMALL_BODY] = not is_upload and 0 < body.declared_size <= min(SMALL_BODY_BYTES, body.limit)
        may_wait = graph.limits.max_waiting_bytes and scope["method"] == "POST"
        if may_wait and not is_upload and not body.declared_too_large:
            await QueuedRequest(graph.queue, graph.bodies, scope, body).forward(self._app, response)
        else:
            await self._forward_or_refuse(graph, scope, body, response, is_upload)
        body.check_not_stalled()

    async def _forward_or_refuse(
        self, graph: Graph, scope: Scope, body: RequestBody, response: ResponseSender, is_upload: bool
    ) -> None:
        model = None
        async with AsyncExitStack() as admitted:
            if (data := await body.read_if_under(SMALL_BODY_BYTES)) is not None:
                if model := model_of(data):
                    admitted.enter_context(graph.requests.admit(model, graph.limits.max_requests))
            elif not body.declared_too_large:
                # An upload goes to disk as it arrives, while JSON stays in memory in several forms.
                size = body.declared_size or body.limit
                await admitted.enter_async_context(graph.bodies.hold(size // 4 if is_upload else size))
            await self._app(scope, body.receive, response.send)
            if model and response.status == 429:
                graph.requests.note_refusal(model)
