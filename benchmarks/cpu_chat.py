"""The default graph over HTTP against transformers in process, on this machine's CPU, in alternating rounds."""

import time
from collections import defaultdict
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import peer
from benchmarks.client import ask_all, image_part, makespan, new_images
from benchmarks.server import serving

SOURCE = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION, SIZE = "Describe this image.", (640, 480)
STREAM_TOKENS, CAPTIONS, CAPTION_TOKENS = 128, 16, 48
PEER_OPTIONS: dict[str, Any] = {
    "low": {"do_image_splitting": False},
    "auto": {"size": {"longest_edge": max(SIZE)}},
    "high": {},
}


def main(detail: str = "auto", rounds: int = 3) -> None:
    random, processor = np.random.default_rng(0), AutoProcessor.from_pretrained(SOURCE)

    fresh = partial(new_images, random, size=SIZE)

    def content(image: Image.Image, question: str = QUESTION) -> list[Any]:
        return [image_part(image, detail), {"type": "text", "text": question}]

    def peer_inputs(images: list[Image.Image]) -> Any:
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        text = [processor.apply_chat_template(turn, add_generation_prompt=True)] * len(images)
        return processor(text=text, images=[[i] for i in images], return_tensors="pt", **PEER_OPTIONS[detail])

    def peer_captions(model: Any, images: list[Image.Image]) -> float:
        start = time.perf_counter()
        peer.seconds_a_token(model, peer_inputs(images), CAPTION_TOKENS)
        return time.perf_counter() - start

    # The peer gets its faster dtype for each workload. Trying both also warms it up.
    peers = [AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=d) for d in (torch.float32, torch.bfloat16)]
    captioner = min(peers, key=lambda model: peer_captions(model, fresh(2)))
    streamer = min(peers, key=lambda model: peer.seconds_a_token(model, peer_inputs(fresh(1)), 32))

    seen: defaultdict[str, list[float]] = defaultdict(list)
    with serving({"models": {"vision": {"source": SOURCE}}}) as server:
        ask_all(server.url, "vision", [content(image) for image in fresh(2)], 8)
        for _ in range(rounds):
            (image,) = fresh(1)
            (first,) = ask_all(server.url, "vision", [content(image)], STREAM_TOKENS)
            (second,) = ask_all(server.url, "vision", [content(image, "What colours are there?")], 1)
            inputs = peer_inputs([image])
            assert inputs["input_ids"].shape[1] == first.prompt_tokens
            seen["ms a token, one stream"].append(first.seconds_a_token() * 1000)
            seen["ms a token, one stream, transformers"].append(
                peer.seconds_a_token(streamer, inputs, STREAM_TOKENS) * 1000
            )
            seen["s to the first token, new image"].append(first.first_token)
            seen["s to the first token, second question"].append(second.first_token)

            images = fresh(CAPTIONS)
            traces = ask_all(server.url, "vision", [content(image) for image in images], CAPTION_TOKENS)
            seen["s for 16 captions"].append(makespan(traces))
            seen["GB in the graph"].append(server.memory() / 1e9)
            seen["s for 16 captions, transformers"].append(peer_captions(captioner, images))

    print(f"detail {detail}: {first.prompt_tokens} prompt tokens; {torch.get_num_threads()} threads")
    print(f"transformers: {streamer.dtype} for one stream, {captioner.dtype} for captions")
    for name, values in seen.items():
        print(f"{name:42} {median(values):8.2f}   ({', '.join(f'{value:.2f}' for value in values)})")
    for name in ("ms a token, one stream", "s for 16 captions"):
        print(f"{name}: {median(seen[f'{name}, transformers']) / median(seen[name]):.2f}x as fast")


if __name__ == "__main__":
    typer.run(main)
