"""The application's policy, on a cluster with two pools."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.keye_model import write_config
from tests.client import eventually
from tests.nodes.conftest import repeating
from tests.pictures import noise

pytestmark = pytest.mark.slow

ALIVE = ("STARTING", "RUNNING")
SEEDS = itertools.count()


@pytest.fixture(scope="module")
def graph(rack, checkpoints, tmp_path_factory):
    """The tower is heavy beside the decoder. All the stages share a few cores, so none comes near a load of 1."""
    small = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 2, "num_key_value_heads": 1}
    source = write_config(tmp_path_factory.mktemp("keye"), "Keye", layers=2, vocab_size=512, **small)
    stage = {"pool": "large", "gpus": 1, "min_replicas": 0, "max_replicas": 2}
    vision = {"source": str(source), "weights": "random", "encoder": stage, "decoder": stage | {"max_running": 2}}
    text = {"source": str(checkpoints["qwen3"]), "decoder": {"pool": "small", "gpus": 0.5, "min_replicas": 0}}
    models = {name: model | {"dtype": "float32"} for name, model in (("vision", vision), ("text", text))}
    rack.deploy({"models": models, "autoscaling": {"target_load": 0.4, "hold_seconds": 600, "idle_seconds": 40}})
    return rack.client


def look(graph, _=0):
    graph.ask("vision", [("user", [noise(next(SEEDS), (448, 448))])], max_tokens=1)


def write(graph, _=0):
    graph.ask("vision", [("user", ["a story"])], max_tokens=100, extra_body={"ignore_eos": True})


def pair(rack, *states):
    counts = rack.counts(*states)
    return counts["vision-encoder"], counts["vision-decoder"]


def test_a_cold_request_wakes_its_stages_together_and_no_others(rack, graph):
    assert (*pair(rack, *ALIVE), rack.counts(*ALIVE)["text-decoder"]) == (0, 0, 0)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(look, graph)
        eventually(lambda: pair(rack, "STARTING") == (1, 1), 20)
        request.result()
    assert rack.counts(*ALIVE)["text-decoder"] == 0


def test_stages_land_in_their_pools(rack, graph):
    graph.ask("text", [("user", ["hi"])])
    look(graph)
    replicas = rack.replicas()
    places = {name: {rack.nodes[r["node_id"]][1] for r in replicas[name]} for name in replicas if "-" in name}
    assert places == {"vision-encoder": {"H100"}, "vision-decoder": {"H100"}, "text-decoder": {"L4"}}
    assert {replicas[name][0]["node_id"] for name in ("ingress", "cache")} == {rack.cluster.head_node.node_id}


def test_a_shift_from_images_to_long_text_moves_a_gpu_within_the_budget(rack, graph):
    """The hold is far from over, so it is the budget that takes the encoder's GPU."""
    seen = []

    def reaches(wanted, *states):
        seen.append(pair(rack, *ALIVE))
        return pair(rack, *states) == wanted

    with repeating(*[lambda _: look(graph)] * 4):
        eventually(lambda: reaches((2, 1)), 120, 0.5)
    with repeating(*[lambda _: write(graph)] * 6):
        eventually(lambda: reaches((1, 2), *ALIVE), 60, 0.5)
        eventually(lambda: pair(rack)[1] == 2, 120, 0.5)
    assert [each for each, _ in itertools.groupby(seen) if each != (1, 1)] == [(2, 1), (1, 2)]


def test_idle_stages_reach_zero_however_often_they_are_looked_at(rack, graph):
    def asleep():
        stages = graph.http.get("/v1/graph").json()["stages"]
        return not any(stage["replicas"] for stage in stages.values() if stage["model"])

    eventually(asleep, 90)
    assert graph.http.get("/health").json()["models"] == {"vision": "idle", "text": "idle"}
