"""Keye-VL's config at full size and a stand-in tokenizer, with no weights."""

import json
from pathlib import Path
from typing import Any

from triptych.text.standin import standin_tokenizer

KEYE_DECODER = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
}
_CONTROL = [f"<|{name}|>" for name in ("image_pad", "video_pad", "vision_start", "vision_end")]
_CONTROL += ["<|frame|>", "<|fast_start|>", "<|fast_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_config(folder: Path, version: str, layers: int | None = None, tower: Any = None, **decoder: Any) -> Path:
    """`version` is Keye or KeyeVL1_5. The other arguments make a smaller model."""
    tokenizer = standin_tokenizer((KEYE_DECODER | decoder)["vocab_size"], _CONTROL)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    config = KEYE_DECODER | decoder | {
        "architectures": [f"{version}ForConditionalGeneration"],
        "model_type": version,
        "num_hidden_layers": layers or KEYE_DECODER["num_hidden_layers"],
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": _TOWER | (tower or {}) | {"num_hidden_layers": layers or 27},
        **{f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}_pad|>") for kind in ("image", "video")},
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")
    return folder
