"""Pipelines and a stage, as a user would write them."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from triptych import BadRequest, File, Models


class Lengths:
    """Gives each text's length, and the size of its batch."""

    def __init__(self, unit="letters"):
        self._unit = unit

    def __call__(self, texts):
        if "raise in the stage" in texts:
            raise ZeroDivisionError("no such length")
        for text in texts:
            # The replica dies the first time that it sees this text.
            if text.startswith("die once ") and not (marker := Path(text.removeprefix("die once "))).exists():
                marker.touch()
                os._exit(1)
        return [{self._unit: len(text), "batch": len(texts)} for text in texts]


class Label(BaseModel):
    said: str
    category: str
    letters: int
    copies: int


async def label(models: Models, file: File, category: str = "none", copies: int = Field(1, ge=1)) -> Label:
    """Says what a picture shows."""
    if category == "raise":
        raise ValueError("a bug")
    if category == "refuse":
        raise BadRequest("that category is refused.")
    if category == "crash":
        os._exit(1)
    said, length = await asyncio.gather(
        models["vision"].chat([file, "What is it?"], detail="low", max_tokens=8, temperature=0),
        models["lengths"](category),
    )
    return Label(said=said, category=category, letters=length["letters"], copies=copies)


async def story(models: Models, topic: str, then: Literal["end", "raise"] = "end") -> AsyncIterator[dict]:
    async for piece in models["vision"].stream_chat(topic, max_tokens=8, temperature=0):
        yield {"text": piece}
    if then == "raise":
        raise ValueError("a late bug")


async def endless(models: Models, block_until: str = "") -> str:
    """With `block_until`, it makes the file of that name with .begun added, and blocks until the file itself exists."""
    if block_until:
        Path(f"{block_until}.begun").touch()  # noqa: ASYNC240
        while not Path(block_until).exists():  # noqa: ASYNC240
            time.sleep(0.05)  # noqa: ASYNC251
        return "unblocked"
    while True:
        await asyncio.gather(*(models["vision"].chat("Go on.", max_tokens=200, ignore_eos=True) for _ in range(3)))
