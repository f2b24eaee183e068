"""Which dialect a model has, and where its prompt comes from."""

import re
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from triptych.documents.dialects.dialect import ChatDialect, PageDialect, RegionDialect
from triptych.documents.dialects.vendors import DIALECTS
from triptych.errors import LoadError
from triptych.settings import ModelSettings

# These parsers share an architecture with other models, so the last part of `source` tells them apart.
_BY_NAME = {
    r"mineru-?2[._]5": "mineru",
    r"olmocr-2\b": "olmocr",
    r"chandra(-ocr)?-2\b": "chandra",
    r"lightonocr-3\b": "lightonocr-3",
    r"lightonocr(-[12]b?\b|$)": "lightonocr-2",
    # A remote model has no architecture to go by.
    r"paddleocr-vl": "paddleocr-vl",
    r"glm-ocr": "glm-ocr",
    r"deepseek-ocr": "deepseek-ocr",
    r"dots[.-]m?ocr": "dots-ocr",
}
# By the start of an architecture's name.
_BY_ARCHITECTURE = {
    "paddleocrvl": "paddleocr-vl",
    "glmocr": "glm-ocr",
    "deepseekocr": "deepseek-ocr",
    "dotsocr": "dots-ocr",
    "lightonocr": "lightonocr-2",
}
# A long prompt is its vendor's work, so it is read from a package. Each row has the package and the prompt's name.
_PROMPTS = {
    "olmocr": ("olmocr", "olmocr.prompts:build_no_anchoring_v4_yaml_prompt"),
    # docling has Chandra's prompt too, but with other spacing than the model was trained on.
    "chandra": ("chandra-ocr", "chandra.prompts:OCR_LAYOUT_PROMPT"),
    "dots-ocr": ("docling-slim", "docling.datamodel.vlm_prompts:DOTS_LAYOUT_PROMPT"),
}
# Without this, a server that is set up as dots.ocr's vendor advises puts a newline after the image.
_DOTS_IMAGE = "<|img|><|imgpad|><|endofimg|>"


def dialect_name(settings: ModelSettings, config: dict[str, Any]) -> str | None:
    """`config` is the checkpoint's config.json. The result is None for a model without a `ChatDialect`."""
    if settings.dialect:
        return settings.dialect
    source = settings.source.rstrip("/").rpartition("/")[2].lower()
    architectures = [str(each).lower() for each in config.get("architectures") or ()]
    names = [name for pattern, name in _BY_NAME.items() if re.search(pattern, source)]
    names += [name for start, name in _BY_ARCHITECTURE.items() if any(each.startswith(start) for each in architectures)]
    if names:
        return names[0]
    return "markdown" if settings.page_prompt else None


def needs_layout(settings: ModelSettings, config: dict[str, Any]) -> bool:
    """Whether the model has a `layout` stage, by its settings or by its dialect."""
    dialect = DIALECTS.get(dialect_name(settings, config) or "")
    return settings.layout is not None or (isinstance(dialect, RegionDialect) and dialect.select is not None)


def load_dialect(settings: ModelSettings, config: dict[str, Any]) -> ChatDialect | None:
    """A missing prompt fails the load only if the config names the dialect, since the model may be meant for chat."""
    dialect = DIALECTS.get(dialect_name(settings, config) or "")
    if isinstance(dialect, RegionDialect) and settings.page_prompt:
        raise LoadError(f"the dialect {dialect.name} has a prompt for each kind of region, so leave out page_prompt")
    if not isinstance(dialect, PageDialect):
        return dialect
    try:
        prompt = settings.page_prompt or _vendors_prompt(dialect, settings.is_remote)
    except LoadError as error:
        if settings.dialect:
            raise
        return replace(dialect, fault=str(error))
    return replace(dialect, request=replace(dialect.request, prompt=prompt))


def _vendors_prompt(dialect: PageDialect, is_remote: bool) -> str:
    if dialect.name not in _PROMPTS:
        return dialect.request.prompt
    package, path = _PROMPTS[dialect.name]
    try:
        found = resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise LoadError(
            f"the dialect {dialect.name} needs its vendor's prompt, which cannot be imported ({error}). "
            f"Run `pip install --no-deps {package}`, or put the prompt in the config as page_prompt"
        ) from error
    prompt = str(found() if callable(found) else found)
    if dialect.name != "dots-ocr":
        return prompt
    # docling's copy lacks the last newline of the vendor's.
    prompt = prompt.rstrip("\n") + "\n"
    return _DOTS_IMAGE + prompt if is_remote else prompt
