"""The table and plot of `make bench-gpu`. Run this module to write them again from the last run's figures."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_sides import VLLM
from benchmarks.report import plot_ratios

RAW = Path(".bench-gpu.json")
_SIDES = {
    "native": "Triptych",
    "split": "Triptych, split",
    "generic": "Triptych, generic",
    "fp8": "Triptych in FP8",
    "fp8-matmuls": "In FP8 but for the KV cache",
    "fp8-decoder": "With only the decoder in FP8",
    "on-vllm": "Triptych on `engine: vllm`",
}


class Row(NamedTuple):
    work: str
    unit: str

    def ratio(self, ours: float, peer: float) -> float:
        return ours / peer if self.unit == "requests a second" else peer / ours


ROWS = {
    "images": Row("256 images at once, 128 tokens out", "requests a second"),
    "albums": Row("32 requests of 8 images, 64 out", "requests a second"),
    "short": Row("1,000 prompts of 60 tokens, 16 out", "requests a second"),
    "texts": Row("64 prompts of 1,000 tokens, 256 out", "requests a second"),
    "stream": Row("One stream of text", "ms a token"),
    "image": Row("One image", "ms to the first token"),
    "arriving": Row("10 images a second beside 8 streams: the images", "ms to the first token"),
    "beside": Row("The same: the streams", "ms a token"),
    "goodput": Row("The 2B model, within limits on latency", "requests a second"),
}


def write(results: dict[str, Any], docs: Path) -> None:
    peer = results["sides"][VLLM]
    ours = {side: figures for side, figures in results["sides"].items() if side != VLLM}
    rows = {key: row for key, row in ROWS.items() if key in peer}
    table = [["Work", "vLLM", *map(_SIDES.get, ours)], ["---"] * (len(ours) + 2)]
    for key, row in rows.items():
        cells = [
            f"{own[key]:.3g} ({row.ratio(own[key], peer[key]):.2f}x)" if key in own else "" for own in ours.values()
        ]
        table.append([f"{row.work}: {row.unit}", f"{peer[key]:.3g}", *cells])
    text = (
        f"One {results['gpu']}, on which a large matmul reached {results['flops'] / 1e12:.0f} TFLOP/s, and a copy "
        f"{results['bytes_a_second'] / 1e12:.2f} TB/s. Rounds: {results['rounds']}.\n\n"
        + "".join(f"| {' | '.join(row)} |\n" for row in table)
        + "\n![Triptych's ratios above](gpu.png)"
    )
    page = docs / "performance.md"
    page.write_text(re.sub(r"(?s)(<!-- bench-gpu -->).*(<!-- /bench-gpu -->)", rf"\1\n{text}\n\2", page.read_text()))
    ratios = [row.ratio(ours["native"][key], peer[key]) for key, row in rows.items()]
    plot_ratios([row.work for row in rows.values()], {_SIDES["native"]: ratios}, docs / "gpu.png")


if __name__ == "__main__":
    write(json.loads(RAW.read_text()), Path("docs"))
