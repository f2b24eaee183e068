"""The routes that embed and rerank."""

import asyncio
import json
import uuid
from typing import Any

import numpy as np
import pybase64
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from pydantic_core import to_json

from deployments.api.body import read_body, validated
from deployments.api.catalog import Catalog
from deployments.api.embeddings_schema import EmbeddingRequest, RerankRequest
from deployments.api.spec import request_body
from triptych.embeddings.task import EmbedTask, RerankTask
from triptych.settings import Limits

Json = dict[str, Any]

BODIES: tuple[type[BaseModel], ...] = (EmbeddingRequest, RerankRequest)
ENDPOINTS = ("/v1/embeddings", "/v1/rerank")


def routes(catalog: Catalog, limits: Limits) -> APIRouter:
    router = APIRouter()

    @router.post("/embeddings", openapi_extra=request_body(EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        reply = await _embed(catalog, await read_body(EmbeddingRequest, request, limits.max_body_bytes))
        # pydantic writes floats many times faster than the standard library does.
        return Response(await asyncio.to_thread(to_json, reply), media_type="application/json")

    @router.post("/rerank", openapi_extra=request_body(RerankRequest))
    async def rerank(request: Request) -> Response:
        reply = await _rerank(catalog, await read_body(RerankRequest, request, limits.max_body_bytes))
        return Response(to_json(reply), media_type="application/json")

    return router


async def answer(catalog: Catalog, endpoint: str, body: Json) -> Json:
    """The reply to one line of a batch. `endpoint` is one of `ENDPOINTS`."""
    if endpoint == "/v1/rerank":
        return await _rerank(catalog, validated(RerankRequest, json.dumps(body)))
    return await _embed(catalog, validated(EmbeddingRequest, json.dumps(body)))


async def _embed(catalog: Catalog, request: EmbeddingRequest) -> Json:
    with catalog.admit(request.model, EmbedTask) as task:
        result = await task.embed(
            request.inputs(), input_type=request.input_type, dimensions=request.dimensions, truncate=request.truncate
        )
    data = []
    for index, vector in enumerate(result.vectors):
        embedding = _as_base64(vector) if request.encoding_format == "base64" else vector
        data.append({"object": "embedding", "index": index, "embedding": embedding, **_mark(result.truncated[index])})
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"object": "list", "data": data, "model": request.model, "usage": usage}


async def _rerank(catalog: Catalog, request: RerankRequest) -> Json:
    texts = [document.text for document in request.documents]
    with catalog.admit(request.model, RerankTask) as task:
        result = await task.rerank(request.query, texts, truncate=request.truncate)
    results = []
    for index in sorted(range(len(texts)), key=lambda index: -result.scores[index])[: request.top_n]:
        document = {"document": {"text": texts[index]}} if request.return_documents else {}
        score = result.scores[index]
        results.append({"index": index, "relevance_score": score, **document, **_mark(result.truncated[index])})
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": request.model,
        "results": results,
        # Jina's clients read the first of these, and Cohere's the second.
        "usage": {"total_tokens": result.tokens},
        "meta": {"tokens": {"input_tokens": result.tokens}},
    }


def _as_base64(vector: list[float]) -> str:
    return pybase64.b64encode_as_string(np.array(vector, "<f4").tobytes())


def _mark(truncated: bool) -> Json:
    return {"truncated": True} if truncated else {}
