"""Requests of a kind, which no cache has seen."""

import base64
import mimetypes
import random
import secrets
import string
from pathlib import Path
from typing import Any

from cluster.planning.files import Kind

_ROUTES = {"chat": "/v1/chat/completions", "ocr": "/v1/ocr", "images": "/v1/images/generations"}


class Samples:
    def __init__(self, model: str, kind: Kind, folder: Path) -> None:
        self.kind, self.route, self._model = kind, _ROUTES[kind.route], model
        self._files = [(mimetypes.guess_type(path)[0] or "image/", (folder / path).read_bytes()) for path in kind.files]
        self.letters = kind.prompt_tokens

    def media(self) -> list[str]:
        """As URLs. Bytes after a file's end change its hash, and nothing that it shows."""
        return [
            f"data:{kind};base64,{base64.b64encode(data + secrets.token_bytes(8)).decode()}"
            for kind, data in self._files
        ]

    def body(self, media: list[str], tokens: int | None = None) -> dict[str, Any]:
        """The text comes first, so that media that are sent again are not found in the prefix cache."""
        text = "".join(random.choices(string.ascii_lowercase + "    ", k=self.letters))
        forced = {"max_tokens": tokens or self.kind.output_tokens, "ignore_eos": True}
        if self.kind.route == "images":
            body: dict[str, Any] = {"prompt": f"A picture of {text}"}
        elif self.kind.route == "ocr":
            body = {"document": {"document_url": media[0]}, "pages": [0], **forced}
        else:
            body = {
                "messages": [{"role": "user", "content": [{"type": "text", "text": text}, *map(_part, media)]}],
                **forced,
            }
        return {"model": self._model} | body | self.kind.options


def _part(url: str) -> dict[str, Any]:
    if url.startswith("data:audio/"):
        return {"type": "input_audio", "input_audio": {"data": url.partition(",")[2], "format": "wav"}}
    if url.startswith("data:application/pdf"):
        return {"type": "file", "file": {"file_data": url}}
    kind = "video_url" if url.startswith("data:video/") else "image_url"
    return {"type": kind, kind: {"url": url}}
