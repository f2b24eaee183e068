"""A prompt in which `{column}` stands for a row's value. All other braces are text, so JSON needs no escaping."""

import re
from collections.abc import Mapping
from typing import Any

from triptych.jobs.cells import as_text

# A name in doubled braces matches the first alternative, and so stays as it is.
_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}|\{(\w[^{}\"':,\n]*)\}")


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(template))))


def fill(template: str, values: Mapping[str, Any]) -> str:
    """A name that has no entry in `values` stays as it is. A value is never itself read as a template."""

    def value_of(match: re.Match[str]) -> str:
        value = values.get(match[1], match[0])
        return "" if value is None else as_text(value)

    return _PLACEHOLDER.sub(value_of, template)
