"""A pipeline's function: what its signature says, and one run of it. Routes, batches and jobs all run it from here."""

import asyncio
import inspect
import json
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, PydanticUserError
from pydantic_core import to_json

from triptych.errors import LoadError, TriptychError, first_cause
from triptych.pipelines.arguments import arguments_model, by_name, fetch_files, takes_files
from triptych.pipelines.file import File
from triptych.pipelines.models import Models
from triptych.pipelines.settings import PipelineSettings
from triptych.pipelines.used_models import used_models
from triptych.pipelines.user_code import describe, import_user_code
from triptych.settings import Limits

logger = logging.getLogger("ray.serve")

# The code of the error that an exception in a user's function or stage becomes.
USER_CODE_FAILED = "pipeline_failed"


class PipelineFunction:
    """Making one imports the user's module. It raises `LoadError` for a function that cannot be a pipeline."""

    def __init__(self, name: str, settings: PipelineSettings, folder: Path | None) -> None:
        self.name = name
        try:
            self._function: Callable[..., Any] = import_user_code(settings.function, folder)
            # A decorator may wrap it in a plain function that passes its coroutine on.
            layers = (self._function, inspect.unwrap(self._function))
            is_coroutine = any(map(inspect.iscoroutinefunction, layers))
            self.streams = not is_coroutine and any(map(inspect.isasyncgenfunction, layers))
            if not (self.streams or is_coroutine):
                raise LoadError(f"{settings.function} must be defined with `async def`")
            self._read_signature()
        except (LoadError, NameError, PydanticUserError) as error:
            raise LoadError(f"pipeline '{name}': {str(error).splitlines()[0]}") from error
        self.description = inspect.getdoc(self._function) or ""

    def _read_signature(self) -> None:
        hints = get_type_hints(self._function, include_extras=True)
        parameters = list(inspect.signature(self._function).parameters.values())
        first = parameters[0].name if parameters else ""
        if hints.get(first) is not Models and (first != "models" or first in hints):
            raise LoadError("its first parameter must be `models: Models`")
        self.arguments = arguments_model(f"Pipeline_{self.name}", parameters[1:], hints)
        self.file_parameters = [each.name for each in parameters[1:] if takes_files(hints.get(each.name))]
        self.uses = used_models(self._function, first)
        returns = hints.get("return", Any)
        # For a function that yields, this is the type of one event.
        self.returns: Any = next(iter(get_args(returns)), Any) if self.streams else returns

    async def run(self, models: Models, arguments: BaseModel, limits: Limits, label: str) -> AsyncGenerator[str, None]:
        """Yields the result as JSON, or each event. `label` names the request or the row, in the log and the error."""
        values = by_name(arguments)
        await fetch_files(values, limits)
        with self.blamed_for_errors(label):
            if self.streams:
                async with aclosing(self._function(models, **values)) as events:
                    async for event in events:
                        yield self._as_json(event)
            else:
                yield self._as_json(await self._function(models, **values))

    @contextmanager
    def blamed_for_errors(self, label: str) -> Iterator[None]:
        """An exception in the user's code becomes one error that names `label`. A model's refusal stays as it is."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            cause = first_cause(error)
            if isinstance(cause, TriptychError) and cause.code != USER_CODE_FAILED:
                # The ingress cannot unpickle a class of the user's.
                known = next(each for each in type(cause).__mro__ if each.__module__.startswith("triptych."))
                raise known(cause.message, cause.code, cause.param) from None
            # A stage has logged its own traceback, but does not know the request.
            what = cause.message if isinstance(cause, TriptychError) else describe(cause)
            logger.error(f"Pipeline '{self.name}' failed on {label}", exc_info=error)
            message = f"Pipeline '{self.name}' failed on {label}: {what.rstrip('.')}. The traceback is in the log."
            raise TriptychError(message, USER_CODE_FAILED) from error

    def _as_json(self, result: Any) -> str:
        if isinstance(self.returns, type) and issubclass(self.returns, BaseModel):
            result = self.returns.model_validate(result)
        text = to_json(result, by_alias=True, bytes_mode="base64", inf_nan_mode="null", fallback=_plain_value)
        return text.decode()


def _plain_value(value: Any) -> Any:
    if isinstance(value, File):
        return value.data_url()
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    raise TypeError(f"the result holds a {type(value).__name__}, which cannot be written as JSON")


def whole_result(replies: list[str], streams: bool) -> Any:
    """Where there is no stream, as in a batch or a job, a function that yields gives the list of its events."""
    return [json.loads(reply) for reply in replies] if streams else json.loads(replies[0])
