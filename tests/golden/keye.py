"""Writes keye.npz from the tiny checkpoints: vLLM 0.32's Keye towers and positions, after the vendor's own sampling
and sizing of frames, and greedy tokens from those through transformers' Qwen3 layers.

It also has vLLM's positions for Qwen's videos. The arguments are folders with keye-vl-utils 1.0.0 and 1.5.2:

.venv-vllm-cpu/bin/python -m tests.golden.keye UTILS_1_0 UTILS_1_5
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRotaryEmbedding
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.models import keye, keye_vl1_5, qwen2_5_vl
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.multimodal.inputs import PlaceholderRange

from tests import tiny, tiny_keye, tiny_mrope
from tests.mixes import MIXES, mix, patch_grids
from tests.mrope_cases import EVERY, TOKENS

MODELS = {"keye": keye.KeyeForConditionalGeneration, "keye_1_5": keye_vl1_5.KeyeVL1_5ForConditionalGeneration}
QWEN = qwen2_5_vl.Qwen2_5_VLForConditionalGeneration


class Reader(list):
    """Stands in for decord, with frames that are already decoded."""

    def __init__(self, _):
        super().__init__(tiny_keye.MEDIA["video"].frames)

    def get_avg_fps(self):
        return tiny_keye.MEDIA["video"].rate

    def get_batch(self, indices):
        return SimpleNamespace(asnumpy=lambda: np.stack([self[index] for index in indices]))


def frames_and_text(name, kind, utils):
    """Runs of frames, each [frames, 3, height, width], the placeholder with {} for pads, and the seconds a frame."""
    media_info = tiny_keye.MEDIA[kind]
    if kind == "image":
        bounds = tiny_keye.PIXELS["min_pixels"], tiny_keye.PIXELS["max_pixels"]
        height, width = keye.smart_resize(media_info.height, media_info.width, 28, *bounds)
        pixels = torch.tensor(np.asarray(media_info.resize((width, height), Image.Resampling.BICUBIC)))
        return [pixels.permute(2, 0, 1)[None]], "{}", 0
    if name == "keye":
        frames, fps = utils["fetch_video"]({"video": "", **media_info.options}, return_video_sample_fps=True)
        return [frames], "{}", 1 / fps
    frames, facts = utils["fetch_video"]({"video": b"", **media_info.options})
    runs, text = [], ""
    for frame, seconds, fast in zip(frames, facts["timestamps"], facts["frame_types"].tolist(), strict=True):
        size = [facts["fast_" * fast + side] for side in ("height", "width")]
        runs.append(F.interpolate(frame[None], size, mode="bilinear", antialias=True))
        text += f"<|frame|>{seconds:.1f}" + ("<|fast_start|>{}<|fast_end|>" if fast else "{}")
    assert set(facts["frame_types"].tolist()) == {0, 1}
    return runs, text, 0


def bare(model_class, config):
    """An instance with no decoder, for its methods."""
    model = model_class.__new__(model_class)
    torch.nn.Module.__init__(model)
    model.config = config
    return model


def encoder(name, config, stored):
    model = bare(MODELS[name], config)
    model.visual = keye.KeyeSiglipVisionModel(config.vision_config)
    model.mlp_AR = model._build_projector(config, config.vision_config)
    ours = {k: v for k, v in stored.items() if k.startswith(("visual.", "mlp_AR.")) and "packing" not in k}
    AutoWeightsLoader(model).load_weights(ours.items())
    for layer in model.modules():
        layer.cpu_linear = F.linear
    return model


def positions(model_class, config, ids, media):
    """`media` are (kind, the indices of its pads, its grids, its seconds a step)."""
    features = []
    for kind, indices, grids, seconds in media:
        is_pad = torch.from_numpy(np.isin(np.arange(indices[0], indices[-1] + 1), indices))
        several = model_class is not QWEN
        data = {f"{kind}_grid_thw": grids if several else grids[0], "second_per_grid_ts": torch.tensor(seconds)}
        data = {key: SimpleNamespace(data=value) for key, value in data.items()}
        place = PlaceholderRange(int(indices[0]), len(is_pad), None if is_pad.all() else is_pad)
        features.append(SimpleNamespace(modality=kind, data=data, mm_position=place))
    placed, delta = bare(model_class, config).get_mrope_input_positions(ids, features)
    assert delta == placed.max() + 1 - len(ids)
    return placed


def greedy(top, stored, tokens, ids, indices, rows, placed):
    text = {key: top[key] for key in (*tiny_mrope.TEXT, "vocab_size", "head_dim", "rms_norm_eps") if key in top}
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**text)).eval()
    assert not model.load_state_dict(stored, strict=False).missing_keys
    rotary = Qwen2_5_VLRotaryEmbedding(hf.Qwen2_5_VLTextConfig(**text, **tiny_mrope.rope(4, 6, 6)))
    x, out = model.model.embed_tokens(torch.tensor(ids)), []
    x[indices] = rows
    for _ in range(TOKENS):
        hidden = x[None]
        for layer in model.model.layers:
            hidden = layer(hidden, position_embeddings=rotary(hidden, placed[:, None]))
        logits = model.lm_head(model.model.norm(hidden[0, -1]))
        out.append(int(logits.index_fill(0, torch.tensor(tiny_mrope.control(tokens)), -torch.inf).argmax()))
        x = torch.cat((x, model.model.embed_tokens.weight[out[-1]][None]))
        placed = torch.cat((placed, (placed.max() + 1).expand(3, 1)), dim=1)
    return out


def answers(name, folder, utils):
    top, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    defaults = {"num_channels": 3, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    config = SimpleNamespace(**top | {"vision_config": SimpleNamespace(**defaults | top["vision_config"])})
    model, tokens = encoder(name, config, stored), hf.PreTrainedTokenizerFast.from_pretrained(folder)
    for kind in tiny_keye.MEDIA:
        runs, text, seconds = frames_and_text(name, kind, utils)
        grids = torch.tensor([(len(run), run.shape[2] // 14, run.shape[3] // 14) for run in runs])
        patches = torch.cat([F.unfold(run / 127.5 - 1, 14, stride=14).mT.reshape(-1, 3, 14, 14) for run in runs])
        rows = torch.cat(model._process_video_embeds("pixel_values_videos", grids, patches))
        text = text.format(*(f"<|{kind}_pad|>" * (int(grid.prod()) // 4) for grid in grids))
        ids = tokens.encode(
            f"<|im_start|>user\nwhat<|vision_start|>{text}<|vision_end|>is this<|im_end|>\n<|im_start|>assistant\n"
        )
        indices = np.flatnonzero(np.array(ids) == top[f"{kind}_token_id"])
        # The vendor places Preview's videos as Qwen2.5-VL does.
        placed = positions(QWEN if name == "keye" else MODELS[name], config, ids, [(kind, indices, grids, seconds)])
        yield f"{kind}_rows", rows[::EVERY]
        yield f"{kind}_prompt", np.int16(ids)
        yield f"{kind}_tokens", greedy(top, stored, tokens, ids, indices, rows, placed)


def mixes(model_class, folder):
    processor, out = tiny.processor(folder), []
    config = SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2, tokens_per_second=2))
    for seed in range(MIXES):
        media, prompt = mix(processor, seed)
        facts = [
            (
                media_info.kind,
                span.indices,
                patch_grids(media_info),
                media_info.clip.step_seconds if media_info.clip else 0,
            )
            for media_info, span in zip(media, prompt.media, strict=True)
        ]
        out.append(positions(model_class, config, prompt.token_ids, facts))
    return torch.cat(out, dim=1).short()


@torch.no_grad()
def main(scratch, *packages):
    os.environ["FORCE_KEYEVL_VIDEO_READER"], sys.modules["decord"] = "decord", SimpleNamespace(VideoReader=Reader)
    golden = {}
    with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))):
        init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        initialize_model_parallel()
        for name, package in zip(MODELS, packages, strict=True):
            (folder := scratch / name).mkdir()
            utils = runpy.run_path(f"{package}/keye_vl_utils/vision_process.py")
            golden |= {f"{name}_{key}": value for key, value in answers(name, tiny_keye.write(name, folder), utils)}
            golden[f"{name}_positions"] = mixes(MODELS[name], folder)
        golden["qwen2_5_vl_positions"] = mixes(QWEN, scratch / "keye")
    np.savez_compressed(Path(__file__).with_suffix(".npz"), **golden)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), *sys.argv[1:])
