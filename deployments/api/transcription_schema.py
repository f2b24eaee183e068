"""The form of a request to transcribe or translate."""

import re
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request
from pydantic import Field, ValidationError
from starlette.datastructures import UploadFile

from deployments.api.body import Body, read_form
from deployments.api.errors import refusal
from deployments.api.spec import FILE, Json
from triptych.errors import invalid, unsupported
from triptych.transcription.task import MAX_PROMPT_CHARACTERS

_MAX_FORM_FIELDS = 32


class TranscriptionRequest(Body):
    ignored: ClassVar = {"user"}
    neutral: ClassVar = {"stream": ["false", "False"], "chunking_strategy": ["auto"]}

    model: Annotated[str, Field(max_length=256)] | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    prompt: Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0.0
    timestamp_granularities: list[Literal["segment", "word"]] = []


def form_spec() -> Json:
    """A route's `openapi_extra`."""
    schema = TranscriptionRequest.model_json_schema()
    schema["properties"]["file"] = FILE
    schema["required"] = ["file"]
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


async def read_transcription(request: Request, limit: int) -> tuple[TranscriptionRequest, bytes]:
    fields: dict[str, Any] = {}
    file = None
    async with read_form(request, limit, 1, _MAX_FORM_FIELDS, "with one file and a model") as form:
        for key, value in form.multi_items():
            name = re.sub(r"\[\d*\]$", "", key)
            if isinstance(value, UploadFile):
                if name != "file":
                    raise unsupported(name, "the only file in the form is named file")
                file = await value.read()
            elif name == "timestamp_granularities":
                fields.setdefault(name, []).append(value)
            elif value and name != "file":
                fields[name] = value
    if file is None:
        raise invalid("file", "upload a sound or video file, as curl does with -F file=@talk.mp3")
    try:
        body = TranscriptionRequest.model_validate(fields)
    except ValidationError as error:
        raise refusal(error) from None
    if "word" in body.timestamp_granularities and body.response_format != "verbose_json":
        raise invalid("timestamp_granularities", "words need the response_format verbose_json")
    return body, file
