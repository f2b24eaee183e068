"""A YAML file that an operator wrote, and what to tell them if it is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from pydantic import ValidationError


@contextmanager
def reading(path: Path | None, what: str) -> Iterator[None]:
    """Read and validate the file inside it. A fault becomes a ValueError, with a line for each problem."""
    try:
        yield
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except ValidationError as error:
        problems = ""
        for problem in error.errors():
            place = ".".join(map(str, problem["loc"])) or "the file"
            problems += f"\n  {place}: {problem['msg'].removeprefix('Value error, ')}"
        raise ValueError(f"{path} is not a valid {what}:{problems}") from None
