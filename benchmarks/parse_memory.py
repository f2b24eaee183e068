"""The graph's peak memory while it parses 100 pages, and then 1,000, with a small seeded model on the CPU."""

import tempfile
from pathlib import Path

import typer

from benchmarks import pdfs
from benchmarks.client import ocr
from benchmarks.parse_model import write_config
from benchmarks.server import serving

DECODER = {"vocab_size": 512, "d_model": 64, "decoder_layers": 2, "decoder_ffn_dim": 64, "decoder_attention_heads": 2}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = write_config(Path(folder), DECODER, "vit_small_patch16_224", (96, 64), 256)
        with serving({"models": {"parse": {"source": str(source), "weights": "random"}}}) as server:
            for count in (100, 1000):
                data = pdfs.pdf([pdfs.text(pdfs.prose(count + page)) for page in range(count)])
                pages = ocr(server.url, data, max_tokens=8, ignore_eos=True, mode="model")
                peak = max(server.memory() for page in pages if page["index"] % 20 == 0)
                print(f"{count} A4 pages: at most {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    typer.run(main)
