"""Reads PDFs with other parsers, which are installed in an environment of their own."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

PEERS = ("pymupdf4llm", "liteparse", "pdftext", "docling-parse")


@dataclass(frozen=True)
class PeerResult:
    """One file's Markdown, page by page. If the peer failed, the pages are empty and `error` says why."""

    pages: list[str]
    cpu_seconds: float
    wall_seconds: float
    error: str = ""


def read_with_peer(python: Path, peer: str, pdfs: list[Path]) -> list[PeerResult]:
    """Returns a result for each file, from one process. The times leave out imports and one warm-up page."""
    if peer not in PEERS:
        raise ValueError(f"Unknown peer {peer!r}. The peers are {', '.join(PEERS)}.")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results.json"
        # Isolated mode keeps this folder's modules from hiding the peers' own.
        command = [python, "-I", Path(__file__).with_name("peer_worker.py"), peer, output]
        paths = json.dumps([str(pdf) for pdf in pdfs])
        process = subprocess.run(command, input=paths, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise RuntimeError(f"{peer} ended with status {process.returncode}:\n{process.stderr[-2000:]}")
        return [PeerResult(**result) for result in json.loads(output.read_text("utf-8"))]
