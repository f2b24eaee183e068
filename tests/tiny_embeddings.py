"""Tiny embedding models and rerankers with random weights, in the layouts of published ones.

`write("embed", folder)` and `write("rerank", folder)` are the plain ones.
"""

import json
import string
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from triptych.graph.client import LocalBackend, StageClient
from triptych.graph.kind import Hardware, TaskContext
from triptych.graph.media_stage import MEDIA, MediaStage, MediaThreads
from triptych.kinds import resolve_model
from triptych.settings import Limits, ModelSettings

WIDTH = 32
MAX_TOKENS = 48
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
# The keys of sentence-transformers/all-MiniLM-L6-v2.
_BERT = _SIZES | {
    "architectures": ["BertModel"], "attention_probs_dropout_prob": 0.1, "gradient_checkpointing": False,
    "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "initializer_range": 0.02, "layer_norm_eps": 1e-12,
    "max_position_embeddings": 64, "model_type": "bert", "pad_token_id": 0, "position_embedding_type": "absolute",
    "type_vocab_size": 2, "use_cache": True,
}  # fmt: skip
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
_QWEN3 = _SIZES | {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64}
_TEXT = _SIZES | {"max_position_embeddings": 24}
_VISION = _SIZES | {"image_size": 32, "patch_size": 8}
CONFIGS = {
    "embed": _BERT,
    # sentence-transformers/all-mpnet-base-v2 has a head's name, and no head's weights.
    "mpnet": _SIZES | {
        "architectures": ["MPNetForMaskedLM"], "bos_token_id": 0, "eos_token_id": 2, "hidden_act": "gelu",
        "layer_norm_eps": 1e-05, "max_position_embeddings": 66, "model_type": "mpnet", "pad_token_id": 1,
        "relative_attention_num_buckets": 32,
    },
    "t5": {
        "architectures": ["T5EncoderModel"], "model_type": "t5", "d_model": WIDTH, "d_ff": 64, "d_kv": 8,
        "num_heads": 4, "num_layers": 2, "is_encoder_decoder": True,
    },
    "qwen3": _QWEN3 | {"architectures": ["Qwen3ForCausalLM"]},
    # cross-encoder/ms-marco-MiniLM-L6-v2.
    "rerank": _BERT | _ONE_LABEL | {
        "architectures": ["BertForSequenceClassification"],
        "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
    },
    "xlm-roberta-rerank": _BERT | _ONE_LABEL | {
        "architectures": ["XLMRobertaForSequenceClassification"], "model_type": "xlm-roberta", "pad_token_id": 1,
        "max_position_embeddings": 66,
    },
    "qwen3-rerank": _QWEN3 | _ONE_LABEL | {"architectures": ["Qwen3ForSequenceClassification"]},
    "clip": {
        "architectures": ["CLIPModel"], "model_type": "clip", "projection_dim": 16, "vision_config": _VISION,
        "text_config": _TEXT | {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0},
    },
    "siglip": {
        "architectures": ["SiglipModel"], "model_type": "siglip", "text_config": _TEXT, "vision_config": _VISION,
    },
    "siglip2": {
        "architectures": ["Siglip2Model"], "model_type": "siglip2", "text_config": _TEXT,
        "vision_config": _SIZES | {"num_patches": 16, "patch_size": 8},
    },
}  # fmt: skip
_IMAGE_PROCESSORS = {
    "clip": ("CLIPImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
    "siglip": ("SiglipImageProcessor", {"size": {"height": 32, "width": 32}}),
    "siglip2": ("Siglip2ImageProcessor", {"patch_size": 8, "max_num_patches": 16}),
}
MEAN = (
    "Pooling",
    {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
)
NORMALIZE = ("Normalize", None)


def write(name, folder, modules=(MEAN, NORMALIZE), transformer=None, **model_config):
    """`modules` follow the Transformer, each as its class's name and its config. Only text embedders have them."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    tokenizer = _tokenizer(name)
    tokenizer.save_pretrained(folder)
    config = json.loads(json.dumps(CONFIGS[name]))
    config.get("text_config", config)["vocab_size"] = len(tokenizer)
    write_json(folder / "config.json", config)
    architecture = "MPNetModel" if name == "mpnet" else config["architectures"][0]
    network = getattr(transformers, architecture)(transformers.AutoConfig.from_pretrained(folder))
    # With transformers' small initial weights, every text would get nearly the same vector.
    for parameter in network.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    network.save_pretrained(folder)
    write_json(folder / "config.json", config)
    if name in _IMAGE_PROCESSORS:
        processor_type, options = _IMAGE_PROCESSORS[name]
        write_json(folder / "preprocessor_config.json", {"image_processor_type": processor_type, **options})
    elif not name.endswith("rerank"):
        write_modules(folder, modules, transformer, **model_config)
    return folder


def write_modules(folder, modules, transformer=None, **model_config):
    write_json(
        folder / "sentence_bert_config.json", transformer or {"max_seq_length": MAX_TOKENS, "do_lower_case": False}
    )
    write_json(folder / "config_sentence_transformers.json", model_config)
    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(modules, 1):
        path = f"{index}_{name}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"})
        if config is not None:
            write_json(folder / path / "config.json", config)
        if name == "Dense":
            shape = (config["out_features"], config["in_features"])
            tensors = {"linear.weight": torch.randn(shape) / 6}
            if config.get("bias", True):
                tensors["linear.bias"] = torch.randn(shape[0])
            if config.get("use_residual"):
                tensors["residual.weight"] = torch.randn(shape) / 6
            save_file(tensors, folder / path / "model.safetensors")
        if name == "LayerNorm":
            tensors = {f"norm.{key}": torch.randn(config["dimension"]) for key in ("weight", "bias")}
            save_file(tensors, folder / path / "model.safetensors")
    write_json(folder / "modules.json", entries)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _tokenizer(name):
    """WordPiece with a token for each character, so that a text's length is easy to set."""
    model_type = CONFIGS[name]["model_type"]
    first = ["[UNK]", "[PAD]"] if CONFIGS[name].get("pad_token_id") == 1 else ["[PAD]", "[UNK]"]
    characters = string.ascii_letters + string.digits
    tokens = [*first, "[CLS]", "[SEP]", "[MASK]", *characters, *string.punctuation, *(f"##{c}" for c in characters)]
    inputs = ["input_ids"] if model_type.startswith("siglip") else ["input_ids", "attention_mask"]
    return transformers.BertTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        do_lower_case=False,
        model_max_length=24 if name in _IMAGE_PROCESSORS else 64,
        model_input_names=[*inputs, "token_type_ids"] if model_type == "bert" else inputs,
        padding_side="left" if name == "qwen3" else "right",
    )


def load(source, limits=None, **settings):
    """Returns the model's task, which runs in this process, and its stage."""
    kind = resolve_model("tiny", ModelSettings(source=str(source), **settings))
    limits = limits or Limits()
    stages = kind.load_stages(("encoder",), Hardware(0, Path(tempfile.mkdtemp()))).stages
    media = MediaStage(kind.load_processor(limits, None), MediaThreads(1))
    (task,) = kind.tasks(TaskContext(kind.model, StageClient(LocalBackend({MEDIA: media, **stages})), limits))
    return task, stages["encoder"]
