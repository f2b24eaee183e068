"""Nemotron 3.5 Parse's config and a stand-in tokenizer, with no weights."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<s>", "<pad>", "</s>", "<predict_bbox>", "<predict_classes>", "<output_markdown>", "<predict_text_in_pic>"]
SPECIAL += [f"<class_{name}>" for name in ("Text", "Title", "Picture", "Page-header", "List-item")]
SPECIAL += [f"<{axis}_{step / 100}>" for axis in "xy" for step in range(100)]

FULL_DECODER = {
    "vocab_size": 72512, "d_model": 1024, "decoder_layers": 10, "decoder_ffn_dim": 4096, "decoder_attention_heads": 16,
    "self_attention_kv_heads": 8,
}  # fmt: skip


def write_config(
    folder: Path,
    decoder: dict[str, Any] = FULL_DECODER,
    tower: str = "vit_so400m_patch16_224",
    image_size: tuple[int, int] = (2048, 1664),
    context: int = 16384,
) -> Path:
    """The defaults are the published sizes."""
    flags = {"causal_vision_prefix": True, "add_cross_attention": False, "scale_embedding": True}
    teachers = [{"name": name, "use_summary": name != "c"} for name in "abc"]
    args = {"model": tower, "cpe_max_size": image_size[0], "register_multiple": 10}
    config = {
        "architectures": ["RadioMBartPrefixForCausalLM"],
        "model_type": "nemotron_parse",
        "auto_map": {"AutoConfig": "remote.Config"},
        "decoder": {**decoder, **flags, "activation_function": "gelu"},
        "encoder": {"patch_size": 16, "args": args | {"teachers": teachers, "cls_token_per_teacher": True}},
        "image_size": image_size,
        "max_sequence_length": context,
        "navit_packing": True,
        "num_extra_heads": 1,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġt{number}" for number in range(len(tokens), decoder["vocab_size"])]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


def write_tiny_config(folder: Path) -> Path:
    """A model that a CPU can run, for a rehearsal."""
    decoder = FULL_DECODER | {"vocab_size": 512, "d_model": 128, "decoder_layers": 1}
    return write_config(folder, decoder, "vit_small_patch16_224", (128, 128))
