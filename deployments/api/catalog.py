"""The models that requests can name, and how many requests each may have."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from triptych.chat.task import ChatTask
from triptych.documents.task import ParseTask
from triptych.errors import NotFound, Unavailable, invalid, model_overloaded
from triptych.imagegen.task import ImageTask


class Tasks(NamedTuple):
    chat: ChatTask
    parse: ParseTask
    draw: ImageTask | None


class Catalog:
    def __init__(
        self, tasks: dict[str, Tasks], failures: dict[str, str], parents: dict[str, str], max_requests: int
    ) -> None:
        self._tasks, self._failures, self._max_requests = tasks, failures, max_requests
        self._active: Counter[str] = Counter()
        # An adapter's name leads to its model.
        self.parents = parents
        self.names = [*tasks, *failures, *parents]

    def check_known(self, name: str) -> None:
        if name not in self.names:
            raise NotFound(
                f"There is no model '{name}'. The models are: {', '.join(self.names)}.", "model_not_found", "model"
            )

    def usual_image_model(self) -> str:
        """For a request that names none."""
        drawing = [name for name, tasks in self._tasks.items() if tasks.draw]
        if "image" in drawing or "image" in self._failures:
            return "image"
        if len(drawing) != 1:
            choice = f"name one of {', '.join(drawing)}" if drawing else "this server has no image model"
            raise invalid("model", choice)
        return drawing[0]

    def capabilities(self, name: str) -> dict[str, bool]:
        tasks = self._tasks.get(self.parents.get(name, name))
        reads = tasks.chat.model.registration.reads if tasks else ()
        return {"completion_chat": bool(tasks and tasks.chat.model.registration.chats), "vision": "image" in reads}

    def adapter(self, name: str) -> str | None:
        return name if name in self.parents else None

    @property
    def requests(self) -> int:
        return self._active.total()

    @property
    def fullness(self) -> float:
        """How near its limit the busiest model is."""
        return max(self._active.values(), default=0) / self._max_requests

    @contextmanager
    def admit(self, name: str) -> Iterator[Tasks]:
        self.check_known(name)
        name = self.parents.get(name, name)
        if name in self._failures:
            raise Unavailable(self._failures[name], "model_load_failed")
        if self._active[name] >= self._max_requests:
            raise model_overloaded(name, self._max_requests)
        self._active[name] += 1
        try:
            yield self._tasks[name]
        finally:
            self._active[name] -= 1
