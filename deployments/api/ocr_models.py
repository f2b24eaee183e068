"""Chooses an OCR request's parser, and the chat model for its annotations."""

from contextlib import ExitStack, suppress

from deployments.api.catalog import Catalog
from deployments.api.ocr_schema import OcrRequest
from triptych.chat.task import ChatTask
from triptych.documents.task import ParseTask
from triptych.documents.whole.annotations import Annotator
from triptych.errors import BadRequest, invalid

_DEFAULT_PARSER_ALIAS = "mistral-ocr-latest"


async def parser_name(catalog: Catalog, name: str) -> str:
    """The default parser is the model named `parse`, or else the first that parses."""
    if name != _DEFAULT_PARSER_ALIAS or name in catalog.names:
        return name
    if "parse" in catalog.names:
        return "parse"
    for candidate in catalog.models_with(ParseTask):
        with catalog.admit(candidate, ParseTask) as task, suppress(BadRequest):
            await task.check()
            return candidate
    return name


async def admit_annotator(catalog: Catalog, request: OcrRequest, parser: str, held: ExitStack) -> Annotator | None:
    """It is None without annotations. The request counts towards the chat model's limit until `held` ends."""
    if request.document_annotation_format and request.document_annotation_format.type == "text":
        raise invalid("document_annotation_format", "its type must be json_schema or json_object")
    if request.document_annotation_prompt and not request.document_annotation_format:
        raise invalid("document_annotation_prompt", "it needs a document_annotation_format")
    formats = {
        "bbox_annotation_format": request.bbox_annotation_format,
        "document_annotation_format": request.document_annotation_format,
    }
    if not any(formats.values()):
        return None
    needs_vision = request.bbox_annotation_format is not None
    name = request.annotation_model or _default_annotator(catalog, parser, needs_vision)
    annotator = Annotator(held.enter_context(catalog.admit(name, ChatTask)), catalog.adapter(name))
    if not _can_annotate(catalog, name, needs_vision):
        raise invalid("annotation_model", f"'{name}' does not chat{' about images' if needs_vision else ''}")
    for param, given in formats.items():
        try:
            if given:
                await annotator.check(given.output_schema)
        except BadRequest as error:
            raise error.at(param) from None
    return annotator


def _default_annotator(catalog: Catalog, parser: str, needs_vision: bool) -> str:
    """The model named `vision`, or else the first that can do it. The parser itself comes last."""
    if "vision" in catalog.failures:
        return "vision"
    able = [name for name in catalog.models_with(ChatTask) if _can_annotate(catalog, name, needs_vision)]
    if not able:
        wanted = "a chat model that reads images" if needs_vision else "a chat model"
        raise invalid("annotation_model", f"annotations need {wanted}, and the graph has none")
    return min(able, key=lambda name: (name == parser, name != "vision"))


def _can_annotate(catalog: Catalog, name: str, needs_vision: bool) -> bool:
    capabilities = catalog.capabilities(name)
    return capabilities["completion_chat"] and (capabilities["vision"] or not needs_vision)
