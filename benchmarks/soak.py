"""Tiny models under every kind of request at once, for twenty minutes: failures, and memory."""

import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

from benchmarks import pdfs
from benchmarks.server import serving
from tests import tiny, tiny_parse, tiny_pipelines
from tests.client import Client, eventually, messages
from tests.clips import Clip, scenes
from tests.pictures import noise, saved
from tests.tools import ORDER

CLIENTS = 6
FORCED = {"ignore_eos": True}


def send(graph: Client, kind: str, seed: int) -> None:
    """Raises if the request fails. Half of the pictures are new to the caches."""
    talk = [("user", [noise(seed if seed % 2 else seed % 50, (200, 150)), f"Question {seed}"])]
    drawing = {"prompt": f"cat {seed}", "size": "64x48", "extra_body": {"num_inference_steps": 4}}
    match kind:
        case "chat":
            assert graph.ask("vision", talk, max_tokens=40, extra_body=FORCED).usage.completion_tokens == 40
        case "stream":
            assert list(graph.ask("vision", talk, max_tokens=40, stream=True))[-1].choices[0].finish_reason
        case "leave":
            graph.ask("vision", talk, max_tokens=400, stream=True, extra_body=FORCED).close()
        case "schema":
            graph.ask("vision", talk, response_format={"type": "json_schema", "json_schema": {"schema": ORDER}})
        case "video":
            graph.ask("vision", [("user", [Clip(scenes(seed, 10)), "And this?"])])
        case "parse":
            document = pdfs.pdf([pdfs.text(pdfs.prose(seed + n, 7, 4), top=130, left=15) for n in range(2)], (200, 160))
            pages = graph.ocr(document, max_tokens=30).raise_for_status().json()["pages"]
            assert [page["error"] for page in pages] == [None, None]
        case "draw":
            assert list(graph.openai.images.generate(stream=True, partial_images=1, **drawing))[-1].b64_json
        case "edit":
            assert graph.openai.images.edit(image=saved(noise(seed, (64, 48))), **drawing).data[0].b64_json
        case "batch":
            body = {"model": "vision", "messages": messages(talk), "max_tokens": 8}
            file = graph.openai.files.create(
                file=json.dumps({"custom_id": "a", "body": body}).encode(), purpose="batch"
            )
            batch = graph.openai.batches.create(
                input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
            )
            eventually(lambda: graph.openai.batches.retrieve(batch.id).request_counts.completed, 300, 1)
        case "graph":
            graph.http.get("/v1/graph").raise_for_status()


KINDS = ["chat", "stream", "leave", "schema", "video", "parse", "draw", "edit", "batch", "graph"]


def main(minutes: int = 20) -> None:
    done, failed = Counter[str](), Counter[str]()

    def client(number: int) -> None:
        chance = random.Random(number)
        while time.monotonic() < end:
            kind = chance.choice(KINDS)
            try:
                send(graph, kind, chance.getrandbits(31))
                done[kind] += 1
            except Exception as error:
                failed[f"{kind}: {error!r}"] += 1

    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)]
        sources = (
            tiny.write("smolvlm", folders[0]),
            tiny_parse.write(folders[1]),
            tiny_pipelines.write("sd", folders[2]),
        )
        models = {
            name: {"source": str(source), "dtype": "float32"}
            for name, source in zip(("vision", "parse", "image"), sources, strict=True)
        }
        models["vision"]["decoder"] = models["parse"]["decoder"] = {"kv_cache_tokens": 8192}
        with serving({"models": models, "cache": {"max_bytes": 2**22}}) as server, ThreadPoolExecutor(CLIENTS) as pool:
            graph, end = Client(server), time.monotonic() + 60 * minutes
            pool.map(client, range(CLIENTS))
            for minute in range(1, minutes + 1):
                time.sleep(max(end - 60 * (minutes - minute) - time.monotonic(), 0))
                print(
                    f"Minute {minute}: {done.total()} done, {failed.total()} failed, {server.memory() / 1e9:.3f} GB",
                    flush=True,
                )
    print(dict(done), dict(failed))


if __name__ == "__main__":
    typer.run(main)
