"""Recovery for the models that could not be planned because the hub was unavailable.

A model's deployments follow from its config on the hub, so such a model has none, and only a new build can add them.
"""

import asyncio
import logging
import uuid
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from deployments.loading import retry_pauses
from deployments.ray_private import deploy_apps, serve_details
from graphs.config import GraphConfig
from graphs.layout import plan

logger = logging.getLogger("ray.serve")

HUB_WATCHER = "hub_watcher"


class HubWatcher:
    """A graph has this deployment only while some models are `waiting` for the hub."""

    async def __init__(self, config: GraphConfig, waiting: set[str]) -> None:  # type: ignore[misc]
        self._task = asyncio.create_task(self._watch(serve.get_replica_context().app_name, config, waiting))

    async def _watch(self, app: str, config: GraphConfig, waiting: set[str]) -> None:
        for pause in retry_pauses():
            await asyncio.sleep(pause)
            try:
                # Planning first also keeps a config that cannot be built from replacing the graph that is serving.
                topology, _ = await asyncio.to_thread(plan, config, int(ray.cluster_resources().get("GPU", 0)))
                if topology.waiting_for_hub < waiting:
                    await asyncio.to_thread(_rebuild, app)
                    return
            except Exception:
                logger.exception(f"Cannot add {', '.join(sorted(waiting))} to the graph")


def _rebuild(app: str) -> None:
    """Serve builds an application again only if its config changes, and deletes those that a new config leaves out."""
    details = serve_details()
    configs = {name: each.get("deployed_app_config") for name, each in details["applications"].items()}
    if not configs[app]:
        logger.error("The hub is back, but this graph has no Serve config to be built from. Deploy it again.")
        return
    logger.info("The hub is back. Building the graph again.")
    variables = configs[app].setdefault("runtime_env", {}).setdefault("env_vars", {})
    variables["TRIPTYCH_REBUILD"] = uuid.uuid4().hex
    applications = [config for config in configs.values() if config]
    kept: Any = {"target_capacity": details.get("target_capacity"), "config_id": details.get("applied_config_id")}
    deploy_apps(ServeDeploySchema(applications=applications, **kept))
