"""Peak memory for a PDF of 100 pages, and then of 1,000, with chunks: python -m benchmarks.parse_memory

The route has a small model with random weights, on the CPU. With --mode text, no page goes to it. `triptych parse`
always runs in that mode here.
"""

import base64
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import typer

from benchmarks import pdfs
from benchmarks.parse_model import write_config
from benchmarks.server import Server, serving, tree_memory

DECODER = {"vocab_size": 512, "d_model": 64, "decoder_layers": 2, "decoder_ffn_dim": 64, "decoder_attention_heads": 2}
_CHUNK_TOKENS = 512


def on_route(server: Server, file: Path, mode: str) -> tuple[int, int]:
    """The number of chunks, and the peak in bytes. The request also asks for the whole document."""
    document = {"document_url": f"data:application/pdf;base64,{base64.b64encode(file.read_bytes()).decode()}"}
    body = {"model": "parse", "document": document, "stream": True, "mode": mode, "max_tokens": 8}
    body |= {"ignore_eos": True, "chunking": {"max_tokens": _CHUNK_TOKENS}, "include_document": True}
    peak = 0
    chunks = 0
    with httpx.stream("POST", f"{server.url}/v1/ocr", json=body, timeout=3600, trust_env=False) as response:
        response.raise_for_status()
        for reply in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
            chunks += len(reply.get("chunks", ()))
            if not reply["pages"] or reply["pages"][0]["index"] % 20 == 0:
                peak = max(peak, server.memory())
    return chunks, peak


def in_command(file: Path) -> tuple[int, int]:
    options = ["--mode", "text", "--chunk-tokens", str(_CHUNK_TOKENS)]
    output = file.with_suffix(".jsonl")
    peak = 0
    with output.open("wb") as stdout:
        process = psutil.Popen([sys.executable, "-m", "graphs.cli", "parse", str(file), *options], stdout=stdout)
        while process.poll() is None:
            peak = max(peak, tree_memory(process))
            time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "triptych parse")
    return len(output.read_bytes().splitlines()), peak


def show(way: str, file: Path, chunks: int, peak: int) -> None:
    print(f"{way}, {file.stem} A4 pages, {chunks} chunks: at most {peak / 1e6:.0f} MB", flush=True)


def main(mode: str = "model") -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = []
        for count in (100, 1000):
            files.append(Path(folder, f"{count}.pdf"))
            files[-1].write_bytes(pdfs.pdf([pdfs.text(pdfs.prose(count + page)) for page in range(count)]))
            show("triptych parse", files[-1], *in_command(files[-1]))
        source = write_config(Path(folder), DECODER, "vit_small_patch16_224", (96, 64), 256)
        with serving({"models": {"parse": {"source": str(source), "weights": "random"}}}) as server:
            for file in files:
                show("/v1/ocr", file, *on_route(server, file, mode))


if __name__ == "__main__":
    typer.run(main)
