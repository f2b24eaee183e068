"""What ten minutes of 1080p add to the peak memory of a served model."""

import threading

import numpy as np
import typer

from benchmarks.client import ask_all, video_part
from benchmarks.server import serving
from benchmarks.videos import new_video


def main(source: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", seconds: int = 600) -> None:
    video = new_video(np.random.default_rng(0), seconds, (1920, 1080))
    with serving({"models": {"vision": {"source": source}}, "limits": {"max_body_bytes": 2 * len(video)}}) as server:
        ask_all(server.url, "vision", ["Hello"], 2)
        samples, done = [server.memory()], threading.Event()

        def watch() -> None:
            while not done.wait(0.5):
                samples.append(server.memory())

        threading.Thread(target=watch, daemon=True).start()
        (trace,) = ask_all(server.url, "vision", [[video_part(video), {"type": "text", "text": "Describe it."}]], 8)
        done.set()
    print(f"{len(video) / 1e6:.0f} MB, {trace.prompt_tokens} prompt tokens, {trace.first_token:.0f} s")
    print(f"{samples[0] / 1e9:.2f} GB before, and {(max(samples) - samples[0]) / 1e9:.2f} GB more at the peak")


if __name__ == "__main__":
    typer.run(main)
