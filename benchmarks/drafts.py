"""granite-docling's decoder on the native engine, a page at a time, with drafts and without, in turn."""

import asyncio
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import typer

from triptych.devices.device import claim
from triptych.documents.source import PageSource
from triptych.engines.choice import open_engine
from triptych.families import open_family
from triptych.model import Model
from triptych.settings import Limits, ModelSettings
from triptych.stages.decoder import Decoder
from triptych.stages.encoder import Encoder
from triptych.stages.media import Media
from triptych.types import Document, Embeddings, Medium, PageOf, PageOptions, Reading

SOURCE = "ibm-granite/granite-docling-258M"


async def timed(decoder: Decoder, medium: Medium, rows: Embeddings, most: int | None) -> tuple[Reading, int, float]:
    """With its steps and seconds. The prompt goes into the prefix cache first, so that only decoding is timed."""
    await decoder.pages.read(medium, [rows], PageOptions(1))
    steps, start = decoder.stats()["steps"], time.perf_counter()
    reading = await decoder.pages.read(medium, [rows], PageOptions(most))
    return reading, decoder.stats()["steps"] - steps, time.perf_counter() - start


def with_layer(medium: Medium, layer: str) -> Medium:
    own = medium.page.text
    lying = " ".join(word[::-1] if i % 3 == 0 else word for i, word in enumerate(own.split()))
    return replace(medium, page=replace(medium.page, text={"own": own, "none": "", "lying": lying}[layer]))


async def measure(pages: dict[str, PageOf], dtype: str, layers: list[str], most: int | None) -> None:
    settings = [ModelSettings(source=SOURCE, dtype=dtype, decoder={"drafters": names}) for names in ([], ["text"])]
    families, folder = [open_family(Model.resolve("parse", s)) for s in settings], Path(tempfile.gettempdir())
    media = Media(families[0].model, Limits(), PageSource(Limits(), 1))
    encoder = Encoder(families[0], claim("encoder", "auto", 0, folder))
    plain, drafting = (Decoder(family, open_engine(family, 0, folder, lambda _: None)) for family in families)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, page in pages.items():
        medium, pieces = media.prepare(families[0].model.blob(page, "high"))
        rows = await encoder.encode(pieces)
        expected, _, slow = await timed(plain, medium, rows, most)
        for layer in layers:
            reading, steps, fast = await timed(drafting, with_layer(medium, layer), rows, most)
            totals[layer].update(tokens=reading.tokens, steps=steps, fast=fast, plain=expected.tokens, slow=slow)
            text = "the same text" if reading.text == expected.text else "another text"
            print(f"{name}, {layer}: {text}, {reading.tokens} tokens, {steps} steps, {fast:.1f} s against {slow:.1f} s")
    for layer, total in totals.items():
        fast, slow = total["fast"] / total["tokens"] * 1000, total["slow"] / total["plain"] * 1000
        print(f"{layer}: {total['tokens'] / total['steps']:.2f} tokens a step", end="; ")
        print(f"{fast:.1f} ms a token against {slow:.1f}, {slow / fast:.2f}x as fast")


def main(pages: list[str], dtype: str = "auto", layers: str = "own", max_tokens: int | None = None) -> None:
    """PAGES are PDFs or images, as PATH or PATH#INDEX. --layers may list own, none and lying."""
    opened = {}
    for page in pages:
        path, _, index = page.partition("#")
        data = Path(path).read_bytes()
        opened[Path(page).name] = PageOf(Document(path, len(data), data), int(index or 0), 0)
    asyncio.run(measure(opened, dtype, layers.split(","), max_tokens))


if __name__ == "__main__":
    typer.run(main)
