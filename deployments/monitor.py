"""The graph's state, for /health and /v1/graph. Looking never wakes a deployment."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.loading import WILL_RETRY
from deployments.ray_private import serve_details
from deployments.report import Report
from deployments.topology import CACHE, INGRESS, Node, Topology

_PATIENCE_SECONDS = 3


class Monitor:
    def __init__(self, app: str, topology: Topology, handles: dict[str, DeploymentHandle]) -> None:
        self._app, self._topology, self._handles = app, topology, handles
        self._reports: dict[str, list[Report]] = {}
        # Serve's client is not safe in threads.
        self._thread = ThreadPoolExecutor(1, "status")

    async def health(self) -> tuple[bool, dict[str, Any]]:
        running, broken = await self._survey(ask_all=False)
        failures, states = dict(self._topology.failures), {}
        for model in self._topology.models:
            nodes = [node for node in self._topology.nodes if node.model in (None, model)]
            # A model has failed once a deployment has no replica that loaded it.
            reports = filter(None, (self._reports.get(node.name) for node in nodes))
            causes = [rs[0].failures[model] for rs in reports if all(model in report.failures for report in rs)]
            causes += [f"{n.name} could not start: {broken[n.name]}" for n in nodes if n.name in broken]
            down = [n for n in nodes if not (self._reports.get(n.name) if _reports(n) else running[n.name])]
            if causes:
                failures[model] = causes[0]
            states[model] = "loading" if any(n.min_replicas for n in down) else "idle" if down else "ready"
        states |= dict.fromkeys(failures, "failed")
        if "loading" in states.values():
            status = "loading"
        else:
            status = "failed" if len(failures) == len(states) else "degraded" if failures else "ok"
        return status in ("ok", "degraded"), {"status": status, "models": states, "failures": failures}

    async def graph(self) -> dict[str, Any]:
        running, _ = await self._survey(ask_all=True)
        size, media = 0, {}
        if running[CACHE]:
            with suppress(RayError, RayServeException):
                size, media = await self._handles[CACHE].stats.remote()
        stages = {}
        for node in self._topology.nodes:
            reports = self._reports.get(node.name, [])
            counts: Counter[str] = Counter(queued=0)
            for report in reports:
                counts.update(report.counts)
            # An encoder's cache is the media cache, and a decoder's is its prefix cache.
            for model, tally in media.items():
                if node.name == CACHE or (node.model == model and node.stages == ("encoder",)):
                    counts.update(tally)
            stages[node.name] = {
                "model": node.model,
                "pool": node.pool,
                "gpus": node.gpus,
                "replicas": running[node.name],
                "min_replicas": node.min_replicas,
                "max_replicas": node.max_replicas,
                "cache_hit_rate": counts["cache_hits"] / counts["cache_lookups"] if counts["cache_lookups"] else 0.0,
                **(reports[0].runtime_info if reports else {}),
                **counts,
            }
        stages[CACHE]["bytes"] = size
        return {"stages": stages}

    async def _survey(self, ask_all: bool) -> tuple[Counter[str], dict[str, str]]:
        """Running replicas by deployment, and Serve's message for those that it has given up on."""
        details = await asyncio.wrap_future(self._thread.submit(serve_details))
        deployments = details["applications"][self._app]["deployments"]
        running = Counter(name for name, d in deployments.items() for r in d["replicas"] if r["state"] == "RUNNING")
        broken = {
            name: d["message"]
            for name, d in deployments.items()
            if d["status"] == "DEPLOY_FAILED" and not running[name]
        }

        async def ask(node: Node) -> None:
            if not running[node.name]:
                self._reports.pop(node.name, None)
            # Being asked counts as traffic, so health checks ask only once where that could delay scaling to zero.
            elif ask_all or node.min_replicas or not self._is_settled(node):
                # A broadcast goes to running replicas only. If one is slow or gone, its last report stands.
                with suppress(TimeoutError, RayError, RayServeException):
                    response = self._handles[node.name].broadcast("report")
                    self._reports[node.name] = await asyncio.wait_for(response.results_async(), _PATIENCE_SECONDS)

        await asyncio.gather(*(ask(node) for node in self._topology.nodes if _reports(node)))
        return running, broken

    def _is_settled(self, node: Node) -> bool:
        """Whether its replicas have reported, and none of them is still trying to load."""
        failures = (cause for report in self._reports.get(node.name, ()) for cause in report.failures.values())
        return node.name in self._reports and not any(WILL_RETRY in cause for cause in failures)


def _reports(node: Node) -> bool:
    return node.name not in (INGRESS, CACHE)
