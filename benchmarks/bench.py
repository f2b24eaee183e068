"""`make bench`: Triptych, vLLM and this machine's ceilings in one run, with one server up at a time."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from transformers import AutoConfig, AutoProcessor

from benchmarks import report
from benchmarks.ceilings import cpu_ceilings
from benchmarks.server import Server, default_graph, serving
from benchmarks.stock import CAPTIONER, PARSER, TUNED, Mode, stock
from benchmarks.workloads import (
    STREAM_TOKENS,
    Figures,
    Paper,
    chat,
    documents,
    first_answer,
    read_here,
    read_on_vllm,
    read_papers,
)
from triptych.runtime.devices.device import cpu_has_bfloat16


def in_floats() -> AbstractContextManager[Server]:
    """The default graph without int16: decoders in bfloat16, and encoders in the faster of that and float32."""
    models = yaml.safe_load(Path("serve_config.yaml").read_text())["applications"][0]["args"]["models"]
    dtypes = {"encoder": {"dtype": "bfloat16" if cpu_has_bfloat16() else "float32"}, "decoder": {"dtype": "bfloat16"}}
    return serving({"models": {name: models[name] | dtypes for name in ("vision", "parse")}})


def here(graph: Callable[[], AbstractContextManager[Server]], papers: list[Paper]) -> Figures:
    """Without papers, it only starts."""
    started = time.perf_counter()
    with graph() as server:
        figures = first_answer(server.url, "vision", started)
        if papers:
            figures |= chat(server.url, "vision") | documents(partial(read_here, server.url), papers)
    return figures


def on_vllm(mode: Mode, papers: list[Paper]) -> Figures:
    """The same. Its start is timed in eager mode, in which it starts sooner."""
    processor, started = AutoProcessor.from_pretrained(PARSER), time.perf_counter()
    with stock(CAPTIONER, replace(mode, eager=True)) as server:
        figures = first_answer(server.url, "stock", started)
    if papers:
        with stock(CAPTIONER, mode) as server:
            figures |= chat(server.url, "stock")
        with stock(PARSER, mode) as server:
            figures |= documents(partial(read_on_vllm, server.url, processor), papers)
    return figures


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
    float_rounds: Annotated[int, typer.Option(help="In how many rounds Triptych also runs without int16.")] = 1,
    warm_up: Annotated[bool, typer.Option(help="Start each side once beforehand.")] = True,
) -> None:
    papers, mode = read_papers(pdfs or [], checks), Mode(**json.loads(TUNED.read_text()))
    sides = {"ours": partial(here, default_graph), "vllm": partial(on_vllm, mode)}
    sides |= {"floats": partial(here, in_floats)} if float_rounds else {}
    # A start is timed with the models downloaded, and with the code that each side compiles already on disk.
    for run in sides.values() if warm_up else ():
        run([])

    results: dict[str, Any] = {"peer": str(mode), "pdfs": [path.stem for path in pdfs or []], "runs": []}
    for number in range(rounds):
        for side, run in sides.items():
            if side == "floats" and number >= float_rounds:
                continue
            figures = {"side": side} | asdict(cpu_ceilings()) | run(papers)
            figures["floor"] = step_bytes(figures["stream prompt"]) / figures["bytes_a_second"] * 1000
            print(json.dumps(figures), flush=True)
            results["runs"].append(figures)
            report.RAW.write_text(json.dumps(results))
            assert len({(run["stream prompt"], run["captions prompt"]) for run in results["runs"]}) == 1
    report.write(results, Path("docs"))


if __name__ == "__main__":
    typer.run(main)
