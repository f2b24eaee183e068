"""Importing this module imports Ray Serve, without pandas and without pauses for the garbage collector.

`triptych serve` imports it first, and has Ray import it in each new worker. Ray starts some workers ahead of need, so
Serve's controller and its proxy then do their imports at the same time, and not one after the other.
"""

import gc
import importlib
import os
import sys


def _import_serve() -> None:
    # Serve imports pandas if it can, but only to turn a DataFrame into JSON, which none of our routes returns.
    hides_pandas = "pandas" not in sys.modules
    if hides_pandas:
        sys.modules["pandas"] = None  # type: ignore[assignment]
    # Ray limits a worker's threads only at its first task, and NumPy would by then have started one for each core.
    limits_blas = not os.environ.keys() & {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"}
    if limits_blas:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.disable()
    try:
        importlib.import_module("ray.serve")
    finally:
        # Modules are never garbage, so the collector need not walk through them again.
        gc.freeze()
        gc.enable()
        if limits_blas:
            del os.environ["OPENBLAS_NUM_THREADS"]
        if hides_pandas:
            del sys.modules["pandas"]


_import_serve()
