"""Starts or joins Ray for `triptych serve` and the job commands, and gives a busy machine time."""

import logging
import os
import sys
from contextlib import suppress
from typing import Any

import psutil
import ray

from deployments.ray_private import without_unused_processes
from triptych.errors import RayStartError

# Ray's raylet gives its agents 15 seconds to start, and `ray.init` gives the raylet 30. Neither has a setting, so the
# only way to wait longer is to start again.
_MAX_ATTEMPTS = 6
# These waits do have settings. Their defaults are 30 and 60 seconds.
_LONGER_WAITS = {"RAY_gcs_server_port_wait_time_s": "120", "RAY_worker_register_timeout_seconds": "300"}


def start_ray(address: str = "local", **options: Any) -> None:
    """`options` go to `ray.init`. Raises `RayStartError` with one line for the user."""
    is_local = address == "local"
    if is_local:
        for name, value in _LONGER_WAITS.items():
            os.environ.setdefault(name, value)
    others = set(psutil.Process().children(recursive=True))
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            with without_unused_processes():
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False, **options)
            return
        except Exception as error:  # Ray's own timeout is a bare Exception.
            cause = " ".join(str(error).split()) or type(error).__name__
        _clean_up(others)
        if not is_local:
            raise RayStartError(f"cannot join the Ray cluster at {address}: {cause}")
        if "timed out" not in cause.lower():
            raise RayStartError(f"Ray did not start: {cause}")
        if attempt < _MAX_ATTEMPTS:
            print(f"Ray is slow to start. Trying again ({attempt + 1} of {_MAX_ATTEMPTS}).", file=sys.stderr)
    raise RayStartError(
        f"Ray did not start in {_MAX_ATTEMPTS} attempts. If the machine is busy, try again when it is less so. "
        "Otherwise see logs/raylet.out in Ray's session folder, by default /tmp/ray/session_latest"
    )


def _clean_up(others: set[psutil.Process]) -> None:
    """When `ray.init` fails, Ray loses track of the processes that it has started, and leaves them running."""
    ray.shutdown()
    started = set(psutil.Process().children(recursive=True)) - others
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(started), timeout=10)
