"""A seeded decoder of Keye-VL's shape (8B) on one GPU: over HTTP, against transformers and the bare engine."""

import asyncio
import json
import random
import string
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import peer
from benchmarks.ceilings import DEVICE, ON_GPU
from benchmarks.client import Trace, ask_all, makespan
from benchmarks.keye_model import KEYE_DECODER
from benchmarks.server import serving
from triptych.engines.choice import open_engine
from triptych.engines.protocol import Engine
from triptych.kinds import resolve_model
from triptych.models.family import Family
from triptych.settings import ModelSettings
from triptych.types import Prompt, SamplingParams

PROMPT_TOKENS, OUTPUT_TOKENS, STREAMS = 1024, 256, (1, 64)
_RANDOM = random.Random(0)


class Figures(NamedTuple):
    ms_a_token: float  # while all streams are decoding
    first_token_ms: float
    tokens_a_second: float  # over the whole round

    @classmethod
    def of(cls, traces: list[Trace]) -> "Figures":
        assert {trace.prompt_tokens for trace in traces} == {PROMPT_TOKENS}
        since, until = max(t.arrivals[0][0] for t in traces), min(t.arrivals[-1][0] for t in traces)
        step, first = median(t.seconds_a_token(since, until) for t in traces), median(t.first_token for t in traces)
        return cls(step * 1000, first * 1000, len(traces) * OUTPUT_TOKENS / makespan(traces))


def measure(ask: Callable[[int], list[Trace]], rounds: int) -> dict[int, Figures]:
    """Medians of the rounds, by the number of streams."""
    each = {streams: [Figures.of(ask(streams)) for _ in range(rounds)] for streams in STREAMS}
    return {streams: Figures(*map(median, zip(*own, strict=True))) for streams, own in each.items()}


def through_http(folder: str, rounds: int) -> dict[int, Figures]:
    with serving({"models": {"seeded": {"source": folder, "weights": "random"}}}) as server:
        # Each letter is one token.
        length = PROMPT_TOKENS - ask_all(server.url, "seeded", [""], 8)[0].prompt_tokens

        def ask(streams: int) -> list[Trace]:
            prompts = ["".join(_RANDOM.choices(string.ascii_letters, k=length)) for _ in range(streams)]
            return ask_all(server.url, "seeded", prompts, OUTPUT_TOKENS)

        return measure(ask, rounds)


def on_the_bare_engine(folder: str, rounds: int) -> dict[int, Figures]:
    async def stream(engine: Engine, prompt: Prompt) -> Trace:
        started, count, arrivals = time.perf_counter(), 0, []
        async for chunk in engine.generate(prompt, (), SamplingParams(OUTPUT_TOKENS)):
            arrivals.append((time.perf_counter(), count := count + len(chunk.token_ids)))
        return Trace(started, arrivals, len(prompt.token_ids))

    async def ask(engine: Engine, streams: int) -> list[Trace]:
        prompts = [Prompt(_RANDOM.choices(range(256), k=PROMPT_TOKENS)) for _ in range(streams)]
        return await asyncio.gather(*(stream(engine, prompt) for prompt in prompts))

    family = Family(resolve_model("seeded", ModelSettings(source=folder, weights="random")).model)
    with closing(open_engine(family, 0.9 * ON_GPU, Path(folder), print)) as engine:
        return measure(lambda streams: asyncio.run(ask(engine, streams)), rounds)


def on_transformers(folder: str) -> dict[int, float]:
    """Milliseconds a token, in the better of two rounds."""
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).eval()
    # cuDNN's attention plans anew for each length, which would slow the peer.
    torch.backends.cuda.enable_cudnn_sdp(False)
    inputs = {n: {"input_ids": torch.randint(256, (n, PROMPT_TOKENS), device=DEVICE)} for n in STREAMS}
    return {n: min(peer.seconds_a_token(model, inputs[n], OUTPUT_TOKENS) for _ in range(2)) * 1000 for n in STREAMS}


def main(
    rounds: int = 3,
    config: Annotated[str, typer.Option(help="JSON that overrides parts of the decoder's config.")] = "{}",
    bare: Annotated[bool, typer.Option(help="Compare only with our engine in process.")] = False,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(KEYE_DECODER | json.loads(config)))
        ours = through_http(folder, rounds)
        print(torch.cuda.get_device_name() if ON_GPU else "CPU", ours, flush=True)
        for streams, theirs in () if bare else on_transformers(folder).items():
            print(f"{streams} streams: {theirs / ours[streams].ms_a_token:.1f}x, against {theirs:.1f} ms a token")
        torch.cuda.empty_cache()
        for streams, engine in on_the_bare_engine(folder, rounds).items():
            share = ours[streams].tokens_a_second / engine.tokens_a_second
            later = ours[streams].first_token_ms - engine.first_token_ms
            print(f"{streams} streams: {share:.0%} of the throughput and {later:+.0f} ms, against {engine}")


if __name__ == "__main__":
    typer.run(main)
