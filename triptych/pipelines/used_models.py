"""Reads from a function's source which models it uses, so that a request wakes those, and a job loads no others."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# With one of these options and no `annotation_model`, `parse` chooses a chat model itself.
_ANNOTATION_OPTIONS = {"schema", "document_annotation_format", "bbox_annotation_format", None}


@dataclass(frozen=True)
class UsedModels:
    """If `is_complete` is false, the function may use other models too, for instance in a function that it calls."""

    names: frozenset[str]
    is_complete: bool


def used_models(function: Callable[..., Any], parameter: str) -> UsedModels:
    """`parameter` is the name of the function's `Models`."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError):
        return UsedModels(frozenset(), is_complete=False)
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == parameter}
    names = set()
    is_complete = True
    for node in nodes:
        if isinstance(node, ast.Subscript) and node.value in uses and isinstance(node.slice, ast.Constant):
            uses.discard(node.value)
            names.add(str(node.slice.value))
        elif isinstance(node, ast.Attribute) and node.attr == "fetch":
            uses.discard(node.value)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "parse":
            options = {keyword.arg: keyword.value for keyword in node.keywords}
            annotator = options.get("annotation_model")
            if isinstance(annotator, ast.Constant) and annotator.value:
                names.add(str(annotator.value))
            elif options.keys() & _ANNOTATION_OPTIONS:
                is_complete = False
    # A decorator's wrapper may use models that the function does not.
    return UsedModels(frozenset(names), is_complete and not uses and not hasattr(function, "__wrapped__"))
