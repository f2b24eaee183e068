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
from deployments.topology import CACHE, INGRESS, DeploymentSpec, Topology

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
            specs = [spec for spec in self._topology.deployments if spec.model in (None, model)]
            # A model has failed once a deployment has no replica that loaded it.
            reports = filter(None, (self._reports.get(spec.name) for spec in specs))
            causes = [rs[0].failures[model] for rs in reports if all(model in report.failures for report in rs)]
            causes += [f"{n.name} could not start: {broken[n.name]}" for n in specs if n.name in broken]
            down = [n for n in specs if not (self._reports.get(n.name) if _reports(n) else running[n.name])]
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
        for spec in self._topology.deployments:
            reports = self._reports.get(spec.name, [])
            counts: Counter[str] = Counter(queued=0)
            for report in reports:
                counts.update(report.counts)
            # An encoder's cache is the media cache, and a decoder's is its prefix cache.
            for model, tally in media.items():
                if spec.name == CACHE or (spec.model == model and spec.stages == ("encoder",)):
                    counts.update(tally)
            stages[spec.name] = {
                "model": spec.model,
                "pool": spec.pool,
                "gpus": spec.gpus,
                "replicas": running[spec.name],
                "min_replicas": spec.min_replicas,
                "max_replicas": spec.max_replicas,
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

        async def ask(spec: DeploymentSpec) -> None:
            if not running[spec.name]:
                self._reports.pop(spec.name, None)
            # Being asked counts as traffic, so health checks ask only once where that could delay scaling to zero.
            elif ask_all or spec.min_replicas or not self._is_settled(spec):
                # A broadcast goes to running replicas only. If one is slow or gone, its last report stands.
                with suppress(TimeoutError, RayError, RayServeException):
                    response = self._handles[spec.name].broadcast("report")
                    self._reports[spec.name] = await asyncio.wait_for(response.results_async(), _PATIENCE_SECONDS)

        await asyncio.gather(*(ask(spec) for spec in self._topology.deployments if _reports(spec)))
        return running, broken

    def _is_settled(self, spec: DeploymentSpec) -> bool:
        """Whether its replicas have reported, and none of them is still trying to load."""
        failures = (cause for report in self._reports.get(spec.name, ()) for cause in report.failures.values())
        return spec.name in self._reports and not any(WILL_RETRY in cause for cause in failures)


def _reports(spec: DeploymentSpec) -> bool:
    return spec.name not in (INGRESS, CACHE)
