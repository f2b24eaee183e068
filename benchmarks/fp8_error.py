"""What FP8 changes in published models' answers. A CPU emulates FP8's rounding, so this needs no GPU.

python -m benchmarks.fp8_error [PHOTO... | PDF... --checks CHECKS.jsonl]
"""

import asyncio
from contextlib import closing
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import agreement
from benchmarks.checks import passes
from benchmarks.stock import CAPTIONER, PARSER
from benchmarks.workloads import PAGE_TOKENS, read_papers
from triptych.chat.prompts import PromptBuilder
from triptych.documents.layout import lay_out
from triptych.documents.reader import PageReader
from triptych.documents.types import PageOptions, PagePlan, Reading
from triptych.documents.writer import PageWriter, WriterOptions
from triptych.models.family import Family
from triptych.types import ChatOptions, Document, Embeddings, MediaInfo, Message, PageRef

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Explain what an invoice is to a child.",
    "Give me a recipe for pancakes.",
)
_FP8 = {"quantization": "fp8"}
# Each has a model's keys.
SETTINGS: dict[str, dict[str, Any]] = {
    "bfloat16": {"decoder": {"dtype": "bfloat16"}},
    "quantization": {"decoder": _FP8},
    "kv_cache_dtype": {"decoder": {"kv_cache_dtype": "fp8"}},
    "both": {"decoder": _FP8 | {"kv_cache_dtype": "fp8"}},
    "encoder": {"encoder": _FP8},
    "encoder+decoder": {"encoder": _FP8, "decoder": _FP8},
}


async def compare_tokens(source: str, photos: list[Path], names: list[str]) -> None:
    """Each setting continues every prefix of the float32 answers by one token."""
    family = agreement.load_family(source)
    stops = family.processor.vocabulary.stop_token_ids if photos else frozenset()
    questions = await _questions(family, photos)
    with closing(agreement.load_engine(family)) as engine:
        answers = await agreement.greedy_answers(engine, questions, stops)
    for name in names:
        family = agreement.load_family(source, **SETTINGS[name])
        asked = await _questions(family, photos) if "encoder" in SETTINGS[name] else questions
        with closing(agreement.load_engine(family)) as engine:
            kept = await agreement.kept_tokens(engine, asked, answers)
        print(f"{name}: {kept} of {sum(map(len, answers))} tokens are those of float32", flush=True)


async def _questions(family: Family, photos: list[Path]) -> list[agreement.Question]:
    if photos:
        images = [path.read_bytes() for path in photos]
        return await agreement.about_images(family, agreement.load_encoder(family), images, "low")
    builder = PromptBuilder(family.processor)
    return [agreement.Question(builder.build([Message("user", (text,))], ChatOptions())) for text in QUESTIONS]


async def _encode_pages(
    family: Family, pdfs: list[Path], checks_file: Path | None
) -> list[tuple[MediaInfo, Embeddings, list[Any]]]:
    media = agreement.load_media(family)
    encoder = agreement.load_encoder(family)
    pages = []
    for path, paper in zip(pdfs, read_papers(pdfs, checks_file), strict=True):
        document = Document(str(path), len(paper.data), paper.data)
        for index, checks in enumerate(paper.checks):
            info, pieces = media.prepare(family.model.media_source(PageRef(document, index, 0), "high"))
            if pieces:
                pages.append((info, await encoder.encode(pieces), checks))
    return pages


async def compare_pages(source: str, pdfs: list[Path], checks_file: Path | None, names: list[str]) -> None:
    """Each setting reads each page as `mode: model` does."""
    family = agreement.load_family(source)
    media = agreement.load_media(family)
    float32_pages = await _encode_pages(family, pdfs, checks_file)
    options = PageOptions(PAGE_TOKENS)
    first: tuple[list[bool], list[str]] | None = None
    for name in ("float32", *names):
        keys = SETTINGS.get(name, {})
        family = agreement.load_family(source, **keys)
        pages = await _encode_pages(family, pdfs, checks_file) if "encoder" in keys else float32_pages
        with closing(agreement.load_engine(family)) as engine:
            reader = PageReader(family.processor, media.dialect, engine)
            outputs = await asyncio.gather(*(reader.read(info, [rows], options) for info, rows, _ in pages))
        results = []
        words = []
        for (info, _, checks), output in zip(pages, outputs, strict=True):
            page = lay_out(0, PagePlan(is_scan=True), (Reading(info.page, output),), media.dialect, "model")
            markdown = PageWriter(WriterOptions()).write(page)["markdown"]
            results += [passes(check, markdown) for check in checks]
            words += markdown.split()
        first = first or (results, words)
        lost = sum(before and not now for before, now in zip(first[0], results, strict=True))
        kept = sum(match.size for match in SequenceMatcher(None, first[1], words, False).get_matching_blocks())
        print(f"{name}: {sum(results)} of {len(results)} checks, {lost} lost;", end=" ")
        print(f"{kept} of float32's {len(first[1])} words; tokens {[each.tokens for each in outputs]}", flush=True)


def main(
    files: Annotated[list[Path] | None, typer.Argument(help="Photos, or PDFs. Without any, it asks in text.")] = None,
    checks: Annotated[Path | None, typer.Option(help="Checks on the PDFs, as olmOCR-bench's JSON lines.")] = None,
    source: str = "",
    settings: str = ",".join(SETTINGS),
) -> None:
    names = settings.split(",")
    if unknown := set(names) - SETTINGS.keys():
        raise typer.BadParameter(f"--settings takes {', '.join(SETTINGS)}, and not {', '.join(sorted(unknown))}")
    if files and files[0].suffix == ".pdf":
        asyncio.run(compare_pages(source or PARSER, files, checks, names))
    else:
        names = [name for name in names if files or "encoder" not in SETTINGS[name]]
        asyncio.run(compare_tokens(source or (CAPTIONER if files else TEXT_MODEL), files or [], names))


if __name__ == "__main__":
    typer.run(main)
