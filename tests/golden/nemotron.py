"""Writes nemotron.npz: the small checkpoint's pages through the official vLLM 0.35's encoder and neck.

CUDA_VISIBLE_DEVICES= VLLM_TARGET_DEVICE=cpu .venv-vllm/bin/python -m tests.golden.nemotron
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.models.nemotron_parse3_5 import RadioWithNeck

from tests import tiny_parse


def patches(size):
    canvas = np.full((-(-size[0] // 16) * 16, -(-size[1] // 64) * 64, 3), 255.0)
    canvas[: size[0], : size[1]] = tiny_parse.pixels(size)
    normal = torch.from_numpy((canvas / 255 - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD).float().permute(2, 0, 1)
    return F.unfold(normal, 16, stride=16).T, canvas.shape[:2]


@torch.no_grad()
def main(folder):
    top = json.loads((tiny_parse.write(folder) / "config.json").read_text())
    parts = {name: SimpleNamespace(**top[name]) for name in ("encoder", "decoder")}
    sizes = {"vision_spatial_dim": tiny_parse.TOWER, "vision_summary_dim": 2 * tiny_parse.TOWER}
    with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))):
        init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        initialize_model_parallel()
        model = RadioWithNeck(SimpleNamespace(**top | parts | sizes))
        stored = {k[8:]: v for k, v in load_file(folder / "model.safetensors").items() if k.startswith("encoder.")}
        model.model_encoder.load_weights({k[14:]: v for k, v in stored.items() if k.startswith("model_encoder.")})
        model.load_state_dict(stored, strict=False)
        for layer in model.modules():
            layer.cpu_linear = F.linear  # The wheel has no CPU kernels.
        pixels, padded = zip(*map(patches, tiny_parse.SIZES), strict=True)
        rows = model(torch.cat(pixels), list(padded), tiny_parse.SIZES)
    np.savez(Path(__file__).with_suffix(".npz"), *rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
