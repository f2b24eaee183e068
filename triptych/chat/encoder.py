"""The encoder stage, which turns pieces of images and clips into embeddings. It batches them across requests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import numpy as np
import torch
from PIL import Image
from torch import nn

from triptych.chat.encoder_queue import Batch, EncoderQueue, EncoderRequest
from triptych.errors import BadRequest, Interrupted, TriptychError, Unavailable
from triptych.models.adapters.encoder import EncoderAdapters
from triptych.models.family import Family
from triptych.models.multimodal import MultimodalProcessor
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.encoder_graphs import capture_encoder_graphs
from triptych.runtime.devices.encoder_tuning import fastest_attention, tune_encoder
from triptych.runtime.devices.launch_priority import give_way
from triptych.runtime.devices.quantization import quantize_encoder
from triptych.runtime.devices.transfer import concatenate, keep_on_device, to_embeddings, upload_piece
from triptych.runtime.health import Failure, Health
from triptych.settings import MIB
from triptych.timing import Stopwatch
from triptych.types import Embeddings

_TILE_BYTES = 3 * 512 * 512
# A larger piece, such as a video whose frames attend to each other, takes seconds.
# Other batches run between its layers.
_MAX_BATCH_BYTES = 32 * _TILE_BYTES
_PROBE_SIZE = (64, 64)
_PROBE_AUDIO_FRAMES = 20
# A GPU loads each kernel at its first use, and picks other kernels for a photo than for the probe.
_GPU_WARM_UP_SIZE = (1024, 768)


class Encoder:
    def __init__(self, family: Family, device: Device) -> None:
        assert family.encoder
        self._processor: MultimodalProcessor = family.encoder.processor
        self._device = device
        self._network = family.encoder.load(device)
        self._adapters = EncoderAdapters(self._network, family.model.adapters.values(), family.encoder.checkpoint_name)
        if family.model.settings.encoder.quantization:
            quantize_encoder(self._network, device)
        tune_encoder(self._network, device)
        for layers in self._network.modules():
            if isinstance(layers, nn.ModuleList):
                for layer in layers:
                    layer.register_forward_pre_hook(self._between_layers)
        # One tile keeps a CPU busy, and a larger batch would stall the decoder's streams for longer.
        tiles = max(device.memory // (256 * MIB), 1)
        scale = family.encoder.bytes_per_value if device.is_gpu else 1
        self._max_batch_bytes = _MAX_BATCH_BYTES * scale
        self._queue = EncoderQueue(min(tiles * _TILE_BYTES * scale, self._max_batch_bytes))
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._health = Health("encoder")
        self._held_contexts = ExitStack()
        # On a stream of its own, it never waits for the steps that a decoder in this process has queued.
        self._stream = torch.cuda.Stream() if device.is_gpu else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._interleaving = False
        self._busy = Stopwatch()
        self._done_bytes = 0
        self._largest_done_bytes = 0
        self._counts = {"encoded": 0, "pieces": 0, "batches": 0}

    def warm_up(self) -> None:
        """Compiles and loads the kernels before the first request. It leaves no trace in the counts."""
        self._thread.submit(self._probe).result()
        if self._device.is_gpu:
            self._thread.submit(self._capture_graphs).result()
            _, pieces = self._processor.prepare("warm-up", Image.new("RGB", _GPU_WARM_UP_SIZE), "auto")
            self._thread.submit(self._try_forward, pieces, None).result()
        self._busy = Stopwatch()

    async def encode(self, pieces: list[np.ndarray], adapter: str | None = None, on_device: bool = False) -> Embeddings:
        """Cancelling drops the pieces that have not started. `on_device` is for a decoder in this process."""
        assert pieces
        give_way()
        request = EncoderRequest(pieces, adapter, on_device)
        self._queue.requests.append(request)
        # Requests that arrive in the same iteration of the event loop can then share the first batch.
        asyncio.get_running_loop().call_soon(self._thread.submit, self._drain)
        try:
            await asyncio.wrap_future(request.finished)
        finally:
            self._queue.requests.remove(request)
        self._counts["encoded"] += 1
        if len(request.outputs) == 1:
            return request.outputs[0]
        # A long video's embeddings take hundreds of megabytes.
        return await asyncio.to_thread(concatenate, request.outputs)

    def count_lookup(self, is_hit: bool) -> None:
        """For a cache in this replica. The graph's own cache reports its lookups itself."""
        self._counts["cache_lookups"] = self._counts.get("cache_lookups", 0) + 1
        self._counts["cache_hits"] = self._counts.get("cache_hits", 0) + is_hit

    def check_health(self) -> None:
        self._health.check()

    def stats(self) -> dict[str, int]:
        requests = self._queue.unfinished()
        queued = sum(len(request.remaining) for request in requests)
        queued_bytes = sum(request.remaining_bytes for request in requests)
        return {"queued": queued, **self._busy.stats(queued_bytes, self._done_bytes), **self._counts}

    def _drain(self) -> None:
        try:
            while batch := self._queue.next_batch():
                self._health.check()
                self._run_isolating_faults(batch)
        except Interrupted as error:
            for request in self._queue.unfinished():
                request.fail(error)

    def _run_isolating_faults(self, batch: Batch) -> None:
        """A batch that fails is halved until it fits in memory, or until the piece at fault is alone."""
        batch = [(request, piece) for request, piece in batch if not request.finished.done()]
        if not batch or not self._run(batch):
            return
        if len(batch) > 1:
            self._run_isolating_faults(batch[: len(batch) // 2])
            self._run_isolating_faults(batch[len(batch) // 2 :])
            return
        # A piece is blamed only if it fails both before and after the probe succeeds.
        self._health.probe(self._probe)
        if failure := self._run(batch):
            request, piece = batch[0]
            request.fail(self._error_for(piece, failure))

    def _error_for(self, piece: np.ndarray, failure: Failure) -> TriptychError:
        if not failure.out_of_memory:
            return BadRequest(f"the encoder cannot take this input ({failure.cause}).", "encoding_failed")
        if piece.nbytes <= self._largest_done_bytes:
            # Pieces of this size have fitted before, so something else has taken the memory.
            return Unavailable(f"The encoder is short of memory: {failure.cause}", "encoder_failed")
        return BadRequest(
            "it is too large for the encoder's memory. Send it smaller, or with detail 'low'.", "encoding_failed"
        )

    def _run(self, batch: Batch) -> Failure | None:
        """Gives each request its embeddings. A failure leaves the requests as they were."""
        pieces = [piece for _, piece in batch]
        self._interleaving = pieces[0].nbytes > self._max_batch_bytes
        outputs = self._try_forward(pieces, batch[0][0].adapter, batch[0][0].on_device)
        self._interleaving = False
        if isinstance(outputs, Failure):
            return outputs
        self._counts["batches"] += 1
        self._counts["pieces"] += len(pieces)
        for (request, piece), embeddings in zip(batch, outputs, strict=True):
            self._done_bytes += piece.nbytes
            self._largest_done_bytes = max(self._largest_done_bytes, piece.nbytes)
            request.add_output(embeddings)
        return None

    def _try_forward(
        self, pieces: list[np.ndarray], adapter: str | None, on_device: bool = False
    ) -> list[Embeddings] | Failure:
        try:
            return self._forward(pieces, adapter, on_device)
        except Exception as error:
            failure = Failure.logged(error, f"The encoder failed on a batch of {len(pieces)}")
        failure.free_memory()
        return failure

    @torch.inference_mode()
    def _forward(self, pieces: list[np.ndarray], adapter: str | None, on_device: bool = False) -> list[Embeddings]:
        give_way()
        with self._held_contexts:
            self._take_device(adapter)
            # An oversized piece waits for the GPU after each layer.
            with nullcontext() if self._interleaving else self._device.launching():
                embeddings = self._network([upload_piece(piece, self._device.torch) for piece in pieces])
            outputs = [keep_on_device(part) if on_device else to_embeddings(part) for part in embeddings]
            if self._stream:
                self._stream.synchronize()
            return outputs

    def _take_device(self, adapter: str | None) -> None:
        self._adapters.active = adapter
        for context in (self._device.compute_lock(), self._busy.running(), fastest_attention()):
            self._held_contexts.enter_context(context)
        if self._stream:
            self._held_contexts.enter_context(torch.cuda.stream(self._stream))

    def _between_layers(self, layer: nn.Module, inputs: object) -> None:
        """Pauses an oversized piece, for one batch of smaller ones and for any stage that shares the cores."""
        if not self._interleaving:
            return
        if self._device.is_gpu:
            # Otherwise all its layers would be queued on the GPU at once, ahead of any later batch.
            torch.cuda.current_stream().synchronize()
        adapter = self._adapters.active
        self._held_contexts.close()
        batch = self._queue.next_batch(self._max_batch_bytes)
        # A batch that fails here may only lack the memory that the paused piece holds, so it waits for that to end.
        failure = self._run(batch) if batch else None
        self._interleaving = failure is None
        self._take_device(adapter)

    @torch.inference_mode()
    def _capture_graphs(self) -> None:
        with self._held_contexts:
            self._take_device(None)
            capture_encoder_graphs(self._network, self._device, lambda: self._adapters.active is not None)

    def _probe(self) -> None:
        """Encodes a small image, and a short silence if the model takes audio."""
        _, pieces = self._processor.prepare("probe", Image.new("RGB", _PROBE_SIZE), "low")
        if "audio" in self._processor.model.family_spec.modalities:
            bands = self._processor.config.audio_config.num_mel_bins
            pieces.append(np.zeros((bands, _PROBE_AUDIO_FRAMES), np.float32))
        self._forward(pieces, None)
