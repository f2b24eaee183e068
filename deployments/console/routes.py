"""The console's files, which need no key, and the one route that only it uses."""

import asyncio
import re
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline

from deployments.api.body import Body, read_body
from triptych.text.markdown import MATH

_FILES = Path(__file__).with_name("static")
# Whatever a model writes, the browser runs and loads nothing but the console's own files.
_POLICY = (
    "default-src 'self'; img-src data:; media-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_FORMULA = re.compile(MATH)
_MAX_MARKDOWN_BYTES = 256 * 1024


class Markdown(Body):
    text: str


def add_console(app: FastAPI, guarded: APIRouter) -> None:
    renderer = MarkdownIt("commonmark").enable("table")
    renderer.inline.ruler.before("escape", "formula", _keep_formula)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_FILES / "index.html", headers={"Content-Security-Policy": _POLICY})

    @guarded.post("/console/markdown", include_in_schema=False)
    async def markdown(request: Request) -> dict[str, str]:
        text = (await read_body(Markdown, request, _MAX_MARKDOWN_BYTES)).text
        return {"html": await asyncio.to_thread(renderer.render, text)}

    app.mount("/console", StaticFiles(directory=_FILES))


def _keep_formula(state: StateInline, silent: bool) -> bool:
    """A rule that keeps a formula as it is written, so that it is not read as Markdown."""
    match = _FORMULA.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True
