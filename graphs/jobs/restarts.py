"""Gives Ray Data's actors their constructor arguments by value, so that a restart needs nothing from the object store.

Ray Data puts those arguments there, and Ray Core then warns that a restart may fail (ray-project/ray#57733). No option
changes that, so the job commands replace two private properties in their own process. The Python API does not.
"""

from functools import cached_property
from typing import Any

import ray
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

# Ray would itself move an argument of over 100 KiB to the object store, and there nothing would keep it alive.
_MAX_INLINE_BYTES = 80_000


def _inline(value: Any) -> Any:
    return value if len(ray.cloudpickle.dumps(value)) < _MAX_INLINE_BYTES else ray.put(value)


def inline_actor_arguments() -> None:
    properties = {
        "_data_context_ref": cached_property(lambda operator: _inline(operator.data_context)),
        "_map_transformer_ref": cached_property(lambda operator: _inline(operator._map_transformer)),
    }
    for name, replacement in properties.items():
        replacement.__set_name__(ActorPoolMapOperator, name)
        setattr(ActorPoolMapOperator, name, replacement)
