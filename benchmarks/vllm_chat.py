"""Our graph on vLLM against vLLM's own server, on this machine's CPU, in alternating rounds. It needs a CPU build."""

from collections import defaultdict
from statistics import median

import numpy as np
import typer

from benchmarks.client import ask_all, image_part, makespan, new_images
from benchmarks.server import serving, stock_vllm
from benchmarks.stock import AS_DETAIL, CAPTIONER, QUESTION, SIZE, Mode, all_cores
from benchmarks.workloads import CAPTION_TOKENS, CAPTIONS
from triptych.runtime.devices.device import cpu_has_bfloat16


def main(details: str = "auto,low", rounds: int = 3, eager: bool = False) -> None:
    random, dtype = np.random.default_rng(0), "bfloat16" if cpu_has_bfloat16() else "float32"
    model = {"source": CAPTIONER, "engine": "vllm", "dtype": dtype, "decoder": {"vllm": {"enforce_eager": eager}}}
    seen: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    with (
        stock_vllm(CAPTIONER, *Mode(dtype, eager).options, env=all_cores()) as stock,
        serving({"models": {"ours": model}}) as ours,
    ):
        for detail in details.split(","):
            # The first round is short, and only warms both up.
            for count in (2, *[CAPTIONS] * rounds):
                contents = [[image_part(image, detail), QUESTION] for image in new_images(random, count, SIZE)]
                theirs = ask_all(stock.url, "stock", contents, CAPTION_TOKENS, mm_processor_kwargs=AS_DETAIL[detail])
                mine = ask_all(ours.url, "ours", contents, CAPTION_TOKENS)
                assert mine[0].prompt_tokens == theirs[0].prompt_tokens
                print(
                    f"{detail}, {mine[0].prompt_tokens} prompt tokens: {makespan(mine):.1f} s, {makespan(theirs):.1f} s"
                )
                if count == CAPTIONS:
                    seen[detail, "ours"].append(makespan(mine))
                    seen[detail, "stock"].append(makespan(theirs))
    for detail in details.split(","):
        mine_s, theirs_s = median(seen[detail, "ours"]), median(seen[detail, "stock"])
        print(f"{detail}, {dtype}: {mine_s:.1f} s against {theirs_s:.1f} s, {theirs_s / mine_s:.0%} of its throughput")


if __name__ == "__main__":
    typer.run(main)
