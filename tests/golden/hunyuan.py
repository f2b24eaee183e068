"""Writes hunyuan.npz: the tiny checkpoint's parts and sequences, by vllm-omni 0.30.0.

uv pip install --no-deps --target /tmp/omni vllm-omni==0.30.0 einops
PYTHONPATH=/tmp/omni .venv/bin/python -m tests.golden.hunyuan

The parts that are used are plain torch. The engine that their files also import is replaced by mocks.
"""

import json
import sys
import tempfile
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast, Siglip2ImageProcessor

from benchmarks.hunyuan_model import write_config
from tests.pictures import noise
from tests.tiny_hunyuan import CONFIG, HEAD, PROMPT, SEQUENCES, SLOTS, VAE, VIT, WIDTH, seeded

PACKAGE = "vllm_omni.diffusion.models.hunyuan_image3"
REAL = (f"{PACKAGE}.", "vllm_omni.model_executor.layers.timestep_embedding")


class Mocks:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("vllm", "vllm_omni", "cache_dit") and not name.startswith(REAL):
            found = PathFinder.find_spec(name, path) if name.startswith("vllm_omni") else None
            spec = ModuleSpec(name, self, is_package=True)
            spec.submodule_search_locations = list((found and found.submodule_search_locations) or [])
            return spec

    def create_module(self, spec):
        module = ModuleType(spec.name)
        module.__getattr__ = lambda name: getattr(MagicMock(**{f"{name}.is_cuda.return_value": False}), name)
        return module

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Mocks())
autoencoder, omni, tokens, layout = (
    import_module(f"{PACKAGE}.{name}")
    for name in ("autoencoder", "hunyuan_image3_transformer", "hunyuan_image3_tokenizer", "request_layout")
)


@torch.no_grad()
def parts():
    channels, inner = VAE["latent_channels"], CONFIG["patch_embed_hidden_dim"]
    embedders = ("timestep_emb", "time_embed", "time_embed_2", "guidance_emb", "timestep_r_emb")
    aligner = {"projector_type": "mlp_gelu", "input_dim": VIT["hidden_size"], "n_embed": WIDTH, "depth": 2}
    model = torch.nn.ModuleDict(
        {
            "vae": autoencoder.AutoencoderKLConv3D(3, 3, sample_size=64, sample_tsize=8, **VAE),
            "patch_embed": omni.UNetDown(1, channels, WIDTH, inner, WIDTH),
            "final_layer": omni.UNetUp(1, WIDTH, WIDTH, inner, channels, out_norm=True),
            "vision_aligner": omni.LightProjector(aligner),
            **{name: omni.TimestepEmbedder(WIDTH) for name in embedders},
        }
    ).eval()
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    model.load_state_dict({name: seeded(name, shape) for name, shape in shapes.items()})
    latents, times = seeded("latents", (2, channels, 3, 5)) * 8, torch.tensor([1000.0, 57.7])
    spread = model.vae.encode(seeded("pixels", (1, 3, 12, 20)) * 12).latent_dist
    return {
        "shapes": json.dumps(shapes),
        "mean": spread.mean[:, :, 0],
        "deviation": spread.std[:, :, 0],
        "decoded": model.vae.decode(latents[:, :, None] / VAE["scaling_factor"]).sample[:, :, 0],
        "slots": model.patch_embed(latents, model.time_embed(times))[0],
        "velocity": model.final_layer(seeded("rows", (2, 15, WIDTH)) * 30, model.time_embed_2(times), 3, 5),
        "aligned": model.vision_aligner(seeded("seen", (3, VIT["hidden_size"])) * 6),
        **{name: model[name](times) for name in embedders},
    }


def image_info(kind, size, **more):
    sizes = omni.ResolutionGroup(CONFIG["image_base_size"])
    base, index = sizes.get_base_size_and_ratio_index(*size)
    columns, rows = (side // VAE["ffactor_spatial"] for side in sizes.get_target_size(*size))
    return omni.ImageInfo(kind, token_width=columns, token_height=rows, base_size=base, ratio_index=index, **more)


def message(role, content):
    if isinstance(content, str):
        return {"role": role, "type": "text", "content": content}
    processor = Siglip2ImageProcessor(patch_size=VIT["patch_size"], max_num_patches=SLOTS)
    rows, columns = map(int, processor(noise(0, content))["spatial_shapes"][0])
    seen = omni.ImageInfo("siglip2", token_width=columns, token_height=rows, image_token_length=SLOTS)
    return {"role": role, "type": "joint_image", "content": omni.JointImageInfo(image_info("vae", content), seen)}


def sequence(wrapper, variant, history, references, order, size):
    turns = [("system", order["system_prompt"])] if "system_prompt" in order else []
    # The vendor puts an earlier answer's text in tags. vllm-omni leaves that to its caller.
    turns += [
        (role, f"<answer>{part}</answer>" if (role, type(part)) == ("assistant", str) else part)
        for role, part in history
    ]
    turns += [*(("user", reference) for reference in references), ("user", PROMPT)]
    tags = {"reasoning": "think", "revised_prompt": "recaption"}
    if written := "".join(f"<{tag}>{order[key]}</{tag}>" for key, tag in tags.items() if key in order):
        turns.append(("assistant", written))
    distil = dict.fromkeys(("add_guidance_token", "add_timestep_r_token"), variant == "distil")
    image = {"role": "assistant", "type": "gen_image", "content": image_info("gen_image", size, **distil)}
    result = wrapper.apply_chat_template(
        batch_message_list=[[*(message(*turn) for turn in turns), image]],
        mode="gen_image",
        sequence_template="pretrain" if variant == "base" else "instruct",
        cfg_factor=2,
    )
    output, grids = result["output"], layout.build_hunyuan_batch_rope_image_info(result["output"], result["sections"])
    _, _, places = omni.build_2d_rope(output.tokens.shape[1], HEAD, grids[0], return_all_pos=True)
    whole = [(each.start, each.stop) for each in output.joint_image_slices[0] + output.gen_image_slices[0]]
    return {"tokens": output.tokens.short(), "positions": places[:, 0].short(), "whole": whole}


def main(folder):
    file = str(write_config(folder, "base", **CONFIG) / "tokenizer.json")
    wrapper = tokens.TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<|startoftext|>"))
    arrays = parts() | {"sizes": [(size.width, size.height) for size in omni.get_cached_resolution_group(1024).data]}
    arrays["turns"] = torch.stack(omni.build_2d_rope(11, HEAD, [(slice(3, 9), (2, 3))]), dim=1)
    for name, case in SEQUENCES.items():
        arrays |= {f"{name}.{key}": value for key, value in sequence(wrapper, *case).items()}
    np.savez_compressed(Path(__file__).with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
