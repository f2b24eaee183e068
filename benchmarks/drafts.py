"""granite-docling's decoder on the native engine, a page at a time, with drafts and without, in turn."""

import asyncio
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import typer

from triptych.chat.decoder import Decoder
from triptych.chat.encoder import Encoder
from triptych.chat.processor import MediaProcessor
from triptych.documents.calls import ReadPage
from triptych.documents.types import PageOptions, ParserOutput
from triptych.engines.choice import open_engine
from triptych.graph.calls import Ref
from triptych.kinds import resolve_model
from triptych.media.pages.source import PageSource
from triptych.models.family import Family
from triptych.runtime.devices.device import claim
from triptych.settings import Limits, ModelSettings
from triptych.types import Document, Embeddings, MediaInfo, PageRef

SOURCE = "ibm-granite/granite-docling-258M"


async def timed(
    decoder: Decoder, media_info: MediaInfo, rows: Embeddings, most: int | None
) -> tuple[ParserOutput, int, float]:
    """With its steps and seconds. The prompt goes into the prefix cache first, so that only decoding is timed."""
    await ReadPage(media_info, Ref(rows), PageOptions(1)).run(decoder)
    steps, start = decoder.stats()["steps"], time.perf_counter()
    reading = await ReadPage(media_info, Ref(rows), PageOptions(most)).run(decoder)
    return reading, decoder.stats()["steps"] - steps, time.perf_counter() - start


def with_layer(media_info: MediaInfo, layer: str) -> MediaInfo:
    own = media_info.page.text
    lying = " ".join(word[::-1] if i % 3 == 0 else word for i, word in enumerate(own.split()))
    return replace(media_info, page=replace(media_info.page, text={"own": own, "none": "", "lying": lying}[layer]))


async def measure(pages: dict[str, PageRef], dtype: str, layers: list[str], most: int | None) -> None:
    settings = [ModelSettings(source=SOURCE, dtype=dtype, decoder={"drafters": names}) for names in ([], ["text"])]
    families, folder = [Family(resolve_model("parse", s).model) for s in settings], Path(tempfile.gettempdir())
    media = MediaProcessor(families[0].model, Limits(), PageSource(Limits(), 1))
    encoder = Encoder(families[0], claim("encoder", "auto", 0, folder))
    plain, drafting = (Decoder(family.processor, open_engine(family, 0, folder, lambda _: None)) for family in families)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, page in pages.items():
        media_info, pieces = media.prepare(families[0].model.media_source(page, "high"))
        rows = await encoder.encode(pieces)
        expected, _, slow = await timed(plain, media_info, rows, most)
        for layer in layers:
            reading, steps, fast = await timed(drafting, with_layer(media_info, layer), rows, most)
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
        opened[Path(page).name] = PageRef(Document(path, len(data), data), int(index or 0), 0)
    asyncio.run(measure(opened, dtype, layers.split(","), max_tokens))


if __name__ == "__main__":
    typer.run(main)
