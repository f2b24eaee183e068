"""`triptych serve`: start Ray on this machine, deploy the graph, and report until it is stopped."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema
from rich.console import Console

from deployments import proxy
from deployments.api.auth import key_digest_from_environment
from deployments.loading import WAITS_FOR_HUB
from deployments.ray_private import deploy_apps, metrics_port_option, serve_details
from deployments.topology import Topology
from graphs.config import GraphConfig
from graphs.greeting import example_request, poll_health
from graphs.layout import plan
from graphs.pipelines import pipeline_specs
from graphs.ray_start import start_ray
from graphs.serving_defaults import for_serving
from graphs.warm_workers import warm_builder, worker_environment
from triptych.runtime.checkpoints.prefetch import prefetch
from triptych.runtime.devices.cores import usable_cores

console = Console(highlight=False, markup=False, soft_wrap=True)


def launch(schema: ServeDeploySchema, config: GraphConfig, metrics_port: int | None) -> None:
    """Raises ValueError with a message for the operator."""
    host = schema.http_options.host
    port = schema.http_options.port
    has_key = key_digest_from_environment() is not None
    config.check_exposure(host, has_key)
    # A fault in a pipeline's module is shown before Ray takes its time to start.
    pipeline_specs(config)
    _check_port(host, port, "--port or --host")
    if metrics_port:
        _check_port("127.0.0.1", metrics_port, "--metrics-port")
    for name, value in (proxy.ENVIRONMENT | worker_environment()).items():
        os.environ.setdefault(name, value)
    try:
        with console.status("Starting Ray"):
            start_ray(namespace="serve", **metrics_port_option(metrics_port))
        # After ray.init, which installs a handler of its own.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        warm_builder()
        topology = _check_and_download(config)
        _deploy(schema)
        url = _local_url(host, port) + (schema.applications[0].route_prefix or "").rstrip("/")
        health = _wait_until_loaded(url, schema.applications[0].name)
        if not topology.models.keys() - health["failures"]:
            # The hub was unavailable at first, and has come back.
            topology, _ = plan(config, int(ray.cluster_resources().get("GPU", 0)))
        serving = [kind for name, kind in topology.models.items() if name not in health["failures"]]
        context = ray.get_runtime_context()
        console.print(f"Logs are in {context.get_temp_dir()}/{context.get_session_name()}/logs/serve")
        console.print(f"Triptych is ready. Open {url}/ in a browser, or try this. Ctrl-C stops it.\n", style="bold")
        console.print(example_request(url, serving[0], has_key) + "\n")
        threading.Event().wait()
    except KeyboardInterrupt:
        console.print("Stopping")
    finally:
        # This ends only the processes that ray.init started above.
        ray.shutdown()


def _local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check_port(host: str, port: int, flags: str) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}. Choose another {flags}") from None


def _check_and_download(config: GraphConfig) -> Topology:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    wanted = sum(pool.gpus for pool in config.pools.values())
    if wanted > gpus:
        raise ValueError(f"the pools have {wanted} GPUs, but this machine has {gpus}. On a cluster, use `serve deploy`")
    for pool in config.pools.values():
        if pool.accelerator and f"accelerator_type:{pool.accelerator}" not in ray.cluster_resources():
            raise ValueError(f"this machine has no accelerator of type {pool.accelerator}")
    topology, _ = plan(for_serving(config, gpus, usable_cores()), gpus)
    if not (topology.models or topology.waiting_for_hub):
        raise ValueError("\n".join(topology.failures.values()))
    # Here the progress bars reach the terminal. If this fails, the replica tries again, and reports the cause.
    for name, kind in topology.models.items():
        if not any(spec.min_replicas for spec in topology.deployments if spec.model == name):
            continue
        if kind.model.checkpoint.on_hub:
            console.print(f"{name}: fetching {kind.model.settings.source}")
            with suppress(Exception):
                kind.download()
        if not kind.model.has_random_weights:
            # The disk can work while Serve starts, which is seconds before any replica could ask it to.
            prefetch(kind.model.checkpoint)
    return topology


def _deploy(schema: ServeDeploySchema) -> None:
    """It takes the same steps as `serve run`, so that a file means the same to both."""
    with console.status("Starting Serve"):
        serve.start(
            proxy_location=schema.proxy_location,
            http_options=schema.http_options.model_dump(),
            controller_options=schema.controller_options,
            tracing_config=schema.tracing_config,
        )
        deploy_apps(schema)


def _wait_until_loaded(url: str, app: str) -> dict[str, Any]:
    """Shows progress, and returns the body of /health."""
    start = time.monotonic()
    announced: set[str] = set()

    def warn_once(message: str) -> None:
        if message not in announced:
            console.print(message, style="yellow")
            announced.add(message)

    with console.status("Loading") as spinner:
        while True:
            status = serve_details()["applications"][app]
            health = poll_health(url)
            deployments = status["deployments"]
            loading = {name for name, deployment in deployments.items() if deployment["status"] == "UPDATING"}
            for name in sorted(deployments.keys() - loading - announced):
                console.print(f"{name}: started after {time.monotonic() - start:.0f} s")
                announced.add(name)
            for name in loading:
                # Serve says here why a replica has not started, such as too few CPUs.
                if "to be scheduled" in deployments[name]["message"]:
                    warn_once(deployments[name]["message"])
            spinner.update(f"Loading {', '.join(sorted(loading))}")
            # With no model to serve yet, an outage at the hub is waited out.
            failures = health["failures"].values() if health and health["status"] == "failed" else ()
            outages = sorted(cause for cause in failures if WAITS_FOR_HUB in cause)
            for cause in outages:
                warn_once(cause)
            if health and health["status"] != "loading" and not outages:
                break
            if not health and status["status"] == "DEPLOY_FAILED":
                raise ValueError(status["message"])
            time.sleep(0.5)
    if health["status"] == "failed":
        raise ValueError("\n".join(health["failures"].values()))
    for cause in health["failures"].values():
        console.print(cause, style="red")
    return health
