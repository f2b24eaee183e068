"""Has a chat model describe a document's figures, and fill a JSON schema from its text."""

import asyncio
import json
import re
from contextlib import aclosing
from dataclasses import replace
from itertools import islice
from typing import Any

from triptych.chat.media import all_at_once
from triptych.chat.task import ChatTask
from triptych.documents.whole.chunks import chunks
from triptych.documents.whole.citations import cite
from triptych.documents.whole.document import WholeDocument
from triptych.errors import BadRequest
from triptych.text.page import Block, Page
from triptych.timing import Timing
from triptych.types import ChatOptions, ImageUrl, Message

Schema = dict[str, Any]

_DESCRIPTION_TOKENS = 256
_FIGURE_JSON_TOKENS = 512
_MAX_ANSWER_TOKENS = 8192
_MAX_FIGURES_AT_ONCE = 8
# The text that the model is given at once, in a chunk's tokens. It is halved until the model's context holds it.
_MAX_WINDOW = 2**17
_MIN_WINDOW = 128
_TOO_LONG = "context_length_exceeded"
# Not every remote server gives that code.
_TOO_LONG_MESSAGE = re.compile(r"(?i)context (length|size|window)|too long|max_(completion_)?tokens|max_model_len")
_NOT_JSON = "the chat model's answer is not JSON. A remote model's server must support `response_format`."


class Annotator:
    def __init__(self, task: ChatTask, adapter: str | None) -> None:
        self._task = task
        self._adapter = adapter
        # Reasoning would use up the answer's tokens, so it is turned off, unless the model refuses that.
        self._thinking: bool | None = False
        self._figures = asyncio.Semaphore(_MAX_FIGURES_AT_ONCE)

    async def check(self, schema: Schema | None) -> None:
        """Refuses a schema that cannot be enforced, before any page is read."""
        await self._task.preprocess([Message("user", ("Answer.",))], self._options(schema, 1))

    async def annotate_figures(self, page: Page, images: list[dict[str, Any]], schema: Schema | None) -> Page:
        """Adds `image_annotation` to each of the page's `images`, whose ids the page's pictures must have.

        Without a schema it is a description, which is also the picture's `text` in the page that is returned.
        """
        pictures = {block.mark: block for block in page.blocks if block.label == "picture"}
        results = await all_at_once([self._annotate_figure(pictures[image["id"]], page, schema) for image in images])
        descriptions = {}
        for image, result in zip(images, results, strict=True):
            image.update(result)
            if schema is None and result["image_annotation"]:
                descriptions[image["id"]] = result["image_annotation"]
        blocks = (
            replace(block, text=descriptions.get(block.mark, block.text)) if block.label == "picture" else block
            for block in page.blocks
        )
        return replace(page, blocks=tuple(blocks))

    async def annotate_document(
        self, document: WholeDocument, schema: Schema, prompt: str | None
    ) -> tuple[str, list[dict[str, Any]]]:
        """The JSON, and its citations. A long document is read in parts, each with the answer to those before."""
        texts = (chunk["text"] for chunk in chunks(document.elements(), _MIN_WINDOW, by_section=False))
        waiting: list[str] = []
        window = _MAX_WINDOW
        answer = None
        while True:
            count = window // _MIN_WINDOW
            # One more than fits is read, which shows whether this part is the last.
            waiting += await asyncio.to_thread(list, islice(texts, max(count + 1 - len(waiting), 0)))
            request = _document_request("\n\n".join(waiting[:count]), schema, prompt, answer)
            max_tokens = min(window, _MAX_ANSWER_TOKENS)
            try:
                answer, is_whole = await self._ask((request,), schema, max_tokens)
            except BadRequest as error:
                if error.code != _TOO_LONG and not _TOO_LONG_MESSAGE.search(error.message):
                    raise
                if window == _MIN_WINDOW:
                    message = "the schema and the answer so far leave no room for text in the chat model's context."
                    raise BadRequest(message, _TOO_LONG) from None
                window //= 2
                continue
            if not is_whole:
                message = f"the answer was cut off at {max_tokens:,} tokens. Ask for less, or choose fewer pages."
                raise BadRequest(message, "annotation_too_long")
            if not _is_json(answer):
                raise BadRequest(_NOT_JSON, "annotation_not_json")
            del waiting[:count]
            if not waiting:
                return answer, await asyncio.to_thread(cite, json.loads(answer), document.elements())

    async def _annotate_figure(self, picture: Block, page: Page, schema: Schema | None) -> dict[str, Any]:
        """A figure that the model refuses costs only its own annotation."""
        if not picture.image:
            return _no_annotation("the file only links to this image.")
        request = "Describe this figure from a document in one or two sentences."
        if schema is not None:
            request = f"Describe this figure from a document as JSON with this schema:\n{_compact(schema)}"
        if caption := _nearest_caption(picture, page):
            request = f"The caption is: {caption}\n\n{request}"
        max_tokens = _DESCRIPTION_TOKENS if schema is None else _FIGURE_JSON_TOKENS
        try:
            async with self._figures:
                text, is_whole = await self._ask((ImageUrl(picture.image, "auto", ""), request), schema, max_tokens)
        except BadRequest as error:
            return _no_annotation(error.message)
        if schema is not None and not is_whole:
            return _no_annotation(f"the answer was cut off at {max_tokens:,} tokens.")
        if schema is not None and not _is_json(text):
            return _no_annotation(_NOT_JSON)
        return {"image_annotation": text}

    async def _ask(self, parts: tuple[str | ImageUrl, ...], schema: Schema | None, max_tokens: int) -> tuple[str, bool]:
        """The answer, and whether the model ended it itself."""
        options = replace(self._options(schema, max_tokens), thinking=self._thinking)
        text = ""
        try:
            async with aclosing(self._task.run([Message("user", parts)], options, Timing())) as answer:
                async for chunk in answer:
                    text += chunk.delta.content
        except BadRequest as error:
            if options.thinking is None or "chat_template_kwargs" not in error.message:
                raise
            self._thinking = None
            return await self._ask(parts, schema, max_tokens)
        return text.strip(), chunk.finish_reason != "length"

    def _options(self, schema: Schema | None, max_tokens: int) -> ChatOptions:
        return ChatOptions(max_tokens, temperature=0.0, seed=0, schema=schema, adapter=self._adapter)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _no_annotation(cause: str) -> dict[str, Any]:
    return {"image_annotation": None, "image_annotation_error": cause}


def _document_request(text: str, schema: Schema, prompt: str | None, so_far: str | None) -> str:
    paragraphs = [f"<document>\n{text}\n</document>"]
    if so_far:
        paragraphs.append(f"That is the next part of a document. Its earlier parts gave this answer:\n{so_far}")
        paragraphs.append("Write the answer again. Keep what it has, and add or correct what this part shows.")
    paragraphs.append(prompt or "Extract the information from the document. Copy values as they are written there.")
    paragraphs.append(f"Answer as JSON with this schema:\n{_compact(schema)}")
    return "\n\n".join(paragraphs)


def _compact(schema: Schema) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _nearest_caption(picture: Block, page: Page) -> str:
    """A caption right under or above the picture."""
    left, top, right, bottom = picture.box
    beside = [b for b in page.blocks if b.label == "caption" and b.box[0] < right and left < b.box[2]]
    gaps = {block.text: max(block.box[1] - bottom, top - block.box[3]) for block in beside}
    return min((text for text, gap in gaps.items() if gap < 0.05), key=gaps.__getitem__, default="")
