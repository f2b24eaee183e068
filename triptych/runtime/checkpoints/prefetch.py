"""Reads a checkpoint's weights into the system's page cache, while Serve starts or a replica imports torch."""

import threading
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import try_to_load_from_cache

from triptych.runtime.checkpoints.source import Checkpoint

# A disk reaches its full rate only with several reads in flight.
_THREADS = 4
_READ_BYTES = 16 * 2**20


def prefetch(checkpoint: Checkpoint) -> list[threading.Thread]:
    """Starts the threads that read what is already on this machine, unless that would crowd its memory."""
    folder = Path(checkpoint.source)
    if checkpoint.on_hub:
        config = try_to_load_from_cache(checkpoint.source, checkpoint.config_file, revision=checkpoint.revision)
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    sizes = {path: path.stat().st_size for path in sorted(folder.glob("model*.safetensors")) if path.is_file()}
    if not sizes or sum(sizes.values()) > psutil.virtual_memory().available / 2:
        return []
    reads = [(path, offset) for path, size in sizes.items() for offset in range(0, size, _READ_BYTES)]
    threads = [threading.Thread(target=_read, args=(reads[first::_THREADS],), daemon=True) for first in range(_THREADS)]
    for thread in threads:
        thread.start()
    return threads


def _read(reads: list[tuple[Path, int]]) -> None:
    buffer = bytearray(_READ_BYTES)
    # The load itself reports a file that cannot be read.
    with suppress(OSError):
        for path, offset in reads:
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                file.readinto(buffer)
