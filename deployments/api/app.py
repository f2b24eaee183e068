"""The routes."""

import time
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.api.auth import check_key
from deployments.api.body import Body
from deployments.api.catalog import Catalog
from deployments.api.chat import complete
from deployments.api.chat_schema import ChatRequest
from deployments.api.errors import error_response, refusal
from deployments.api.ocr import recognise
from deployments.api.ocr_schema import OcrRequest
from deployments.monitor import Monitor
from triptych.errors import BadRequest, TooLarge, TriptychError
from triptych.settings import Limits

B = TypeVar("B", bound=Body)


def create_app(catalog: Catalog, monitor: Monitor, limits: Limits, key_digest: bytes | None) -> FastAPI:
    started = int(time.time())

    async def authenticate(request: Request) -> None:
        if key_digest:
            check_key(request.headers.get("authorization", ""), key_digest)

    app = FastAPI(title="Triptych", openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authenticate)])
    for kind in (TriptychError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(catalog, await _body(ChatRequest, request, limits.max_body_bytes))

    @v1.post("/ocr")
    async def ocr(request: Request) -> Response:
        return await recognise(catalog, await _body(OcrRequest, request, limits.max_body_bytes))

    @v1.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in catalog.names]}

    @v1.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        catalog.check_known(name)
        parent = {"parent": catalog.parents[name]} if name in catalog.parents else {}
        return {"id": name, "object": "model", "created": started, "owned_by": "triptych", **parent}

    @v1.get("/graph")
    async def graph() -> dict[str, Any]:
        return await monitor.graph()

    @app.get("/health")
    async def health() -> Response:
        healthy, body = await monitor.health()
        return JSONResponse(body, 200 if healthy else 503)

    app.include_router(v1)
    return app


async def _body(schema: type[B], request: Request, limit: int) -> B:
    try:
        return schema.model_validate_json(await _read(request, limit))
    except ValidationError as error:
        raise refusal(error) from None


async def _read(request: Request, limit: int) -> bytearray:
    too_large = TooLarge(f"The request's body is over the limit of {limit:,} bytes.", "body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise BadRequest("The request's body was cut off.", "invalid_body") from None
    return body
