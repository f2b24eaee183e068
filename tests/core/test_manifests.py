"""The files in cluster/, against the schemas that Ray installs, and against each other."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import ray
import typer
import yaml
from pydantic import BaseModel
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema
from ray.util import accelerators

from cluster.placement import on_head
from graphs.cli import cli
from graphs.config import GraphConfig
from graphs.layout import plan

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "cluster"
ARCHITECTURES = {
    "Kwai-Keye/Keye-VL-8B-Preview": "KeyeForConditionalGeneration",
    "nvidia/Nemotron-3.5-Parse": "RadioMBartPrefixForCausalLM",
    "opendatalab/MinerU2.5-Pro-2605-1.2B": "Qwen2VLForConditionalGeneration",
    "tencent/HunyuanImage-3.0-Instruct": "HunyuanImage3ForCausalMM",
}


def read(name):
    return list(yaml.safe_load_all((CLUSTER / name).read_text()))


CLAIM, SERVICE = read("kuberay/rayservice.yaml")
[JOB], [MONITOR], [VM] = read("kuberay/rayjob.yaml"), read("kuberay/podmonitor.yaml"), read("vm.yaml")
DOCKERFILE = (CLUSTER / "Dockerfile").read_text()
CONFIGS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(CLUSTER.glob("configs/*.yaml"))}
CONFIGS["service"] = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
RAY_CLUSTERS = {"service": SERVICE["spec"]["rayClusterConfig"], "job": JOB["spec"]["rayClusterSpec"]}


def graph_of(name):
    return GraphConfig.model_validate(CONFIGS[name]["applications"][0]["args"])


def planned(name, folder):
    """The deployments that take GPUs. Planning reads only a checkpoint's architecture."""
    graph, models = graph_of(name), {}
    for key, model in graph.models.items():
        (folder / key).mkdir()
        (folder / key / "config.json").write_text(json.dumps({"architectures": [ARCHITECTURES[model.source]]}))
        models[key] = model.model_copy(update={"source": str(folder / key)})
    topology, _ = plan(graph.model_copy(update={"models": models}), 0)
    assert not topology.failures
    return [node for node in topology.deployments if node.model]


def node_types(cluster):
    """As Ray's autoscaler sees them, the head first."""
    if cluster == "vm":
        return VM["available_node_types"]
    resource = {"metadata": {"name": cluster, "namespace": "default"}, "spec": RAY_CLUSTERS[cluster]}
    return _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]


def templates(cluster):
    spec = RAY_CLUSTERS[cluster]
    return [group["template"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def assert_no_unknown_keys(given, parsed):
    """Serve's schema ignores the keys that it does not know."""
    if isinstance(parsed, BaseModel):
        assert given.keys() <= type(parsed).model_fields.keys()
        for key, value in given.items():
            assert_no_unknown_keys(value, getattr(parsed, key))
    elif isinstance(parsed, list):
        for pair in zip(given, parsed, strict=True):
            assert_no_unknown_keys(*pair)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "parse-job"])
def test_a_config_is_valid_and_names_the_policy(name):
    schema = ServeDeploySchema.model_validate(CONFIGS[name])
    assert_no_unknown_keys(CONFIGS[name], schema)
    [application] = schema.applications
    assert application.import_path == "graphs.app:build"
    assert application.autoscaling_policy == {"policy_function": "cluster.autoscaling:policy"}
    assert not graph_of(name).allow_unauthenticated


@pytest.mark.parametrize("name", CONFIGS)
def test_each_model_can_wake_within_the_pools(name, tmp_path):
    graph, nodes = graph_of(name), planned(name, tmp_path)
    assert all(node.gpus == graph.models[node.model].stage(node.stages[-1]).gpus for node in nodes)
    for key, pool in graph.pools.items():
        assert pool.accelerator in vars(accelerators).values()
        for model in graph.models:
            needs = [node.gpus * max(node.min_replicas, node.model == model) for node in nodes if node.pool == key]
            assert 0 < sum(needs) <= pool.gpus


@pytest.mark.parametrize(
    ("cluster", "name"), [("service", "service"), ("job", "parse"), ("vm", "keye"), ("vm", "parse")]
)
def test_each_pool_and_media_have_workers(cluster, name, tmp_path):
    graph, nodes, types = graph_of(name), planned(name, tmp_path), node_types(cluster)
    for key, pool in graph.pools.items():
        resources = types[key]["resources"]
        assert resources[f"accelerator_type:{pool.accelerator}"] == 1
        assert resources["GPU"] * types[key]["max_workers"] >= pool.gpus
        assert all(node.gpus <= resources["GPU"] for node in nodes if node.pool == key)

    [media] = [each for each in CONFIGS[name]["applications"][0]["deployments"] if each["name"] == "media"]
    cpus = media["ray_actor_options"]["num_cpus"]
    assert [key for key, each in types.items() if each["resources"]["CPU"] >= cpus] == [media["name"]] == ["media"]
    assert types["media"]["resources"]["CPU"] // cpus * types["media"]["max_workers"] >= graph.media.replica_limit
    assert next(iter(types.values()))["resources"]["CPU"] == 0


