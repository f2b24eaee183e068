"""The servers that the GPU comparisons start. Each serves a config with random weights, as the model `stock`."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.server import TRIPTYCH_SERVE, Server, serving, vllm_serve

VLLM = "vllm"
_FP8 = {"quantization": "fp8"}
# Our sides, by what they change in a model's settings.
OURS: dict[str, dict[str, Any]] = {
    "native": {},
    "split": {"placement": "split"},
    "generic": {"family": "generic"},
    "fp8": {"decoder": _FP8 | {"kv_cache_dtype": "fp8"}, "encoder": _FP8},
    "fp8-matmuls": {"decoder": _FP8, "encoder": _FP8},
    "fp8-decoder": {"decoder": _FP8},
    "on-vllm": {"engine": "vllm"},
}
_API_SERVERS = 4


@dataclass(frozen=True)
class Setup:
    """`share` is each server's part of the GPU's memory. `vllm_python` is an interpreter that has vLLM."""

    folder: Path
    max_running: int
    share: float = 1.0
    vllm_python: str = sys.executable

    def start(self, side: str) -> AbstractContextManager[Server]:
        """No side drafts: random weights repeat themselves, so the guesses' success would mean nothing."""
        if side == VLLM:
            options = ["--load-format", "dummy", "--max-num-seqs", str(self.max_running), "--max-model-len", "32768"]
            options += ["--limit-mm-per-prompt", '{"image": 8, "video": 0}', "--api-server-count", str(_API_SERVERS)]
            options += ["--gpu-memory-utilization", str(0.9 * self.share)]
            return vllm_serve(str(self.folder), *options, python=self.vllm_python)
        changes = OURS[side]
        model = {"source": str(self.folder), "weights": "random", "engine": "native", "placement": "auto", **changes}
        model["decoder"] = {"max_running": self.max_running, "drafters": [], **changes.get("decoder", {})}
        if self.share < 1:
            model["decoder"]["gpus"] = self.share
        ingress = {"min_replicas": _API_SERVERS}
        python = self.vllm_python if model["engine"] == VLLM else sys.executable
        args = {"models": {"stock": model}, "ingress": ingress, "limits": {"max_requests": 2048}}
        return serving(args, (python, *TRIPTYCH_SERVE[1:]))
