"""Makes requests of one type, each of which is new to every cache."""

import base64
import mimetypes
import random
import secrets
import string
from pathlib import Path
from typing import Any

from cluster.planning.files import RequestType

_ROUTES = {"chat": "/v1/chat/completions", "ocr": "/v1/ocr", "images": "/v1/images/generations"}


class Samples:
    def __init__(self, model: str, request_type: RequestType, folder: Path) -> None:
        self.request_type = request_type
        self.route = _ROUTES[request_type.route]
        self.characters = request_type.prompt_tokens
        self._model = model
        self._files = [
            (mimetypes.guess_type(path)[0] or "image/", (folder / path).read_bytes()) for path in request_type.files
        ]

    def media(self) -> list[str]:
        """The files as data URLs. Random bytes after a file's end change its hash, but not what it shows."""
        return [
            f"data:{mime_type};base64,{base64.b64encode(data + secrets.token_bytes(8)).decode()}"
            for mime_type, data in self._files
        ]

    def body(self, media: list[str], max_tokens: int | None = None) -> dict[str, Any]:
        """The text comes first, so that media that are sent again are not found in the prefix cache."""
        text = "".join(random.choices(string.ascii_lowercase + "    ", k=self.characters))
        fixed_length = {"max_tokens": max_tokens or self.request_type.output_tokens, "ignore_eos": True}
        if self.request_type.route == "images":
            body: dict[str, Any] = {"prompt": f"A picture of {text}"}
        elif self.request_type.route == "ocr":
            body = {"document": {"document_url": media[0]}, "pages": [0], "mode": "model", **fixed_length}
        else:
            content = [{"type": "text", "text": text}, *map(_content_part, media)]
            body = {"messages": [{"role": "user", "content": content}], **fixed_length}
        return {"model": self._model} | body | self.request_type.options


def _content_part(url: str) -> dict[str, Any]:
    if url.startswith("data:audio/"):
        return {"type": "input_audio", "input_audio": {"data": url.partition(",")[2], "format": "wav"}}
    if url.startswith("data:application/pdf"):
        return {"type": "file", "file": {"file_data": url}}
    part_type = "video_url" if url.startswith("data:video/") else "image_url"
    return {"type": part_type, part_type: {"url": url}}
