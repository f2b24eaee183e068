"""Where Serve's replicas listen, and which of a deployment's replicas a caller may reach by a link."""

import asyncio
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from deployments.links.client import Link
from deployments.links.server import Handler, LinkServer
from deployments.ray_private import fixed_replicas, max_ongoing_requests


def listen(handler: Handler) -> LinkServer:
    """A replica calls this in its constructor, and must await the server's `drain` in its destructor."""
    # Serve puts the same bound on the calls that come through it.
    slots = asyncio.Semaphore(max_ongoing_requests())

    async def bounded(*arguments: Any) -> None:
        async with slots:
            await handler(*arguments)

    return LinkServer(_folder() / serve.get_replica_context().replica_id.unique_id, bounded)


class ReplicaLinks:
    """A caller's links to one deployment."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}

    def to_all(self, handle: DeploymentHandle) -> list[Link]:
        """A link to each replica, or none at all, and then the call is left to Serve.

        Serve does not count the calls on a link. So it keeps those of a deployment that scales, that lacks a replica,
        or that has one on another node.
        """
        replicas = fixed_replicas(handle)
        for new in replicas - self._links.keys():
            # A replica that is no longer listed keeps its link open until it has drained.
            self._links = {name: link for name, link in self._links.items() if link.is_open or name in replicas}
            self._links[new] = Link(_folder() / new)
        links = [self._links[replica] for replica in replicas]
        return links if all(link.is_open for link in links) else []


@cache
def _folder() -> Path:
    """A socket's path may have only about 100 bytes. These are shorter than those of Ray's own sockets."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "links")
