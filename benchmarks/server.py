"""A server started as a user starts it, for benchmarks and tests."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from graphs.greeting import poll_health

TRIPTYCH_SERVE = (sys.executable, "-m", "graphs.cli", "serve")


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    log: Path

    def memory(self) -> int:
        """Bytes in all of its processes, with shared pages counted once."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.rss)
        return total


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(
    args: dict[str, Any], command: Sequence[str] = TRIPTYCH_SERVE, env: dict[str, str] | None = None, **application: Any
) -> Iterator[Server]:
    """`args` are the application's args, and `application` its other keys."""
    port = free_port()
    config = {
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": [{"name": "triptych", "import_path": "graphs.app:build", "args": args, **application}],
    }
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "config.yaml"), Path(folder, "server.log")
        path.write_text(yaml.safe_dump(config))
        with log.open("w") as output:
            process = psutil.Popen([*command, str(path)], stdout=output, stderr=subprocess.STDOUT, env=env)
        try:
            server, deadline = Server(f"http://127.0.0.1:{port}", process, log), time.monotonic() + 600
            while (poll_health(server.url) or {"status": "loading"})["status"] == "loading":
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.5)
            yield server
        finally:
            _stop(process)


def _stop(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=30)[1]:
            survivor.kill()
