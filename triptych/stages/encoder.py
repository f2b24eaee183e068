"""The encoder stage: pieces in, embeddings out, batched across requests."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from triptych.adapters.tower import TowerAdapters
from triptych.devices.device import Device
from triptych.devices.towers import fastest_attention, tune_tower
from triptych.devices.transfer import to_embeddings
from triptych.errors import Unavailable
from triptych.families.vision import VisionFamily
from triptych.settings import MIB
from triptych.timing import Stopwatch
from triptych.types import Embeddings

_TILE_BYTES = 3 * 512 * 512


class _Piece(NamedTuple):
    pixels: np.ndarray
    adapter: str | None
    result: asyncio.Future[Embeddings]


class Encoder:
    def __init__(self, family: VisionFamily, device: Device) -> None:
        self._device, self._tower = device, family.load_tower(device)
        self._adapters = TowerAdapters(self._tower, family.model.adapters.values(), family.encoder_tensor)
        tune_tower(self._tower, device)
        # One such tile keeps a CPU busy, and a longer turn would stall the decoder's streams for longer.
        self._batch_bytes = _TILE_BYTES * min(max(device.memory // (256 * MIB), 1), 32)
        self._queue: deque[_Piece] = deque()
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._draining: asyncio.Task[None] | None = None
        self._busy, self._done_bytes = Stopwatch(), 0
        self._counts = {"encoded": 0, "pieces": 0, "batches": 0}

    async def encode(self, pieces: list[np.ndarray], adapter: str | None = None) -> Embeddings:
        """Cancelling drops the pieces that have not started."""
        results: list[asyncio.Future[Embeddings]] = [asyncio.get_running_loop().create_future() for _ in pieces]
        self._queue.extend(_Piece(piece, adapter, result) for piece, result in zip(pieces, results, strict=True))
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            rows = await asyncio.gather(*results)
        finally:
            for result in results:
                result.cancel()
        self._counts["encoded"] += 1
        return Embeddings(np.concatenate([part.data for part in rows]), rows[0].dtype)

    def stats(self) -> dict[str, int]:
        queued = [piece.pixels.nbytes for piece in self._queue if not piece.result.done()]
        return {"queued": len(queued), **self._busy.stats(sum(queued), self._done_bytes), **self._counts}

    async def _drain(self) -> None:
        while batch := self._next_batch():
            results = [piece.result for piece in batch]
            try:
                outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, batch)
            except Exception as error:
                failure = Unavailable(f"The encoder failed: {type(error).__name__}: {error}", "encoder_failed")
                for result in results:
                    if not result.done():
                        result.set_exception(failure)
                continue
            self._counts["batches"] += 1
            self._counts["pieces"] += len(batch)
            self._done_bytes += sum(piece.pixels.nbytes for piece in batch)
            for result, rows in zip(results, outputs, strict=True):
                if not result.done():
                    result.set_result(rows)

    def _next_batch(self) -> list[_Piece]:
        """A batch runs under one adapter."""
        batch: list[_Piece] = []
        room = self._batch_bytes
        while self._queue:
            piece = self._queue[0]
            if batch and (piece.pixels.nbytes > room or piece.adapter != batch[0].adapter):
                break
            if not self._queue.popleft().result.done():
                batch.append(piece)
                room -= piece.pixels.nbytes
        return batch

    @torch.inference_mode()
    def _run(self, batch: list[_Piece]) -> list[Embeddings]:
        self._adapters.active = batch[0].adapter
        with self._device.turn(), self._busy.running(), fastest_attention():
            rows = self._tower([torch.tensor(piece.pixels, device=self._device.torch) for piece in batch])
            return [to_embeddings(part) for part in torch.cat(rows).cpu().split([len(part) for part in rows])]
