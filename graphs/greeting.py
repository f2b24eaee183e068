"""The first requests to a new server: our own health poll, and one for the reader to paste."""

import base64
import io
import json
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from PIL import Image, ImageDraw

from triptych.models.model import Model


def poll_health(url: str) -> dict[str, Any] | None:
    """None until the ingress answers."""
    try:
        try:
            response = build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5)
        except HTTPError as error:
            response = error
        with response:
            return dict(json.load(response))
    except (OSError, ValueError):
        return None


def example_request(url: str, model: Model, has_key: bool) -> str:
    content: Any = "Say hello."
    if model.has_encoder:
        content = [
            {"type": "image_url", "image_url": {"url": _red_circle()}},
            {"type": "text", "text": "What shape and colour is this?"},
        ]
    route, fields = "chat/completions", {"max_tokens": 64, "messages": [{"role": "user", "content": content}]}
    if model.draws:
        route, fields = "images/generations", {"prompt": "a red circle"}
    elif not model.registration.chats:
        route, fields = "ocr", {"document": {"image_url": _red_circle()}, "max_tokens": 64}
    body = json.dumps({"model": model.name, **fields})
    key = ' -H "Authorization: Bearer $TRIPTYCH_API_KEY"' if has_key else ""
    return f"curl {url}/v1/{route} -H 'Content-Type: application/json'{key} -d '{body}'"


def _red_circle() -> str:
    image, file = Image.new("P", (64, 64), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((8, 8, 55, 55), "red")
    image.save(file, "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