@pytest.mark.parametrize("cluster", RAY_CLUSTERS)
def test_pods_match_the_image_their_gpus_and_the_monitor(cluster):
    spec = RAY_CLUSTERS[cluster]
    assert spec["rayVersion"] == ray.__version__
    assert f"ray=={ray.__version__}" in (ROOT / "constraints.txt").read_text().split()
    # Ray wants a token by default, and does not start on a cluster without one.
    assert spec["authOptions"] == {"mode": "token"}
    for template, node_type in zip(templates(cluster), node_types(cluster).values(), strict=True):
        assert template["spec"]["containers"][0]["image"] == VM["docker"]["image"]
        assert MONITOR["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        if node_type["resources"]["GPU"]:
            product = template["spec"]["nodeSelector"]["nvidia.com/gpu.product"].replace("-", " ")
            detected = NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(product)
            assert f"accelerator_type:{detected}" in node_type["resources"]


@pytest.mark.parametrize("name", ["service", "keye", "parse", "hunyuan"])
def test_every_ingress_replica_runs_beside_the_heads_volume(name):
    assert {"name": "ingress", **on_head()} in CONFIGS[name]["applications"][0]["deployments"]


def test_the_services_pools_can_grow_with_no_change_to_its_worker_groups():
    """KubeRay would ignore that change."""
    graph = graph_of("service")
    needs = {name: pool.gpus for name, pool in graph.pools.items()} | {"media": graph.media.replica_limit}
    assert all(node_types("service")[name]["max_workers"] >= 8 * count for name, count in needs.items())


def test_the_service_has_its_key_its_home_and_time_to_drain():
    drain = graph_of("service").limits.drain_seconds
    for template in templates("service"):
        variables = {each["name"]: each for each in template["spec"]["containers"][0]["env"]}
        assert "secretKeyRef" in variables["TRIPTYCH_API_KEY"]["valueFrom"]
        ray_waits = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        assert drain < ray_waits < template["spec"]["terminationGracePeriodSeconds"]

    head = templates("service")[0]["spec"]
    [mount], [volume] = head["containers"][0]["volumeMounts"], head["volumes"]
    assert volume == {"name": mount["name"], "persistentVolumeClaim": {"claimName": CLAIM["metadata"]["name"]}}
    assert f"TRIPTYCH_HOME={mount['mountPath']} " in DOCKERFILE
    assert VM["docker"]["head_run_options"][0].endswith(f":{mount['mountPath']}")


def test_the_job_is_a_valid_command_whose_stages_fit_and_are_fed(tmp_path):
    program, name, *arguments = shlex.split(JOB["spec"]["entrypoint"])
    options = typer.main.get_command(cli).commands[name].make_context(name, arguments).params
    assert program == "triptych" and options["output"].startswith("s3://")
    config = Path(options["config"]).relative_to(re.search(r"^WORKDIR (.+)", DOCKERFILE, re.M)[1])
    assert (ROOT / config).parent == CLUSTER / "configs"
    graph, types = graph_of(config.stem), node_types("job")
    [pool] = graph.pools.values()
    assert sum(node.gpus * node.max_replicas for node in planned(config.stem, tmp_path)) <= pool.gpus
    assert pool.gpus == types["large"]["resources"]["GPU"] * types["large"]["max_workers"]
    # In docs/performance.md, a page takes a media worker 126 ms, and an H100 reads 17.3 pages a second.
    assert graph.media.replica_limit / 0.126 >= 1.5 * 17.3 * pool.gpus
    assert graph.media.replica_limit <= types["media"]["resources"]["CPU"] * types["media"]["max_workers"]


def test_the_vm_config_follows_rays_schema():
    jsonschema.validate(VM, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    assert next(iter(node_types("vm"))) == VM["head_node_type"]
    assert VM["max_workers"] == sum(each.get("max_workers", 0) for each in node_types("vm").values())
    assert VM["setup_commands"] == VM["head_setup_commands"] == []


def test_the_image_has_every_package_and_reports_no_usage():
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} - admitted == {"benchmarks", "tests"}
    assert all((ROOT / name).exists() for name in admitted)
    assert {"RAY_USAGE_STATS_ENABLED=0", "VLLM_NO_USAGE_STATS=1"} <= set(DOCKERFILE.split())
    cuda = re.search(r"^FROM nvidia/cuda:(\d+\.\d+)\.", DOCKERFILE, re.M)[1]
    assert f"\ncuda-toolkit=={cuda}." in (ROOT / "constraints.txt").read_text()


def test_the_dashboard_follows_its_variables():
    dashboard = json.loads((CLUSTER / "grafana.json").read_text())
    panels = dashboard["panels"]
    assert [variable["name"] for variable in dashboard["templating"]["list"]] == ["datasource", "model"]
    assert len({panel["id"] for panel in panels}) == len({str(panel["gridPos"]) for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            # The empty alternative keeps media, which has no model.
            assert set(re.findall(r"ray_triptych_\w+(\{.*?\})?", target["expr"])) <= {'{model=~"$model|"}'}
