"""A function's parameters as a pydantic model, and the files among its arguments."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from triptych.chat.media import for_each_part
from triptych.errors import BadRequest, LoadError
from triptych.media.fetch import Fetcher
from triptych.pipelines.file import File, UnfetchedFile
from triptych.settings import Limits

_MAX_FILES = 1024


def arguments_model(title: str, parameters: Sequence[inspect.Parameter], hints: Mapping[str, Any]) -> type[BaseModel]:
    """Each field has its parameter's name as an alias, since a name such as `schema` or `json` cannot be a field's."""
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise LoadError(f"its parameter `{parameter.name}` must be one that can be given by its name")
        annotation: Any = hints.get(parameter.name, Any)
        default = parameter.default
        if isinstance(default, FieldInfo):
            annotation = Annotated[annotation, default]
        annotation = Annotated[annotation, Field(alias=parameter.name)]
        has_default = default is not parameter.empty and not isinstance(default, FieldInfo)
        fields[f"argument_{index}"] = (annotation, default) if has_default else annotation
    return create_model(title, __config__=ConfigDict(extra="forbid"), **fields)


def by_name(arguments: BaseModel) -> dict[str, Any]:
    fields = type(arguments).model_fields
    return {str(fields[key].alias): value for key, value in arguments}


def takes_files(annotation: Any) -> bool:
    """True for `File`, a list of them, and either with None. Raises `LoadError` for `str | File`."""
    origin = get_origin(annotation)
    members = [each for each in get_args(annotation) if each not in (NoneType, ...)]
    if origin is Annotated:
        return takes_files(members[0])
    if File in members and str in members and origin in (Union, UnionType):
        raise LoadError("`str | File` is ambiguous, since a URL is text too. Use two optional parameters")
    if origin in (Union, UnionType, list, tuple, Sequence):
        return all([takes_files(each) for each in members]) and bool(members)
    return annotation is File


@dataclass(frozen=True)
class _FileArgument:
    param: str
    file: UnfetchedFile


async def fetch_files(arguments: Mapping[str, Any], limits: Limits) -> None:
    """As in a chat request, the files share one deadline, and together must fit `max_body_bytes`."""
    files = [found for name, value in arguments.items() for found in _unfetched(name, value)]
    if len(files) > _MAX_FILES:
        raise BadRequest(f"The request has {len(files):,} files, over the limit of {_MAX_FILES:,}.", "too_many_files")
    fetcher = Fetcher(limits)

    async def fetch(argument: _FileArgument) -> None:
        argument.file.data = await fetcher.fetch(argument.file.url)
        argument.file.url = ""

    await for_each_part(fetch, files)


def _unfetched(param: str, value: Any) -> Iterator[_FileArgument]:
    if isinstance(value, UnfetchedFile):
        if value.url:
            yield _FileArgument(param, value)
    elif isinstance(value, list | tuple | set | frozenset):
        for index, each in enumerate(value):
            yield from _unfetched(f"{param}[{index}]", each)
    elif isinstance(value, Mapping | BaseModel):
        for key, each in dict(value).items():
            yield from _unfetched(f"{param}.{key}", each)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _unfetched(f"{param}.{field.name}", getattr(value, field.name))
