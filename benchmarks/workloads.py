"""The CPU benchmark's work, as each side is given it. Each function returns figures by name."""

import io
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
import pypdfium2
from docling_core.types.doc import DoclingDocument
from docling_core.types.doc.document import DocTagsDocument
from PIL import Image

from benchmarks import pdfs
from benchmarks.checks import passes
from benchmarks.client import ask_all, image_part, makespan, new_images, ocr
from benchmarks.stock import AS_DETAIL, QUESTION, SIZE
from triptych.models.idefics3.doctags import DOCTAGS, INSTRUCTION
from triptych.models.idefics3.doctags_repair import repaired

STREAMS, STREAM_TOKENS, CAPTIONS, CAPTION_TOKENS, PAGE_TOKENS = 3, 128, 16, 48, 2048
Figures = dict[str, Any]
# PDFium is not safe in threads.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class Paper:
    """A PDF, and for each of its pages the checks on it."""

    data: bytes
    checks: list[list[dict[str, Any]]]

    def pictures(self, dpi: int) -> list[Image.Image]:
        return [page.render(dpi / 72).to_pil().convert("RGB") for page in pypdfium2.PdfDocument(self.data)]

    def scanned(self) -> "Paper":
        """Its pages as grey JPEGs of 200 dpi, with no text layer."""
        (first, *rest), file = (picture.convert("L") for picture in self.pictures(200)), io.BytesIO()
        first.save(file, "PDF", save_all=True, append_images=rest, resolution=200, quality=85)
        return Paper(file.getvalue(), self.checks)


def read_papers(paths: list[Path], checks: Path | None) -> list[Paper]:
    """Without any paths, two generated pages of prose, which flatter drafts."""
    if not paths:
        pages = [pdfs.prose(seed, lines=24) for seed in range(2)]
        lines = [[{"type": "present", "text": line} for line in page[::6]] for page in pages]
        return [Paper(pdfs.pdf([pdfs.text(page) for page in pages]), lines)]
    rows = [json.loads(line) for line in checks.read_text().splitlines()] if checks else []
    papers = []
    for path in paths:
        own = [row for row in rows if Path(row.get("file") or row["pdf"]).name == path.name]
        for row in own:
            passes(row, "")  # An unknown type of check should fail now, not after the run.
        numbers = range(1, len(pypdfium2.PdfDocument(path)) + 1)
        papers.append(Paper(path.read_bytes(), [[row for row in own if row.get("page") == n] for n in numbers]))
    return papers


def _ask(url: str, model: str, random: np.random.Generator, count: int, detail: str, tokens: int) -> Any:
    contents = [[image_part(image, detail), QUESTION] for image in new_images(random, count, SIZE)]
    more = {"mm_processor_kwargs": AS_DETAIL[detail]} if model == "stock" else {}
    return ask_all(url, model, contents, tokens, **more)


def first_answer(url: str, model: str, started: float) -> Figures:
    """`started` is when the server was."""
    return {"start": _ask(url, model, np.random.default_rng(1), 1, "low", 8)[0].arrivals[-1][0] - started}


def chat(url: str, model: str) -> Figures:
    """The same pictures go to each server, to which they are new."""
    ask = partial(_ask, url, model, np.random.default_rng(0))
    ask(2, "low", 8)
    streams = [ask(1, "low", STREAM_TOKENS)[0] for _ in range(STREAMS)]
    captions = ask(CAPTIONS, "auto", CAPTION_TOKENS)
    figures = {"stream": median(stream.seconds_a_token() for stream in streams) * 1000, "captions": makespan(captions)}
    return figures | {"stream prompt": streams[0].prompt_tokens, "captions prompt": captions[0].prompt_tokens}


def documents(read: Callable[[Paper], list[tuple[str, int]]], papers: list[Paper]) -> Figures:
    """All papers are sent at once. `read` gives each page's Markdown and tokens."""
    read(Paper(pdfs.pdf([pdfs.text(pdfs.prose(99, lines=3), top=60)], (600, 100)), [[]]))
    figures: Figures = {}
    for name, given in (("digital", papers), ("scans", [paper.scanned() for paper in papers])):
        with ThreadPoolExecutor(len(given)) as threads:
            start = time.perf_counter()
            pages = [page for each in threads.map(read, given) for page in each]
            figures[name] = (time.perf_counter() - start) / len(pages)
        checks = (each for paper in given for each in paper.checks)
        figures[f"{name} tokens"] = [tokens for _, tokens in pages]
        figures[f"{name} checks"] = [passes(c, text) for (text, _), own in zip(pages, checks, strict=True) for c in own]
    return figures


def read_here(url: str, paper: Paper) -> list[tuple[str, int]]:
    return [(page["markdown"], page["tokens"]) for page in ocr(url, paper.data, max_tokens=PAGE_TOKENS, mode="model")]


def read_on_vllm(url: str, processor: Any, paper: Paper) -> list[tuple[str, int]]:
    """The client draws each page, and docling-core turns the answer into Markdown, after the repair that ours get."""

    def read(picture: Image.Image) -> tuple[str, int]:
        content = [image_part(picture, "high"), {"type": "text", "text": INSTRUCTION}]
        body = {"model": "stock", "messages": [{"role": "user", "content": content}], "skip_special_tokens": False}
        body |= {"temperature": 0, "max_tokens": PAGE_TOKENS}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=3600, trust_env=False)
        assert reply.is_success, reply.text
        usage, tags = reply.json()["usage"], reply.json()["choices"][0]["message"]["content"]
        # The tiles are those of the checkpoint's own processor, which Triptych uses.
        tiles = processor.image_processor.get_number_of_image_patches(picture.height, picture.width, {})[0]
        assert usage["prompt_tokens"] * 0.8 < tiles * processor.image_seq_len < usage["prompt_tokens"]
        pages = DocTagsDocument.from_doctags_and_image_pairs([repaired(tags)], [picture])
        markdown = DoclingDocument.load_from_doctags(pages).export_to_markdown(escape_html=False)
        return markdown, usage["completion_tokens"]

    with _DRAWING:
        pictures = paper.pictures(DOCTAGS.dpi)
    with ThreadPoolExecutor(len(pictures)) as threads:
        return list(threads.map(read, pictures))
