"""sentence-transformers, for the tests and the benchmark. `make install` puts it beside the environment's packages."""

import sys
from pathlib import Path
from typing import Any

_FOLDER = str(Path(sys.prefix, "reference"))


def reference(source: str | Path, reranks: bool = False) -> Any:
    if _FOLDER not in sys.path:
        sys.path.append(_FOLDER)
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return (CrossEncoder if reranks else SentenceTransformer)(str(source), device="cpu")
