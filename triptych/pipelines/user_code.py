"""Importing a user's code, and saying what went wrong in it."""

import importlib
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from triptych.errors import LoadError

_MAX_MESSAGE_CHARS = 1000


def import_user_code(path: str, folder: Path | None) -> Any:
    """`path` is module:name. `folder` is searched first, as a script's own folder is."""
    if folder and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
    try:
        return resolve_name(path)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" (in {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        module = sys.modules.get(path.partition(":")[0])
        if module and not place:
            place = f" (the module is {module.__spec__ and module.__spec__.origin})"
        elif isinstance(error, ModuleNotFoundError) and folder and not place:
            place = f" (it is not installed, nor in {folder})"
        raise LoadError(f"{path} cannot be imported: {describe(error)}{place}") from error


def describe(error: BaseException) -> str:
    text = str(error)[:_MAX_MESSAGE_CHARS]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
