"""Config files, pools and the import rules. No Ray runs here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray import serve

from cluster.placement import placement
from cluster.pools import Share
from graphs.config import GraphConfig
from graphs.jobs.job import read_config
from graphs.layout import plan
from graphs.serve_file import read_serve_file

ROOT = Path(__file__).parents[2]


@pytest.fixture
def gpus(checkpoints):
    def planned(cluster, pools=None, **model):
        config = GraphConfig(models={"v": {"source": str(checkpoints["smolvlm"]), **model}}, pools=pools or {})
        return {name: (s.gpus, s.memory, s.accelerator) for name, s in plan(config, cluster)[1].items()}

    return planned


def test_an_origin_is_spelt_as_browsers_send_it():
    def origins(*given):
        return GraphConfig(models={"m": {"source": "x"}}, ingress={"cors_origins": given}).ingress.cors_origins

    assert origins("*", "https://A.example:443/", "http://a:8080") == ("*", "https://a.example", "http://a:8080")
    for wrong in ("a.example", "https://a.example/chat", "https://*.example"):
        with pytest.raises(ValueError, match="is no origin"):
            origins(wrong)


def test_default_shares(gpus):
    assert gpus(0) == {"v-encoder": (0, 0, None), "v-decoder": (0, 0, None)}
    assert gpus(1) == {"v-encoder": (0.25, 0.25, None), "v-decoder": (0.75, 0.75, None)}
    assert gpus(8) == {"v-encoder": (1, 1, None), "v-decoder": (1, 1, None)}
    assert gpus(2, encoder={"max_replicas": 3}) == {"v-encoder": (0.5, 0.5, None), "v-decoder": (0.5, 0.5, None)}
    assert gpus(1, placement="together") == {"v-decoder": (1, 1, None)}
    assert gpus(1, encoder={"gpus": 0}) == {"v-encoder": (0, 0, None), "v-decoder": (1, 1, None)}


def test_pools_and_memory_shares(gpus):
    pools = {"small": {"accelerator": "L4", "gpus": 1}, "big": {"accelerator": "H100", "gpus": 2}}
    shares = gpus(0, pools, encoder={"pool": "small", "gpus": 0.5, "gpu_memory": 0.3}, decoder={"pool": "big"})
    assert shares == {"v-encoder": (0.5, 0.3, "L4"), "v-decoder": (1, 1, "H100")}


@pytest.mark.parametrize(
    ("cluster", "pools", "model", "cause"),
    [
        (0, {}, {"decoder": {"gpus": 1}}, "= 1 GPUs, but the cluster has 0"),
        (1, {}, {"decoder": {"gpus": 1}}, "no GPU left for v-encoder"),
        (
            0,
            {"p": {"gpus": 1}},
            {"encoder": {"gpus": 0.5, "min_replicas": 3}},
            "3 x 0.5 = 1.5 GPUs, but pool 'p' has 1",
        ),
        (2, {}, {"decoder": {"gpus": 0.6, "min_replicas": 2}}, "do not fit on the 2 GPUs"),
        (
            1,
            {},
            {stage: {"gpus": 1, "min_replicas": 0} for stage in ("encoder", "decoder")},
            "v-encoder 1 x 1 [+] v-decoder 1 x 1 = 2 GPUs, but the cluster has 1",
        ),
        (1, {}, {"decoder": {"gpu_memory": 0.9}}, "set gpus to at least"),
        (0, {"p": {"gpus": 1}}, {"encoder": {"pool": "q"}}, "unknown pool 'q'"),
        (0, {"p": {"gpus": 1}, "q": {"gpus": 1}}, {}, "v-encoder names no pool"),
        (0, {}, {"placement": "together", "encoder": {"max_replicas": 2}}, "set max_replicas under decoder"),
        (4, {}, {"decoder": {"gpus": 2}}, "gpus is 2, but tensor_parallel x pipeline_parallel is 1"),
        (4, {}, {"decoder": {"gpus": 0.5, "tensor_parallel": 2}}, "each of those ranks takes one GPU"),
        (4, {}, {"decoder": {"tensor_parallel": 2, "min_replicas": 3}}, "3 x 2 = 6 GPUs, but the cluster has 4"),
        (4, {}, {"decoder": {"tensor_parallel": 8, "min_replicas": 0}}, "needs 8 GPUs, but the cluster has 4"),
        (4, {}, {"decoder": {"span_nodes": True}}, "span_nodes needs"),
        (4, {}, {"engine": "native", "decoder": {"quantization": "awq"}}, "native engine cannot honour decoder.quant"),
        (4, {}, {"decoder": {"vllm": {"max_num_seqs": 2}}}, "set max_running instead"),
        (4, {}, {"decoder": {"vllm": {"trust_remote_code": True}}}, "vllm.trust_remote_code is set by Triptych"),
        (0, {}, {"adapters": {"v": "x"}}, "v names several"),
        (0, {}, {"decoder": {"min_replicas": 3, "max_replicas": 2}}, "is above max_replicas"),
    ],
)
def test_what_cannot_be_placed_is_refused(gpus, cluster, pools, model, cause):
    with pytest.raises(ValueError, match=cause):
        gpus(cluster, pools, **model)


def test_each_rank_takes_a_whole_gpu(gpus):
    decoder = {"tensor_parallel": 2, "pipeline_parallel": 2}
    assert gpus(5, decoder=decoder) == {"v-encoder": (1, 1, None), "v-decoder": (4, 1, None)}
    assert gpus(4, placement="together", decoder=decoder | {"gpus": 4, "gpu_memory": 0.8}) == {
        "v-decoder": (4, 0.8, None)
    }
    assert gpus(0, decoder=decoder)["v-decoder"] == (0, 0, None)


def test_a_replica_holds_its_gpus_unless_it_spans_nodes():
    share = Share(3, 1, "pool", "H100")
    assert placement(share) == {"ray_actor_options": {"num_cpus": 0.1, "num_gpus": 3, "accelerator_type": "H100"}}
    config = serve.deployment(object, **placement(share, span_nodes=True))._replica_config
    assert [(b["GPU"], b["accelerator_type:H100"]) for b in config.placement_group_bundles] == [(1, 0.001)] * 3
    assert (config.placement_group_strategy, config.resource_dict.get("GPU", 0)) == ("PACK", 0)


def config_file(folder, model, encoding="utf-8"):
    application = {"name": "t", "import_path": "graphs.app:build", "args": {"models": {"v": model}}}
    text = "# é\n" + yaml.safe_dump({"applications": [application]})
    (folder / "config.yaml").write_text(text, encoding, newline="\r\n")
    return folder / "config.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_without_a_host_stays_on_loopback(tmp_path, encoding):
    path = config_file(tmp_path, {"source": "x"}, encoding)
    assert read_serve_file(path, None, None)[0].http_options.host == "127.0.0.1"
    options = read_serve_file(path, "::1", 9)[0].http_options
    assert (options.host, options.port) == ("::1", 9)


def test_the_policy_is_added_where_it_is_missing(tmp_path):
    (application,) = read_serve_file(config_file(tmp_path, {"source": "x"}), None, None)[0].applications
    assert application.autoscaling_policy == {"policy_function": "cluster.autoscaling:policy"}


def test_a_mistyped_key_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"models\.v\.decoder: unknown key 'gpu'\. Did you mean gpus\?"):
        read_serve_file(config_file(tmp_path, {"source": "x", "decoder": {"gpu": 1}}), None, None)


def test_an_open_address_needs_a_key_or_consent():
    config = GraphConfig(models={"v": {"source": "x"}})
    for host in ("0.0.0.0", "::", "example.org", None):
        with pytest.raises(ValueError, match="TRIPTYCH_API_KEY"):
            config.check_exposure(host, has_key=False)
        config.check_exposure(host, has_key=True)
        config.model_copy(update={"allow_unauthenticated": True}).check_exposure(host, has_key=False)


def test_the_built_in_default_is_the_shipped_config():
    assert read_serve_file(None, None, None) == read_serve_file(ROOT / "serve_config.yaml", None, None)


def test_imports_point_one_way():
    banned = {"triptych": "ray|cluster|deployments|graphs", "cluster": "deployments|graphs", "deployments": "graphs"}
    for package, names in banned.items():
        for path in (ROOT / package).rglob("*.py"):
            assert not re.search(rf"^\s*(from|import) ({names})\b", path.read_text(), re.M), path


def test_the_builder_and_the_ingress_import_no_torch():
    code = "import sys, graphs.app; print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"


def test_the_default_graph_starts_one_replica_of_a_model_and_its_jobs_keep_their_stages_split():
    served = read_serve_file(None, None, None)[1].models
    assert [served[name].placement for name in ("vision", "parse")] == ["together", "together"]
    assert [served[name].decoder.min_replicas for name in ("vision", "parse")] == [1, 0]
    in_jobs = read_config(None).models
    assert [in_jobs[name].placement for name in ("vision", "parse")] == ["split", "split"]
    assert in_jobs["image"] == served["image"]
