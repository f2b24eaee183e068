"""Qwen3-VL-8B with random weights on a GPU: the generic family's throughput on images, beside the tuned family's.

python -m benchmarks.gpu_generic
"""

import tempfile
from pathlib import Path

import numpy as np
import typer

from benchmarks.gpu_qwen3_5 import STREAMS, measure
from benchmarks.qwen3_5_model import write_config
from benchmarks.server import serving

# fmt: off
QWEN3_VL_8B = {
    "architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl", "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_vl_text", "dtype": "bfloat16", "head_dim": 128, "hidden_size": 4096,
        "intermediate_size": 12288, "max_position_embeddings": 262144, "num_attention_heads": 32,
        "num_hidden_layers": 36, "num_key_value_heads": 8, "rope_theta": 5000000, "vocab_size": 151936,
        "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
    },
    "vision_config": {
        "model_type": "qwen3_vl", "deepstack_visual_indexes": [8, 16, 24], "depth": 27, "hidden_size": 1152,
        "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096, "patch_size": 16,
    },
}
# fmt: on


def main(rounds: int = 4, tokens: int = 128) -> None:
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), QWEN3_VL_8B)
        for family in ("tuned", "generic"):
            model = {"source": folder, "weights": "random", "family": family, "engine": "native"}
            model_settings = model | {"placement": "together", "decoder": {"max_running": max(STREAMS)}}
            random = np.random.default_rng(0)
            with serving({"models": {"stock": model_settings}}) as server:
                measure(server.url, random, max(STREAMS), rounds=1, tokens=8)
                for streams in STREAMS:
                    rates[family, streams], _ = measure(server.url, random, streams, rounds, tokens)
    for streams in STREAMS:
        tuned = rates["tuned", streams]
        generic = rates["generic", streams]
        print(f"{streams} streams: tuned {tuned:.2f} requests/s, generic {generic:.2f}, which is {generic / tuned:.0%}")


if __name__ == "__main__":
    typer.run(main)
