"""How a caption job's time and memory grow with its items, on a tiny model with random weights."""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import typer

from benchmarks import keye_model
from benchmarks.client import new_images
from benchmarks.jobs import TRIPTYCH, write_config
from benchmarks.server import tree_memory

DECODER = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def write_tiny_config(scratch: Path) -> Path:
    source = scratch / "model"
    source.mkdir()
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    keye_model.write_config(source, "Keye", 1, tower=tower, **DECODER)
    return write_config(scratch / "config.yaml", tiny={"source": str(source), "weights": "random"})


def main(counts: str = "10000,100000") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = write_tiny_config(Path(scratch))
        for count in map(int, counts.split(",")):
            inputs = Path(scratch, f"in-{count}")
            inputs.mkdir()
            for n, image in enumerate(new_images(np.random.default_rng(0), count, (28, 28))):
                image.save(inputs / f"{n}.png")
            command = [*TRIPTYCH, "caption", inputs, "--output", f"{inputs}-out", "--config", config, "--max-tokens", 2]
            start = time.monotonic()
            process = psutil.Popen(list(map(str, command)))
            peak = 0
            while process.poll() is None:
                time.sleep(2)
                peak = max(peak, tree_memory(process))
            assert process.returncode == 0
            print(f"{count:,} items: {time.monotonic() - start:.0f} s, {peak / 1e9:.2f} GB at the peak", flush=True)


if __name__ == "__main__":
    typer.run(main)
