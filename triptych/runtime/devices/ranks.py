"""Processes that each hold a part of one network, and run the same calls in the same order.

Only the first rank decides anything. It sends each call to the others, and then makes it itself.
"""

import io
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from triptych.errors import Interrupted

T = TypeVar("T")
# Sends a call to another rank's `execute`, and returns a way to wait for its end.
Send = Callable[[bytes], Callable[[], object]]


class Ranks:
    """By default there is one, and a call is only a call."""

    def __init__(self, rank: int = 0, size: int = 1, others: Sequence[Send] = ()) -> None:
        self.rank, self.size, self._others = rank, size, others
        self._lock, self._failure = threading.Lock(), ""
        # What `make` has returned: its number by its id on the first rank, and itself by its number on the others.
        self._numbers, self._made, self._next = {id(self): 0}, dict[int, Any]({0: self}), count(1)
        self._dropped: deque[int] = deque()

    def join(self, address: str, on_gpu: bool) -> None:
        """Returns once all ranks have joined. Each sees only its own GPU."""
        backend, device = ("nccl", torch.device("cuda", 0)) if on_gpu else ("gloo", None)
        dist.init_process_group(backend, address, rank=self.rank, world_size=self.size, device_id=device)

    def leave(self) -> None:
        """NCCL's orderly way out waits for the other ranks, which may be gone."""
        if dist.is_initialized() and dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()
        elif dist.is_initialized():
            dist.destroy_process_group()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """On every rank. Where a call names this object, or one from `make`, each rank gets its own."""
        return self._call(function, arguments, None)

    def make(self, function: Callable[..., T], *arguments: Any) -> T:
        """As `run`. The other ranks keep their results for as long as this one's lives."""
        made = self._call(function, arguments, number := next(self._next))
        if self._others:
            self._numbers[id(made)] = number
            weakref.finalize(made, self._drop, id(made))
        return made

    def execute(self, message: bytes) -> None:
        reader: Any = pickle.Unpickler(io.BytesIO(message))
        reader.persistent_load = self._made.__getitem__
        function, arguments, number, dropped = reader.load()
        for each in dropped:
            del self._made[each]
        with torch.inference_mode():
            result = function(*arguments)
        if number:
            self._made[number] = result

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place. For use inside a call."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def check_health(self) -> None:
        if self._failure:
            raise Interrupted(self._failure, "engine_stopped")

    def _call(self, function: Callable[..., T], arguments: tuple[Any, ...], number: int | None) -> T:
        if not self._others:
            return function(*arguments)
        with self._lock, torch.inference_mode():
            self.check_health()
            writer: Any = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
            writer.persistent_id = lambda value: self._numbers.get(id(value))
            writer.dump((function, arguments, number, [self._dropped.popleft() for _ in range(len(self._dropped))]))
            try:
                waits = [send(file.getvalue()) for send in self._others]
                result = function(*arguments)
                for wait in waits:
                    wait()
            except Exception as error:
                # The others may be left in the middle of the call, so no later one could be trusted.
                self._failure = f"The model's ranks are out of step after {type(error).__name__}: {error}"
                raise
        return result

    def _drop(self, identity: int) -> None:
        self._dropped.append(self._numbers.pop(identity))
