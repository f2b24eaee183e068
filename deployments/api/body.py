"""What all request bodies share: a key is honoured, has no effect on the answer, or is refused."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

# Validation runs on the event loop, so its work is bounded.
_MOST_KEYS = 100


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # Keys that never change the answer, and keys that do not with one of the listed values.
    ignored: ClassVar[set[str]] = set()
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_KEYS:
            raise ValueError(f"an object may have at most {_MOST_KEYS} keys")
        return {
            key: value
            for key, value in data.items()
            if value is not None and key not in cls.ignored and value not in cls.neutral.get(key, ())
        }
