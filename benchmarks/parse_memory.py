"""The graph's peak memory while it parses 100 pages, and then 1,000, with a small seeded model on the CPU.

Each request also asks for chunks and the whole document. With --mode text, no page goes to the model.
"""

import base64
import json
import tempfile
from pathlib import Path

import httpx
import typer

from benchmarks import pdfs
from benchmarks.parse_model import write_config
from benchmarks.server import serving

DECODER = {"vocab_size": 512, "d_model": 64, "decoder_layers": 2, "decoder_ffn_dim": 64, "decoder_attention_heads": 2}


def main(mode: str = "model") -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = write_config(Path(folder), DECODER, "vit_small_patch16_224", (96, 64), 256)
        with serving({"models": {"parse": {"source": str(source), "weights": "random"}}}) as server:
            for count in (100, 1000):
                data = pdfs.pdf([pdfs.text(pdfs.prose(count + page)) for page in range(count)])
                document = {"document_url": f"data:application/pdf;base64,{base64.b64encode(data).decode()}"}
                body = {"model": "parse", "document": document, "stream": True, "mode": mode, "max_tokens": 8}
                body |= {"ignore_eos": True, "chunking": {"max_tokens": 512}, "include_document": True}
                peak = chunks = 0
                with httpx.stream("POST", f"{server.url}/v1/ocr", json=body, timeout=3600, trust_env=False) as response:
                    for reply in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
                        chunks += len(reply.get("chunks", ()))
                        if not reply["pages"] or reply["pages"][0]["index"] % 20 == 0:
                            peak = max(peak, server.memory())
                print(f"{count} A4 pages, {chunks} chunks: at most {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    typer.run(main)
