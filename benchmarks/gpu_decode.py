"""A seeded decoder of Keye-VL's shape (8B) on one GPU: the graph over HTTP, then transformers in process."""

import json
import random
import string
import tempfile
from pathlib import Path
from statistics import median

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import peer
from benchmarks.client import ask_all
from benchmarks.keye_model import KEYE_DECODER
from benchmarks.server import serving

PROMPT_TOKENS, OUTPUT_TOKENS, STREAMS = 1024, 256, (1, 64)


def main(rounds: int = 3, config: str = "{}") -> None:
    """`config` is JSON that overrides parts of the decoder's config."""
    letters = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(KEYE_DECODER | json.loads(config)))
        ours: dict[int, list[float]] = {streams: [] for streams in STREAMS}
        with serving({"models": {"seeded": {"source": folder, "weights": "random"}}}) as server:
            # Each letter is one token.
            length = PROMPT_TOKENS - ask_all(server.url, "seeded", [""], 8)[0].prompt_tokens
            for streams in STREAMS * rounds:
                prompts = ["".join(letters.choices(string.ascii_letters, k=length)) for _ in range(streams)]
                traces = ask_all(server.url, "seeded", prompts, OUTPUT_TOKENS)
                assert {trace.prompt_tokens for trace in traces} == {PROMPT_TOKENS}
                since, until = max(t.arrivals[0][0] for t in traces), min(t.arrivals[-1][0] for t in traces)
                ours[streams].append(median(trace.seconds_a_token(since, until) for trace in traces) * 1000)
                first = median(trace.first_token for trace in traces) * 1000
                print(f"{streams} streams: {ours[streams][-1]:.2f} ms a token, first token after {first:.0f} ms")

        with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU")
    for streams in STREAMS:
        inputs = {"input_ids": torch.randint(256, (streams, PROMPT_TOKENS), device=device)}
        # cuDNN's attention plans anew for each length, which would slow the peer.
        torch.backends.cuda.enable_cudnn_sdp(False)
        theirs = min(peer.seconds_a_token(model, inputs, OUTPUT_TOKENS) for _ in range(2)) * 1000
        mine = median(ours[streams])
        print(f"{streams} streams: {mine:.2f} ms a token, transformers {theirs:.2f}: {theirs / mine:.1f}x as fast")


if __name__ == "__main__":
    typer.run(main)
