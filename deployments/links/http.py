"""An HTTP request over a link, from the proxy to an ingress replica. Its whole body goes with the call."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import suppress

from ray.serve.handle import DeploymentHandle
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope

from deployments.links.client import CallFailed, Link, LinkLost
from deployments.links.replicas import ReplicaLinks
from deployments.links.server import Reply
from deployments.ray_private import set_request_id

# The proxy's middleware sets this key in the scope of a graph's request whose body it reads before passing it on.
HAS_SMALL_BODY = "triptych.has_small_body"


class IngressLinks:
    """The proxy's end."""

    def __init__(self) -> None:
        self._by_app: defaultdict[str, ReplicaLinks] = defaultdict(ReplicaLinks)

    def __call__(
        self, handle: DeploymentHandle, scope: Scope, receive: Receive
    ) -> AsyncGenerator[Message, None] | None:
        """The response's messages, or None for a request that is left to Serve."""
        if scope.get(HAS_SMALL_BODY) and (links := self._by_app[handle.app_name].to_all(handle)):
            return forward(min(links, key=lambda link: link.num_calls), scope, receive)
        return None


async def forward(link: Link, scope: Scope, receive: Receive) -> AsyncGenerator[Message, None]:
    """If the ingress dies, the response just stops, and the middleware tells the client."""
    body = [await receive()]
    while body[-1].get("more_body"):
        body.append(await receive())
    if body[-1]["type"] == "http.disconnect":
        return

    async def cancel_on_disconnect() -> None:
        await receive()
        call.cancel()

    with suppress(LinkLost, CallFailed):
        call = link.call(scope, body)
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            async for message in call:
                if message["type"] == "http.response.body" and not message.get("more_body"):
                    # The server reports a finished response as a disconnect, but the ingress may have more to do.
                    watcher.cancel()
                yield message
        finally:
            watcher.cancel()
            call.cancel()


async def respond(app: ASGIApp, reply: Reply, scope: Scope, body: list[Message]) -> None:
    """The ingress's end. As in Serve, a disconnect cancels the request."""
    unread = deque(body)

    async def receive() -> Message:
        return unread.popleft() if unread else await asyncio.Future()

    async def send(message: Message) -> None:
        reply(message)

    set_request_id(Headers(scope=scope)["x-request-id"])
    await app(scope, receive, send)
