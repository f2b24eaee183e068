"""The layout stage. It batches pages across requests."""

import asyncio
import io
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue

from PIL import Image
from torch import Tensor

from triptych.documents.layout_model.network import LayoutNetwork
from triptych.documents.layout_model.regions import Detection
from triptych.errors import BadRequest, Interrupted
from triptych.graph.kind import Hardware, LoadedStages
from triptych.models.model import Model
from triptych.runtime.checkpoints.source import Checkpoint
from triptych.runtime.devices.device import Device, claim, loading_threads
from triptych.runtime.health import Failure, Health
from triptych.timing import Stopwatch

_GPU_BATCH_SIZE = 8


@dataclass(frozen=True)
class _Page:
    pixels: Tensor
    size: tuple[int, int]
    result: Future[list[Detection]] = field(default_factory=Future)


class LayoutStage:
    def __init__(self, network: LayoutNetwork, device: Device, batch_size: int | None = None) -> None:
        self._network = network
        self._device = device
        # One page keeps a CPU busy, and a larger batch would stall the stages that share its cores for longer.
        self._batch_size = batch_size or (_GPU_BATCH_SIZE if device.is_gpu else 1)
        self._waiting: SimpleQueue[_Page] = SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "layout")
        self._health = Health("layout")
        self._busy = Stopwatch()
        self._queued = 0
        self._counts = {"pages": 0, "batches": 0}

    def warm_up(self) -> None:
        self._thread.submit(self._probe).result()

    async def detect(self, png: bytes, rotation: int = 0) -> tuple[list[Detection], tuple[int, int]]:
        """The detections on the rotated page, and its size. Cancelling drops a page that has not started."""
        self._queued += 1
        try:
            page = await asyncio.to_thread(self._preprocess, png, rotation)
            self._waiting.put(page)
            self._thread.submit(self._run_next_batch)
            return await asyncio.wrap_future(page.result), page.size
        finally:
            self._queued -= 1

    def check_health(self) -> None:
        self._health.check()

    def stats(self) -> dict[str, int]:
        return {"queued": self._queued, **self._busy.stats(self._queued, self._counts["pages"]), **self._counts}

    def _preprocess(self, png: bytes, rotation: int) -> _Page:
        image = Image.open(io.BytesIO(png)).rotate(90 * rotation, expand=True)
        return _Page(self._network.preprocess(image), image.size)

    def _run_next_batch(self) -> None:
        batch: list[_Page] = []
        while len(batch) < self._batch_size and not self._waiting.empty():
            page = self._waiting.get()
            if page.result.set_running_or_notify_cancel():
                batch.append(page)
        if not batch or not self._run(batch):
            return
        # A page is blamed only if it fails alone, after a blank page has succeeded.
        for page in batch:
            try:
                self._health.probe(self._probe)
            except Interrupted as error:
                page.result.set_exception(error)
                continue
            if failure := self._run([page]):
                page.result.set_exception(
                    BadRequest(f"the layout model failed on it ({failure.cause}).", "layout_failed")
                )

    def _run(self, batch: list[_Page]) -> Failure | None:
        try:
            with self._device.compute_lock(), self._busy.running():
                results = self._network.detect([page.pixels for page in batch], [page.size for page in batch])
        except Exception as error:
            return Failure.logged(error, f"The layout model failed on a batch of {len(batch)}")
        self._counts["batches"] += 1
        self._counts["pages"] += len(batch)
        for page, detections in zip(batch, results, strict=True):
            page.result.set_result(detections)
        return None

    def _probe(self) -> None:
        blank = Image.new("RGB", (64, 64), "white")
        with self._device.compute_lock():
            self._network.detect([self._network.preprocess(blank)], [blank.size])


def load_layout(checkpoint: Checkpoint, model: Model, hardware: Hardware) -> LoadedStages:
    # The model's own dtype does not apply. In bfloat16, a box's edges are exact only to about half a line.
    dtype = model.settings.stage("layout").dtype or "auto"
    device = claim("layout", "float32" if dtype == "auto" else dtype, hardware.gpu_memory, hardware.lock_folder)
    folder = checkpoint.folder(weights=not model.has_random_weights)
    with loading_threads():
        stage = LayoutStage(LayoutNetwork(folder, device, model.has_random_weights), device)
    stage.warm_up()
    return LoadedStages({"layout": stage}, device.runtime_info)
