"""Routing, metrics, and requests that outlive their replicas, on a cluster with two pools."""

import base64
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny_pipelines
from tests.client import at_once, eventually
from tests.documents import numbered
from tests.image_pipeline import distance, opened
from tests.nodes.conftest import repeating
from tests.pictures import noise, saved
from tests.tools import ORDER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

KILLS = 30
VICTIMS = ["media", "vision-encoder", "vision-decoder", "parse-decoder", "image-diffusion", "node"]


@pytest.fixture(scope="module")
def config(checkpoints, nemotron, tmp_path_factory):
    small, large = {"pool": "small", "gpus": 0.5}, {"pool": "large", "gpus": 0.5}
    pipeline = tiny_pipelines.write("sd", tmp_path_factory.mktemp("sd"))
    models = {
        "vision": {"source": checkpoints["smolvlm"], "encoder": small, "decoder": large | {"min_replicas": 2}},
        "parse": {"source": nemotron, "placement": "together", "decoder": large},
        "image": {"source": pipeline, "encoder": small, "diffusion": large, "vae": small},
    }
    models = {name: model | {"source": str(model["source"]), "dtype": "float32"} for name, model in models.items()}
    return {"models": models, "cache": {"max_bytes": 200_000}}


@pytest.fixture(scope="module")
def graph(rack, config):
    rack.deploy(config)
    return rack.client


def test_follow_up_turns_find_a_warm_prefix_on_one_of_two_decoders(rack, graph):
    def converse(number):
        opening = [f"Conversation {number} begins with enough words to fill a page or two."]
        turns, warm, before = [("user", opening + [noise(number)] * (number % 2))], [], 0
        for turn in range(4):
            reply = graph.ask("vision", turns, "low", 8)
            if turn:
                warm.append(reply.usage.prompt_tokens_details.cached_tokens > before - 16)
            before = reply.usage.prompt_tokens
            turns += [("assistant", [reply.choices[0].message.content]), ("user", [f"And then, {turn}?"])]
        return warm

    with ThreadPoolExecutor(8) as pool:
        warm = [hit for hits in pool.map(converse, range(40)) for hit in hits]
    print(f"{sum(warm)} of {len(warm)} follow-up turns were warm")
    assert sum(warm) >= 0.9 * len(warm)
    served = [log.read_text().count("decoder: done") for log in rack.logs() if "vision-decoder" in log.name]
    assert sorted(served)[-2] >= 40


def test_one_id_follows_a_request_through_every_stages_log(rack, graph):
    graph.ask("vision", [("user", [noise(500)])], extra_headers={"X-Request-Id": "my-request"})
    names = {"media", "vision-encoder", "vision-decoder"}
    eventually(
        lambda: names == {n for n in names for log in rack.logs() if n in log.name and "my-request" in log.read_text()}
    )


def test_metrics_are_by_model_and_stage(rack, graph):
    for _ in range(2):
        graph.ask("vision", [("user", [noise(501), "What is it?"])])
    graph.ocr(numbered(1), max_tokens=40, ignore_eos=True)
    decoder, encoder = ("vision", "decoder"), ("vision", "encoder")
    counted = {"cache_hits_total": [decoder, encoder], "first_token_seconds_count": [decoder]}
    counted |= {"stage_seconds_count": [decoder, encoder, ("", "media")], "generated_total": [("parse", "decoder")]}
    eventually(lambda: all(rack.metric(name)[key] for name, keys in counted.items() for key in keys), 60, 3)
    assert {decoder, ("image", "diffusion"), ("parse", "encoder")} <= rack.metric("queued_seconds").keys()
    assert rack.metric("kv_use").keys() == {decoder, ("parse", "decoder")}


def requests(graph):
    """Of each kind, three different ones."""
    photos = [saved(noise(n, (1400, 1000)), "JPEG") for n in range(3)]

    def stream(number, **options):
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = graph.ask("vision", [("user", [noise(number % 3), "Go on."])], "low", 400, **options)
        pieces = [(choice.index, choice.delta.content or "") for chunk in chunks for choice in chunk.choices]
        texts = ["".join(text for index, text in pieces if index == each) for each in range(options.get("n", 1))]
        return texts, last.usage.completion_tokens

    def draw(n):
        extra = {"seed": n % 3, "num_inference_steps": 20}
        (item,) = graph.openai.images.generate(model="image", prompt="a cat", size="64x48", extra_body=extra).data
        return opened(base64.b64decode(item.b64_json))

    def parse(n):
        reply = graph.ocr(numbered(3 + n % 3), max_tokens=60, ignore_eos=True)
        assert reply.is_success, reply.text
        return reply.json()["pages"]

    schema = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    return {
        "greedy": lambda n: stream(n, extra_body={"ignore_eos": True}),
        "schema": lambda n: stream(n, n=2, response_format=schema),
        "photo": lambda n: graph.ask("vision", [("user", [photos[n % 3]])], max_tokens=4).choices[0].message.content,
        "draw": draw,
        "parse": parse,
    }


def test_kills_under_load_fail_no_request_and_change_no_output(rack, graph):
    kinds, done, chance = requests(graph), Counter(), random.Random(0)
    undisturbed = {kind: at_once(request, range(3)) for kind, request in kinds.items()}

    def checked(kind):
        def request(n):
            ours, before = kinds[kind](n), undisturbed[kind][n % 3]
            assert distance(ours, before) < 0.1 if kind == "draw" else ours == before
            done[kind] += 1

        return request

    victims = VICTIMS * (KILLS // len(VICTIMS))
    chance.shuffle(victims)
    with repeating(*map(checked, kinds)) as loops:
        for victim in victims:
            time.sleep(chance.uniform(1, 3))
            if victim == "node":
                used = {replica["node_id"] for replicas in rack.replicas().values() for replica in replicas}
                node, accelerator = rack.nodes.pop(chance.choice([name for name in rack.nodes if name in used]))
                gone = {r["replica_id"] for rs in rack.replicas().values() for r in rs if r["node_id"] == node.node_id}
                rack.cluster.remove_node(node, allow_graceful=False)
                rack.add(accelerator)
            else:
                replica = chance.choice(rack.replicas()[victim])
                gone = {replica["replica_id"]}
                os.kill(replica["pid"], signal.SIGKILL)
            eventually(
                lambda gone=gone: not any(r["replica_id"] in gone for rs in rack.replicas().values() for r in rs)
            )
            rack.wait_until_whole()
            print(victim, dict(done), flush=True)
            assert [loop.exception() for loop in loops if loop.done()] == []
    retries = rack.metric("retries_total")
    print(dict(done), dict(retries))
    assert min(done[kind] for kind in kinds) >= 5
    assert retries["vision", "decoder"] and retries["parse", "decoder"] and retries["image", "diffusion"]


def test_a_config_update_lets_requests_finish(rack, graph, config):
    """Also to a config with no policy, of which the builder warns."""
    stream = requests(graph)["greedy"]
    expected, before = stream(0), rack.replicas()["vision-decoder"]

    def request(_):
        assert stream(0) == expected

    vision = config["models"]["vision"] | {"decoder": {"pool": "large", "gpus": 0.5, "max_replicas": 2}}
    with repeating(request, request):
        time.sleep(1)
        rack.deploy(config | {"models": {"vision": vision}}, policy=False)
    assert not {r["pid"] for r in before} & {r["pid"] for r in rack.replicas()["vision-decoder"]}
    assert sum("will scale separately" in log.read_text() for log in rack.logs()) == 1
