"""Processes that each hold a part of one network, and run the same calls in the same order.

Only rank 0 decides anything. It sends each call to the other ranks, and then runs the call itself.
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
from triptych.runtime import torch_private

T = TypeVar("T")
# Sends a call to another rank's `execute`, and returns a way to wait for its end.
Send = Callable[[bytes], Callable[[], object]]


class Ranks:
    """By default there is one rank, and `run` and `make` simply call their function."""

    def __init__(self, rank: int = 0, size: int = 1, others: Sequence[Send] = ()) -> None:
        self.rank = rank
        self.size = size
        self._others = others
        self._lock = threading.Lock()
        self._failure = ""
        # Each result of `make` has a number, which stands for it in later calls. Number 0 is this object.
        self._next_number = count(1)
        self._number_by_id = {id(self): 0}  # on rank 0
        self._object_by_number: dict[int, Any] = {0: self}  # on the other ranks
        # The objects with these numbers have died on rank 0. The next call tells the other ranks.
        self._dropped: deque[int] = deque()

    def join(self, address: str, on_gpu: bool) -> None:
        """Returns once all ranks have joined. Each sees only its own GPU."""
        backend = "nccl" if on_gpu else "gloo"
        device = torch.device("cuda", 0) if on_gpu else None
        dist.init_process_group(backend, address, rank=self.rank, world_size=self.size, device_id=device)

    def leave(self) -> None:
        """NCCL's orderly shutdown would wait for the other ranks, which may be gone."""
        if dist.is_initialized() and dist.get_backend() == "nccl":
            torch_private.abort_process_group()
        elif dist.is_initialized():
            dist.destroy_process_group()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function` on every rank. In place of this object, or one from `make`, each rank gets its own."""
        return self._call(function, arguments, None)

    def make(self, function: Callable[..., T], *arguments: Any) -> T:
        """Like `run`, but the other ranks keep their results for as long as this rank's result lives."""
        number = next(self._next_number)
        made = self._call(function, arguments, number)
        if self._others:
            self._number_by_id[id(made)] = number
            weakref.finalize(made, self._drop, id(made))
        return made

    def execute(self, message: bytes) -> None:
        """Runs a call that rank 0 has sent."""
        reader: Any = pickle.Unpickler(io.BytesIO(message))
        reader.persistent_load = self._object_by_number.__getitem__
        function, arguments, number, dropped = reader.load()
        for each in dropped:
            del self._object_by_number[each]
        with torch.inference_mode():
            result = function(*arguments)
        if number:
            self._object_by_number[number] = result

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums over all ranks, in place. Use it only inside a function that every rank runs."""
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
            file = io.BytesIO()
            writer: Any = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
            writer.persistent_id = lambda value: self._number_by_id.get(id(value))
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            writer.dump((function, arguments, number, dropped))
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
        self._dropped.append(self._number_by_id.pop(identity))
