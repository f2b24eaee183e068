"""A pipeline that captions and then embeds, as a job, against `triptych caption` with its slower model alone.

python -m benchmarks.pipeline_job [--rows 2000] [--vision SOURCE] [--embed SOURCE] [--random-weights]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq
import yaml
from PIL import Image

from benchmarks.jobs import TRIPTYCH, committed_rate
from triptych import File, Models

PROMPT = "Describe this image."
TOKENS = 32


async def caption_and_embed(models: Models, file: File) -> dict[str, object]:
    caption = await models["vision"].chat([file, PROMPT], detail="low", max_tokens=TOKENS, temperature=0)
    [vector] = await models["embed"].embed([caption])
    return {"caption": caption.strip(), "vector": vector}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--vision", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--embed", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--random-weights", action="store_true", help="for the vision model")
    options = parser.parse_args()
    vision = {"source": options.vision, "weights": "random" if options.random_weights else "checkpoint"}
    args = {
        "models": {"vision": vision, "embed": {"source": options.embed}},
        "pipelines": {"both": "benchmarks.pipeline_job:caption_and_embed"},
    }
    commands = {
        "caption": ["caption", "--prompt", PROMPT, "--detail", "low", "--max-tokens", str(TOKENS)],
        "pipeline": ["run", "both"],
    }
    rates: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        config = folder / "config.yaml"
        config.write_text(yaml.safe_dump({"applications": [{"import_path": "graphs.app:build", "args": args}]}))
        _write_images(folder / "images", options.rows)
        for turn in range(options.rounds):
            for name, command in commands.items():
                output = folder / f"{name}{turn}"
                paths = [str(folder / "images"), "--output", str(output), "--config", str(config)]
                subprocess.run([*TRIPTYCH, *command, *paths], check=True)
                rates[name].append(committed_rate(output))
                print(f"{name}: {rates[name][-1]:.3f} rows a second", flush=True)
        alone = pq.read_table(folder / "caption0/data").sort_by("source")["caption"].to_pylist()
        results = pq.read_table(folder / "pipeline0/data").sort_by("source")["result"].to_pylist()
    equal = sum(caption == json.loads(result)["caption"] for caption, result in zip(alone, results, strict=True))
    ratio = median(rates["pipeline"]) / median(rates["caption"])
    print(f"The pipeline has {ratio:.0%} of the caption job's rate. {equal} of {len(alone)} captions are equal.")


def _write_images(folder: Path, count: int) -> None:
    """Each differs from the rest, so that the cache saves nothing."""
    folder.mkdir()
    for seed in range(count):
        colours = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(colours).resize((640, 480)).save(folder / f"{seed:06}.jpg")


if __name__ == "__main__":
    main()
