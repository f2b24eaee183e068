"""Tiny random checkpoints of transformers' vision-language architectures, each with its own processor.

A config is the architecture's default, which transformers takes from a published checkpoint, with its widths and depths
cut. Image and patch sizes and the decoder's head size stay, so that the default processor and RoPE's sections fit.
"""

import copy
import inspect
import json
import re
from functools import lru_cache

import torch
import transformers as hf
from transformers.models.auto import image_processing_auto, modeling_auto, processing_auto, video_processing_auto

from tests import tiny

MODEL_TYPES = list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
TEXT_WIDTH = 256
VISION_WIDTH = 64
WINDOW = 24
_WIDTH_KEY = re.compile(r"hidden|dim|width|channels|intermediate|features|d_model|_rank|projector_size")
_SHARED_WITH_PROCESSOR = ("patch_size", "spatial_merge_size", "vision_feature_select_strategy")
_DEPTH_KEY = re.compile(r"^(num_hidden_layers|depth|num_layers|\w+_layers)$")

_SMALL_TILES = {
    "images": {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
    "processor": {"image_seq_len": 4},
}
_INTERN_TILES = {"images": {"size": {"height": 448, "width": 448}, "max_patches": 2}}
_ANY_RESOLUTION = {"images": {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}}
_LONG_CONTEXT = {"config": {"text_config": {"max_position_embeddings": 8192}}}
_GLM = {
    "like": "glm4v",
    "config": {"text_config": {"rope_parameters": {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}}},
}
_GEMMA4 = {"vision_config": {}, "text_config": {"use_bidirectional_attention": "vision"}}

# Where a default config or processor is incomplete, or cannot be cut by rule. These keys are all optional:
#   defaults    arguments for the default config
#   config      values to set after the cut
#   ids         config keys, and the tokens whose ids they hold
#   like        the architecture whose processor it uses
#   images      arguments for the image processor; `processor`, for the processor; `audio`, the feature extractor
#   spelled     further control tokens; `tokens`, those that the tokenizer has a name for
#   image_text  what the chat template writes for an image, if that is more than its token
CHANGES = {
    "aria": {"config": {"text_config": {"moe_num_experts": 4}, "vision_config": {"patch_size": 14, "image_size": 490}}},
    "aya_vision": {
        "images": {"size": {"height": 364, "width": 364}, "max_patches": 2},
        "processor": {"patch_size": 28},
        "ids": {"image_token_index": "<|IMG_PATCH|>"},
        "spelled": ["TILE", "TILE_GLOBAL"],
    },
    "cohere_compass": {
        "config": {
            "text_config": {
                "rope_parameters": {
                    "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
                },
                "logit_scale": 0.5,
            }
        },
        "tokens": {"image_token": "<|IMAGE_PAD|>"},
    },
    "cosmos3_omni": {"like": "qwen3_vl"},
    "deepseek_ocr2": {
        "tokens": {"image_token": "<image>"},
        "config": {
            "text_config": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
            "vision_config": {
                "sam_config": {"downsample_channels": [32, 64]},
                "encoder_config": {"vocab_size": 8, "hidden_size": 64},
            },
        },
    },
    "fast_vlm": {"like": "llava"},
    "fuyu": {"spelled": ["|SPEAKER|", "|NEWLINE|"]},
    "gemma3": {"config": {"mm_tokens_per_image": 49}, "processor": {"image_seq_length": 49}},
    "gemma4": {
        "defaults": _GEMMA4,
        "images": {"max_soft_tokens": 70},
        "audio": "Gemma4AudioFeatureExtractor",
    },
    "gemma4_unified": {
        "defaults": _GEMMA4,
        "images": {"max_soft_tokens": 70},
        "audio": "Gemma4UnifiedAudioFeatureExtractor",
    },
    "glm46v": _GLM | {"like": "glm46v"},
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm_ocr": {"like": "glm46v", "config": {"text_config": {"rope_parameters": {"mrope_section": [16, 24, 24]}}}},
    "glmga": _GLM | {"like": "glm46v"},
    "got_ocr2": {"ids": {"image_token_index": "<imgpad>"}, "images": {"size": {"height": 1024, "width": 1024}}},
    "granite4_vision": _ANY_RESOLUTION
    | {
        "config": {"downsample_rate": "1/2", "deepstack_layer_map": [[0, 0]], "spatial_target_layers": [1] * 4},
        "processor": {"downsample_rate": "1/2"},
    },
    "hunyuan_vl": {
        "config": {"text_config": {"head_dim": 128, "rope_parameters": {"mrope_section": [16, 16, 16, 16]}}},
        "image_text": "<|image_start_token|><|image_token|><|image_end_token|>",
    },
    "idefics3": _SMALL_TILES,
    "internvl": _INTERN_TILES,
    "janus": {"config": {"vision_config": {"projection_dim": TEXT_WIDTH}, "vq_config": {"base_channels": 32}}},
    "lfm2_vl": {"config": {"text_config": {"layer_types": ["conv", "full_attention"]}}},
    "lighton_ocr": {"config": {"vision_config": {"hidden_size": VISION_WIDTH}}},
    "llama4": {"images": {"size": {"height": 448, "width": 448}, "max_patches": 2}},
    "llava_next": _ANY_RESOLUTION | _LONG_CONTEXT,
    "llava_next_video": _ANY_RESOLUTION | _LONG_CONTEXT,
    "llava_onevision": {"processor": {"num_image_tokens": 729}},
    "llava_onevision1_5": {"images": {"temporal_patch_size": 1}},
    "minimax_m3_vl": {"config": {"merged_hidden_size": 4 * TEXT_WIDTH}, "spelled": ["]<]image[>["]},
    "mllama": {"config": {"text_config": {"cross_attention_layers": [1]}}},
    "molmo2": {"ids": {"image_patch_id": "<im_patch>"}},
    "muse_glimmer": {"config": {"out_hidden_size": 4 * VISION_WIDTH, "text_config": {"layer_rope_theta": [1e4, 0]}}},
    "ovis2": {
        "config": {"hidden_size": TEXT_WIDTH},
        "ids": {"image_token_id": "<IMG_ATOM>"},
        "images": {"size": {"height": 224, "width": 224}},
        "spelled": ["<IMG_START>", "<IMG_ATOM>", "<IMG_GRID>"],
    },
    "paligemma": {"images": {"image_seq_length": 256}},
    "qianfan_ocr": _INTERN_TILES,
    "qwen2_vl": {"config": {"vision_config": {"hidden_size": TEXT_WIDTH}}},
    "qwen3_vl_moe": {"like": "qwen3_vl"},
    "smolvlm": _SMALL_TILES,
    "step3p7": {
        "config": {"text_config": {"sliding_window": WINDOW}},
        "ids": {"image_token_id": "<im_patch>"},
    },
    "unlimited_ocr": {"config": {"vision_config": {"sam_config": {"downsample_channels": [32, 64]}}}},
    "vipllava": {"processor": {"vision_feature_select_strategy": "default"}},
}


# We have no tiny checkpoint of these, but their default config is enough to show why they cannot run.
NEED_NO_PROCESSOR = (
    "dots3_note", "florence2", "glm5_next", "inkling2", "inkling2_loop", "inkling_mm_model", "kosmos-2", "kosmos-2.5",
    "mistral_large4", "nemotron_h_omni", "t5gemma2",
)  # fmt: skip


def _merge(config, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            _merge(config[key], value)
        else:
            config[key] = value
    return config


def _cut(config, widths, is_text):
    """`widths` maps the decoder's and the vision encoder's widths to their new ones, wherever they are repeated."""
    if isinstance(config.get("layer_types"), list):
        types = list(dict.fromkeys(config["layer_types"]))
        config["layer_types"] = (types * 2)[:2]
    heads = config.get("num_attention_heads")
    for key, value in list(config.items()):
        if key == "per_layer_config" and value:
            config[key] = {"1": next(iter(value.values()))}
            if "num_key_value_heads" in config[key]["1"]:
                config[key]["1"]["num_key_value_heads"] = 1
        elif isinstance(value, dict):
            _cut(value, widths, key in ("text_config", "language_config", "llm_config"))
        elif key == "mlp_layer_types" and value:
            config[key] = [value[0], value[-1]]
        elif isinstance(value, list) and re.search(r"index(es)?$|feature_layer|layer_indices|vit_layers", key):
            config[key] = list(range(2))[-len(value) :] if value else value
        elif type(value) is not int:
            continue
        elif _DEPTH_KEY.match(key):
            config[key] = min(value, 2)
        elif key == "num_key_value_heads":
            config[key] = 2 if value == heads else 1
        elif re.search(r"heads$", key):
            config[key] = 2
        elif re.search(r"experts_per_tok|top_?k(_experts)?$|moe_k$", key):
            config[key] = min(value, 2)
        elif re.search(r"num_(local_)?experts$|n_routed_experts", key):
            config[key] = min(value, 4)
        elif key in ("n_group", "topk_group", "first_k_dense_replace"):
            config[key] = min(value, 1)
        elif key == "sliding_window" and is_text:
            config[key] = WINDOW
        elif "head_dim" in key:
            config[key] = value if is_text else VISION_WIDTH // 2
        elif key in ("out_hidden_size", "text_hidden_size") or (key == "hidden_size" and is_text):
            config[key] = TEXT_WIDTH
        elif _WIDTH_KEY.search(key) and value >= 256:
            config[key] = 96 if "intermediate" in key else widths.get(value, VISION_WIDTH)


def _tokenizer(processor_class, changes):
    """It has each control token that the processor's source spells, or reads from its tokenizer by name."""
    sources = "".join(inspect.getsource(each) for each in processor_class.__mro__[:-1] if ".models." in each.__module__)
    standard = set(hf.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    names = (
        set(re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", sources))
        - standard
        - {"add_bos_token", "add_eos_token"}
    )
    named = {name: f"<|{name}|>" for name in sorted(names)} | changes.get("tokens", {})
    tokens = tiny.tokenizer(tags=())
    spelled = re.findall(r"\"(<[^\s\"{}<>]+>|\[[A-Z_]+\])\"", sources)
    tokens.add_tokens(sorted({*spelled, *changes.get("spelled", ())}), special_tokens=True)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokens.backend_tokenizer,
        eos_token="<|im_end|>",
        bos_token="<|im_start|>",
        pad_token="<|pad|>",
        unk_token="<|unknown|>",
        extra_special_tokens=named,
    )


def _image_processor(model_type, changes, vision):
    """The defaults of a model and of its processor are often those of different checkpoints, so this aligns them."""
    classes = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[model_type]
    images = getattr(hf, classes.get("torchvision") or classes["pil"])(**changes.get("images", {}))
    if hasattr(images, "patch_size"):
        if type(images.patch_size) is int and type(vision.get("patch_size")) is int:
            images.patch_size = vision["patch_size"]
    elif "image_size" in vision:
        size = getattr(images, "crop_size", None) or getattr(images, "max_image_size", None) or images.size or {}
        size = {"height": size} if isinstance(size, int) else size
        if side := size.get("height") or size.get("longest_edge"):
            vision["image_size"] = [side, side] if isinstance(vision["image_size"], list) else side
    return images


def _processor(model_type, changes, config):
    like = changes.get("like", model_type)
    processor_class = getattr(hf, processing_auto.PROCESSOR_MAPPING_NAMES[like])
    vision = config.get("vision_config") or {}
    parts = {
        "tokenizer": _tokenizer(processor_class, changes),
        "image_processor": _image_processor(like, changes, vision),
    }
    attributes = processor_class.get_attributes()
    if "video_processor" in attributes:
        name = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES.get(like, "Qwen2VLVideoProcessor")
        parts["video_processor"] = getattr(hf, name["torchvision"] if isinstance(name, dict) else name)()
    if "feature_extractor" in attributes:
        parts["feature_extractor"] = getattr(hf, changes.get("audio", "WhisperFeatureExtractor"))()
    arguments = {
        key: value
        for key, value in (vision | config).items()
        if key in _SHARED_WITH_PROCESSOR and key in inspect.signature(processor_class.__init__).parameters
    }
    if vision.get("model_type") == "clip_vision_model":
        arguments["num_additional_image_tokens"] = 1
    processor = processor_class(**parts, **arguments | changes.get("processor", {}))
    marker = str(getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", "<image>"))
    # Positions and bidirectional spans take two images side by side for one, so a template sets them apart.
    processor.chat_template = tiny.TEMPLATE.replace("<image>", changes.get("image_text", marker) + "\n")
    return processor


def _set_token_ids(config, processor, spare_ids):
    """A token that the processor does not know gets an id that no text has."""
    tokens = processor.tokenizer
    for key, value in config.items():
        if isinstance(value, dict):
            _set_token_ids(value, processor, spare_ids)
        elif key in ("vocab_size", "vocab_size_per_layer_input"):
            config[key] = len(tokens) + 16
        elif match := re.fullmatch(r"(\w+_token)_(id|index)", key):
            name = match[1]
            known = getattr(tokens, f"{name}_id", None) or getattr(processor, f"{name}_id", None)
            spelling = getattr(processor, name, None)
            if known is None and spelling:
                known = tokens.convert_tokens_to_ids(str(spelling))
            config[key] = known if known is not None else spare_ids.setdefault(name, len(tokens) + len(spare_ids))


def write(model_type, folder, config=None, **text_changes):
    """`config` is a published config.json's content, in place of the default. `text_changes` go in after the cut."""
    changes = CHANGES.get(model_type, {})
    default = hf.AutoConfig.for_model(model_type, **changes.get("defaults", {}))
    config = json.loads(json.dumps(config) if config else default.to_json_string(use_diff=False))
    text_width = config.get("text_config", config).get("hidden_size")
    _cut(config, {text_width: TEXT_WIDTH}, "text_config" not in config)
    _merge(config, changes.get("config", {}))
    config.get("text_config", config).update(text_changes)
    for part in (config, *config.values()):
        if isinstance(part, dict) and "dtype" in part:
            part["dtype"] = "float32"
    processor = _processor(model_type, changes, config)
    _set_token_ids(config, processor, {})
    for key, token in changes.get("ids", {}).items():
        config[key] = processor.tokenizer.convert_tokens_to_ids(token)
    config["architectures"] = [modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]]
    with torch.device("meta"):
        size = hf.AutoModelForImageTextToText.from_config(
            hf.AutoConfig.for_model(**copy.deepcopy(config))
        ).num_parameters()
    assert size < 60e6, f"its cut config still has {size} parameters"
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    tiny.write_model(hf.AutoModelForImageTextToText, config, processor.tokenizer, folder)
    return folder


def write_default_config(model_type, folder):
    architecture = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type]
    hf.AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(folder)


@lru_cache(1)
def _reference(source):
    """Of transformers' attentions, only the eager one has soft caps and sinks."""
    model = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    model.set_attn_implementation({"text_config": "eager"})
    return model.float(), hf.AutoProcessor.from_pretrained(source)


def reference_answer(source, turns, count):
    """transformers' greedy tokens, and the log probability of each."""
    model, processor = _reference(source)
    images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
    text = processor.apply_chat_template(tiny.as_messages(turns), add_generation_prompt=True)
    types = {"return_mm_token_type_ids": True} if hasattr(model.base_model, "get_rope_index") else {}
    inputs = processor(text=[text], images=images or None, return_tensors="pt", **types)
    out = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    tokens = out.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, torch.cat(out.logits).log_softmax(1).amax(1).tolist()
