"""`make bench`: Triptych, vLLM and this machine's ceilings in one run, with one server up at a time."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from transformers import AutoConfig, AutoProcessor

from benchmarks import report
from benchmarks.ceilings import cpu_ceilings
from benchmarks.server import default_graph, serving
from benchmarks.stock import CAPTIONER, PARSER, TUNED, Mode, stock
from benchmarks.workloads import STREAM_TOKENS, Figures, Paper, chat, documents, read_here, read_on_vllm, read_papers


def by_default(papers: list[Paper]) -> Figures:
    started = time.perf_counter()
    with default_graph() as server:
        return chat(server.url, "vision", started) | documents(partial(read_here, server.url), papers)


def in_float32(papers: list[Paper]) -> Figures:
    """Decoders keep the 16 bits of weight that they have by default, as bfloat16."""
    models = yaml.safe_load(Path("serve_config.yaml").read_text())["applications"][0]["args"]["models"]
    exact = {"encoder": {"dtype": "float32"}, "decoder": {"dtype": "bfloat16"}}
    started = time.perf_counter()
    with serving({"models": {name: models[name] | exact for name in ("vision", "parse")}}) as server:
        return chat(server.url, "vision", started) | documents(partial(read_here, server.url), papers)


def on_vllm(mode: Mode, papers: list[Paper]) -> Figures:
    processor, started = AutoProcessor.from_pretrained(PARSER), time.perf_counter()
    with stock(CAPTIONER, mode) as server:
        figures = chat(server.url, "stock", started)
    with stock(PARSER, mode) as server:
        return figures | documents(partial(read_on_vllm, server.url, processor), papers)


def step_bytes(prompt_tokens: int) -> int:
    """What one stream's decoding step must read, on average, in 16 bits: the decoder's weights, and the KV cache."""
    config = AutoConfig.from_pretrained(CAPTIONER).text_config
    width, kv = config.hidden_size, 2 * config.num_key_value_heads * config.head_dim
    layer = width * (2 * width + kv + 3 * config.intermediate_size) + kv * (prompt_tokens + STREAM_TOKENS // 2)
    return 2 * (config.num_hidden_layers * layer + width * config.vocab_size)


def main(
    pdfs: Annotated[list[Path] | None, typer.Argument(help="Born-digital PDFs. Without any, generated pages.")] = None,
    checks: Annotated[Path | None, typer.Option(help="Checks on them, as olmOCR-bench's JSON lines.")] = None,
    rounds: int = 2,
    float32_rounds: Annotated[int, typer.Option(help="In how many rounds Triptych also runs without int16.")] = 1,
    warm_up: Annotated[bool, typer.Option(help="Start each side once beforehand.")] = True,
) -> None:
    papers, mode = read_papers(pdfs or [], checks), Mode(**json.loads(TUNED.read_text()))
    # A start is timed with the models downloaded, and with the code that each side compiles already on disk.
    for server in (default_graph(), stock(CAPTIONER, mode)) if warm_up else ():
        with server:
            pass

    results: dict[str, Any] = {"peer": str(mode), "pdfs": [path.stem for path in pdfs or []], "runs": []}
    for number in range(rounds):
        sides: dict[str, Callable[[list[Paper]], Figures]] = {"ours": by_default, "vllm": partial(on_vllm, mode)}
        sides |= {"float32": in_float32} if number < float32_rounds else {}
        for side, run in sides.items():
            figures = {"side": side} | asdict(cpu_ceilings()) | run(papers)
            figures["floor"] = step_bytes(figures["stream prompt"]) / figures["bytes_a_second"] * 1000
            print(json.dumps(figures), flush=True)
            results["runs"].append(figures)
            report.RAW.write_text(json.dumps(results))
    report.write(results, Path("docs"))


if __name__ == "__main__":
    typer.run(main)
