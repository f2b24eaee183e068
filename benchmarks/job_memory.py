"""Whether a caption job's memory grows with its rows: text-only rows of a CSV, on a tiny model with random weights."""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import typer

from benchmarks.job_scale import write_tiny_config
from benchmarks.jobs import TRIPTYCH
from benchmarks.server import tree_memory

_SAMPLE_SECONDS = 3


def measure(label: str, command: list[object], output: Path) -> None:
    """Prints the driver's and the whole process tree's peak memory, and their peaks in each quarter of the rows."""
    start = time.monotonic()
    process = psutil.Popen(list(map(str, command)))
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error):
            samples.append((_rows(output), process.memory_info().rss, tree_memory(process)))
        time.sleep(_SAMPLE_SECONDS)
    assert process.returncode == 0
    total = _rows(output)
    print(f"{label}: {total:,} rows in {time.monotonic() - start:.0f} s", flush=True)
    for name, position in (("driver", 1), ("all processes", 2)):
        peaks = [0.0] * 4
        for sample in samples:
            quarter = min(4 * sample[0] // total, 3)
            peaks[quarter] = max(peaks[quarter], sample[position] / 1e6)
        print(f"  {name}: {max(peaks):.0f} MB; by quarter {', '.join(f'{peak:.0f}' for peak in peaks)}", flush=True)


def _rows(output: Path) -> int:
    summary = output / "job.json"
    return json.loads(summary.read_text())["counts"]["rows"] if summary.exists() else 0


def main(sizes: str = "10000:1000,1000000:1000,30000:30000") -> None:
    """Each of `sizes` is the manifest's rows, and how many of their prompts are distinct."""
    with tempfile.TemporaryDirectory() as scratch:
        config = write_tiny_config(Path(scratch))
        for size in sizes.split(","):
            rows, distinct = map(int, size.split(":"))
            manifest = Path(scratch, f"{rows}-{distinct}.csv")
            with manifest.open("w") as file:
                file.write("id,topic\n")
                file.writelines(f"{n:08},{n % distinct}\n" for n in range(rows))
            output = manifest.with_suffix("")
            command = [*TRIPTYCH, "caption", manifest, "--output", output, "--config", config]
            command += ["--prompt", "About {topic}", "--max-tokens", 1]
            measure(f"{distinct:,} distinct", command, output)
            measure("Resumed, with a JSONL export", [*command, "--export", "jsonl"], output)


if __name__ == "__main__":
    typer.run(main)
