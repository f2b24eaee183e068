"""A Ray cluster of several nodes on this machine, whose GPUs are only numbers."""

import os
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import httpx
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.cluster_utils import Cluster
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from benchmarks.server import free_port
from cluster.autoscaling import POLICY
from tests.client import Client, eventually

POOLS = {"small": {"accelerator": "L4", "gpus": 2}, "large": {"accelerator": "H100", "gpus": 3}}


class Rack:
    """The large pool is on two nodes, which have a GPU more than its budget."""

    def __init__(self):
        head = {"num_cpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        self.cluster = Cluster(initialize_head=True, head_node_args=head)
        self.nodes = {}
        for accelerator in ("L4", "H100", "H100"):
            self.add(accelerator)
        ray.init(self.cluster.address, namespace="serve", log_to_driver=False)
        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        self.client = Client(SimpleNamespace(url=f"http://127.0.0.1:{port}"))

    def add(self, accelerator):
        resources = {f"accelerator_type:{accelerator}": 1}
        node = self.cluster.add_node(num_cpus=1, num_gpus=2, resources=resources, node_ip_address="127.0.0.1")
        self.nodes[node.node_id] = (node, accelerator)

    def close(self):
        ray.shutdown()
        self.cluster.shutdown()

    def deploy(self, args, policy=True):
        application = {"name": "triptych", "import_path": "graphs.app:build", "args": args | {"pools": POOLS}}
        application |= {"autoscaling_policy": {"policy_function": POLICY}} if policy else {}
        _get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))
        time.sleep(2)
        self.wait_until_whole()

    def wait_until_whole(self):
        def whole():
            app = self._details()
            assert app["status"] != "DEPLOY_FAILED", app["message"]
            return app["status"] == "RUNNING" and all(
                [replica["state"] for replica in each["replicas"]] == ["RUNNING"] * each["target_num_replicas"]
                for each in app["deployments"].values()
            )

        eventually(whole, 400, 0.5)

    def replicas(self, *states):
        """By deployment."""
        return {
            name: [replica for replica in each["replicas"] if replica["state"] in (states or ["RUNNING"])]
            for name, each in self._details()["deployments"].items()
        }

    def counts(self, *states):
        return {name: len(replicas) for name, replicas in self.replicas(*states).items()}

    def metric(self, name):
        """Summed over the nodes and replicas, by model and stage."""
        sums = Counter()
        for node in filter(lambda node: node["Alive"], ray.nodes()):
            url, token = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics", get_auth_headers_if_auth_enabled({})
            text = httpx.get(url, headers=token, timeout=60).raise_for_status().text
            ours = "\n".join(line for line in text.splitlines() if line.startswith(f"ray_triptych_{name}{{"))
            for family in text_string_to_metric_families(ours):
                for sample in family.samples:
                    sums[sample.labels.get("model", ""), sample.labels["stage"]] += sample.value
        return sums

    def logs(self):
        return sorted(Path(self.cluster.head_node.get_logs_dir_path(), "serve").iterdir())

    def _details(self):
        return _get_global_client().get_serve_details()["applications"]["triptych"]


def environment(home):
    return {
        "TRIPTYCH_HOME": str(home),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
        "RAY_metrics_report_interval_ms": "5000",
        "RAY_worker_niceness": "0",
        "TRITON_INTERPRET": "0",
    }
