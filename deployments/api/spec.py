"""The OpenAPI description. Routes read their own bodies, within a limit, so FastAPI must be told what those are."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

Json = dict[str, Any]
_REF_TEMPLATE = "#/components/schemas/{model}"
FILE = {"type": "string", "format": "binary"}


class Cause(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Refusal(BaseModel):
    error: Cause


REFUSALS: dict[int | str, Json] = {"default": {"model": Refusal, "description": "An error, in OpenAI's shape."}}


def request_body(body: type[BaseModel] | None, form: Json | None = None) -> Json:
    """Returns a route's `openapi_extra`. `form` has a form's required fields."""
    content: Json = {}
    if body:
        content["application/json"] = {"schema": {"$ref": _REF_TEMPLATE.format(model=body.__name__)}}
    if form:
        content["multipart/form-data"] = {"schema": {"type": "object", "properties": form, "required": list(form)}}
    return {"requestBody": {"required": True, "content": content}}


def add_schemas(app: FastAPI, *bodies: type[BaseModel]) -> None:
    """Call it once the app has all its routes."""
    schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_REF_TEMPLATE)[1]["$defs"]
    app.openapi()["components"]["schemas"] |= schemas
