"""HunyuanImage-3's published configuration, with a stand-in tokenizer, for random weights."""

import json
from pathlib import Path
from typing import Any

from triptych.text.standin import standin_tokenizer

VAE = {"block_out_channels": [128, 256, 512, 1024, 1024], "layers_per_block": 2, "latent_channels": 32}
VAE |= {"ffactor_spatial": 16, "ffactor_temporal": 4, "scaling_factor": 0.562679178327931}
VIT = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
VIT |= {"patch_size": 16, "num_patches": 256}
CONFIG = {
    "architectures": ["HunyuanImage3ForCausalMM"],
    "vocab_size": 133_120,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attention_head_dim": 128,
    "rope_theta": 10_000.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 12_800,
    "num_experts": 64,
    "moe_topk": 8,
    "num_shared_expert": 1,
    "moe_intermediate_size": 3072,
    "image_base_size": 1024,
    "patch_embed_hidden_dim": 1024,
    "vae": VAE,
    "vit": VIT,
    "vit_processor": {"max_num_patches": 1024},
}
TEXT = {"do_sample": True, "temperature": 0.6, "top_k": 1024, "top_p": 0.95, "flow_shift": 3.0}
INSTRUCT = TEXT | {"sequence_template": "instruct", "bot_task": "think_recaption", "diff_guidance_scale": 2.5}
GENERATION = {
    "base": TEXT | {"sequence_template": "pretrain", "bot_task": "image", "diff_guidance_scale": 5.0},
    "instruct": INSTRUCT,
    "distil": INSTRUCT | {"diff_infer_steps": 8},
}
MARKS = ["<|startoftext|>", "<|endoftext|>", "<pad>", "<boi>", "<eoi>", "<img>", "<cfg>", "<joint_img_sep>"]
MARKS += ["<timestep>", "<guidance>", "<timestep_r>"]
MARKS += [f"<{end}{tag}>" for tag in ("think", "recaption", "answer") for end in ("", "/")]
MARKS += [f"<img_ratio_{number}>" for number in range(33)]


def write_config(folder: Path, variant: str, generation: dict[str, Any] | None = None, **changes: Any) -> Path:
    config = CONFIG | dict.fromkeys(("cfg_distilled", "use_meanflow"), variant == "distil") | changes
    standin_tokenizer(config["vocab_size"], [*MARKS, f"<img_size_{config['image_base_size']}>"]).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION[variant] | (generation or {})))
    return folder
