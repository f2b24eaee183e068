"""Tiny seeded checkpoints of the M-RoPE families that transformers has, and its answers on them.

ERNIE and Omni have configs that transformers writes. The others are cut from the published ones.
"""

import shutil
from functools import cache, partial

import numpy as np
import torch
import transformers as hf
from PIL import ImageFont
from safetensors.torch import load_file, save_file
from transformers.video_utils import VideoMetadata

from tests import published_configs as published
from tests import tiny
from tests.clips import RATE, Clip

CONTEXT = 4096
QWEN = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
    "audio": "<|audio_start|><|audio_pad|><|audio_end|>",
}
GLM = {"image": "<|begin_of_image|><|image|><|end_of_image|>", "video": "<|begin_of_video|><|video|><|end_of_video|>"}
ERNIE = {kind: f"<|{kind}_start|><|{kind}_pad|><|{kind}_end|>" for kind in ("image", "video")}
NAMES = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "ernie", "omni"]
MOE_NAMES = ["qwen3_vl_moe", "glm4v_moe"]
# Heads of 32, which is the least that vLLM takes on a CPU.
TEXT = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
TEXT |= {"num_hidden_layers": 3, "max_position_embeddings": CONTEXT, "bos_token_id": None, "pad_token_id": None}
TOWER = {"depth": 3, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48}


def tokenizer(spellings, more=(), **named):
    """`spellings` has what the chat template writes for each kind of medium."""
    branches = "".join(f"{{% elif p.type == '{kind}' %}}{text}" for kind, text in spellings.items())
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}{% if p.type == 'text' %}"
        f"{{{{ p.text }}}}{branches}{{% endif %}}{{% endfor %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    backend = tiny.tokenizer().backend_tokenizer
    backend.add_special_tokens([f"{token}>" for text in spellings.values() for token in text.split(">")[:-1]])
    backend.add_special_tokens(list(more))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<global-img>", chat_template=template, **named
    )


def rope(*sections, **more):
    """A low base, so that every axis turns its frequencies far enough to matter."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


def size(least, most, side=28):
    return {"shortest_edge": least * side**2, "longest_edge": most * side**2}


def decoder_sizes(tokens, *sections):
    """What is cut in a published config's decoder."""
    sizes = {key: value for key, value in TEXT.items() if not key.endswith("_token_id")}
    sizes |= {"vocab_size": len(tokens), "eos_token_id": tokens.eos_token_id}
    return sizes | {"rope_theta": 100.0, "rope_scaling": {"mrope_section": list(sections)}}


def _qwen(name, folder):
    tokens = tokenizer(QWEN)
    ids = {f"{part}_token_id": tokens.vocab[f"<|{part}_pad|>"] for part in ("image", "video")}
    ids |= {f"{part}_token_id": tokens.vocab[f"<|{part}|>"] for part in ("vision_start", "vision_end")}
    text = decoder_sizes(tokens, 4, 6, 6) | {"bos_token_id": None}
    images, videos = hf.Qwen2VLImageProcessor(size=size(4, 30)), hf.Qwen2VLVideoProcessor(size=size(2, 4))
    if name == "qwen2_vl":
        config = published.cut(published.QWEN2_VL, text | ids)
        # The published config leaves these to transformers' defaults.
        config["vision_config"] |= {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 128}
        return config, hf.Qwen2VLProcessor(images, tokens, videos, tokens.chat_template)
    if name == "qwen2_5_vl":
        vision = TOWER | {"out_hidden_size": 128, "window_size": 56, "fullatt_block_indexes": [1]}
        config = published.cut(published.QWEN2_5_VL, text | ids | {"vision_config": vision})
        return config, hf.Qwen2_5_VLProcessor(images, tokens, videos, tokens.chat_template)
    vision = TOWER | {"out_hidden_size": 128, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1]}
    text |= decoder_sizes(tokens, 6, 5, 5) | {"head_dim": 32}
    images = hf.Qwen2VLImageProcessor(size=size(4, 30, 32), patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    videos = hf.Qwen3VLVideoProcessor(size=size(4, 60, 32))
    if name == "qwen3_vl_moe":
        # Its config has no mrope_section, and the default one needs heads of 128.
        del text["rope_scaling"]
        tags = {key: ids.pop(key) for key in ("vision_start_token_id", "vision_end_token_id")}
        text |= tiny.EXPERTS | {"head_dim": 128}
        config = published.cut(published.QWEN3_VL_MOE, ids | {"text_config": text, "vision_config": vision}) | tags
    else:
        sizes = {"hidden_size": 128, "text_config": text, "vision_config": vision}
        config = published.cut(published.QWEN3_VL, ids | sizes)
    return config, hf.Qwen3VLProcessor(images, tokens, videos, tokens.chat_template)


def _glm(name, folder):
    tokens = tokenizer(GLM)
    ids = {f"{kind}_token_id": tokens.vocab[f"<|{kind}|>"] for kind in GLM}
    for kind in GLM:
        ids[f"{kind}_start_token_id"] = tokens.vocab[f"<|begin_of_{kind}|>"]
        ids[f"{kind}_end_token_id"] = tokens.vocab[f"<|end_of_{kind}|>"]
    text = decoder_sizes(tokens, 2, 3, 3) | {"eos_token_id": [tokens.eos_token_id], "pad_token_id": None}
    vision = TOWER | {"out_hidden_size": 128, "image_size": 84}
    if name == "glm4v_moe":
        text["rope_parameters"] = {"rope_theta": text.pop("rope_theta"), **text.pop("rope_scaling")}
        text |= {"head_dim": 32, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    config = published.cut(getattr(published, name.upper()), ids | {"text_config": text, "vision_config": vision})
    images, videos = hf.Glm4vImageProcessor(size=size(8, 60)), hf.Glm4vVideoProcessor(size=size(4, 70))
    return config, hf.Glm4vProcessor(images, tokens, videos, tokens.chat_template)


def _ernie(name, folder):
    parts = {f"{kind}{part}_token": f"<|{kind}{part or '_pad'}|>" for kind in ERNIE for part in ("_start", "", "_end")}
    tokens = tokenizer(ERNIE, extra_special_tokens=parts)
    text = TEXT | {"vocab_size": len(tokens), "eos_token_id": tokens.eos_token_id} | rope(5, 5, 6)
    text |= {"moe_intermediate_size": [48, 16], "moe_num_experts": 4, "moe_k": 2}
    ids = {f"{key}_id": tokens.vocab[token] for key, token in parts.items()}
    config = hf.Ernie4_5_VLMoeConfig(text_config=text, vision_config=TOWER, **ids)
    (font := folder / "font.ttf").write_bytes(ImageFont.load_default().font_bytes)
    videos = hf.Ernie4_5_VLMoeVideoProcessor(size=size(2, 4), font=str(font), min_frames=4)
    images = hf.Ernie4_5_VLMoeImageProcessor(size=size(4, 30))
    return config, hf.Ernie4_5_VLMoeProcessor(images, tokens, videos, tokens.chat_template)


def _omni(name, folder):
    parts = {f"{kind}_token": f"<|{kind}_pad|>" for kind in QWEN}
    fences = {"bos": "start", "eos": "end"}
    parts |= {f"{kind}_{a}_token": f"<|{kind}_{b}|>" for kind in ("vision", "audio") for a, b in fences.items()}
    tokens = tokenizer(QWEN, extra_special_tokens=parts)
    ids = {f"{kind}_token_index": tokens.vocab[f"<|{kind}_pad|>"] for kind in QWEN}
    ids |= {f"{part}_token_id": tokens.vocab[f"<|{part}|>"] for part in ("audio_start", "audio_end", "vision_start")}
    audio = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "d_model": 32, "output_dim": 128}
    config = hf.Qwen2_5OmniThinkerConfig(
        text_config=TEXT | {"vocab_size": len(tokens), "eos_token_id": tokens.eos_token_id} | rope(4, 6, 6),
        vision_config=TOWER | {"out_hidden_size": 128, "window_size": 56, "fullatt_block_indexes": [1]},
        audio_config=audio,
        **ids,
    )
    images, videos = hf.Qwen2VLImageProcessor(size=size(4, 30)), hf.Qwen2VLVideoProcessor(size=size(2, 4))
    sounds = hf.WhisperFeatureExtractor(feature_size=128, chunk_length=40, return_attention_mask=True)
    return config, hf.Qwen2_5OmniProcessor(images, videos, sounds, tokens, tokens.chat_template)


def write(name, folder):
    config, processor = {"glm4v": _glm, "glm4v_moe": _glm, "ernie": _ernie, "omni": _omni}.get(name, _qwen)(
        name, folder
    )
    torch.manual_seed([*NAMES, *MOE_NAMES].index(name))
    processor.save_pretrained(folder)
    if isinstance(config, dict):
        tiny.write_model(hf.AutoModelForImageTextToText, config, processor.tokenizer, folder)
        if name in MOE_NAMES:
            _as_published_moe(name, folder)
        return folder
    if name == "omni":
        model = hf.Qwen2_5OmniThinkerForConditionalGeneration(config)
    else:
        model = hf.AutoModelForImageTextToText.from_config(config)
    tiny.seed(model)
    model.save_pretrained(folder)
    if name == "omni":
        _as_published_omni(folder, config)
    return folder


def write_with_real_vision_heads(name, folder):
    """A Qwen whose vision heads have their published width, and whose images may have 12,000 patches."""
    config, processor = _qwen(name, folder)
    config["vision_config"] |= {"embed_dim": 160} if name == "qwen2_vl" else {"hidden_size": 144}
    images = processor.image_processor
    images.size = type(images.size)(**size(4, 3000, 2 * images.patch_size))
    torch.manual_seed(0)
    processor.save_pretrained(folder)
    tiny.write_model(hf.AutoModelForImageTextToText, config, processor.tokenizer, folder)
    return folder


def _as_published_moe(name, folder):
    """Qwen3-VL's experts are stacked as [experts, in, out]. GLM may have one more layer, to predict a second token."""
    tensors = load_file(folder / "model.safetensors")
    if name == "glm4v_moe":
        tensors["model.language_model.layers.3.eh_proj.weight"] = torch.zeros(128, 256)
    for key, tensor in tensors.items():
        if key.endswith("experts.gate_up_proj") and tensor.shape[1] != TEXT["hidden_size"]:
            down = key.replace("gate_up", "down")
            tensors[key] = tensor.mT.contiguous()
            tensors[down] = tensors[down].mT.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _as_published_omni(folder, thinker):
    """The thinker beside the parts that speak. transformers reads it from a copy without them."""
    shutil.copytree(folder, folder / "thinker")
    stored = load_file(folder / "model.safetensors")
    tensors = {f"thinker.{name.removeprefix('thinker.')}": tensor for name, tensor in stored.items()}
    save_file(tensors | {"talker.a": torch.zeros(1), "token2wav.b": torch.zeros(1)}, folder / "model.safetensors")
    hf.Qwen2_5OmniConfig(thinker_config=thinker.to_dict(), architectures=["Qwen2_5OmniModel"]).save_pretrained(folder)


def _rope_index_as_trained(get_rope_index, input_ids, mm_token_type_ids, **more):
    """transformers 5's positions, with text moved to after the largest one before it, as 4.51 and vLLM have it."""
    positions, _ = get_rope_index(input_ids, mm_token_type_ids=mm_token_type_ids, **more)
    is_media = mm_token_type_ids[0] > 0
    for start in (is_media[:-1] & ~is_media[1:]).nonzero()[:, 0] + 1:
        positions[..., start:] += positions[..., :start].max() + 1 - positions[0, 0, start]
    return positions, (positions.max() + 1 - input_ids.shape[1]).view(1, 1)


@cache
def reference(source):
    if not (source / "thinker").exists():
        model, processor = tiny.reference(source)
        if model.config.model_type in ("qwen2_vl", "qwen2_5_vl"):
            model.model.get_rope_index = partial(_rope_index_as_trained, model.model.get_rope_index)
        return model, processor
    model = hf.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(source / "thinker", dtype=torch.float32)
    return model, hf.AutoProcessor.from_pretrained(source)


def reference_inputs(source, turns):
    """`turns` are (role, parts). A part is text, a Pillow image or a `Clip`. The processor samples the frames."""
    processor, parts = reference(source)[1], [part for _, parts in turns for part in parts]

    def spelled(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": getattr(part, "kind", "image")}

    messages = [{"role": role, "content": [spelled(part) for part in parts]} for role, parts in turns]
    clips = [part for part in parts if isinstance(part, Clip)]
    videos, hears = [clip for clip in clips if clip.kind == "video"], hasattr(processor, "feature_extractor")
    given = {"images": [part for part in parts if not isinstance(part, str | Clip)] or None}
    if videos:
        facts = [VideoMetadata(len(v.frames), fps=v.rate, duration=len(v.frames) / v.rate) for v in videos]
        given |= {"videos": [v.frames.copy() for v in videos], "video_metadata": facts, "do_sample_frames": True}
        given["fps"] = videos[0].options.get("fps", processor.video_processor.fps or 2)
    if hears and (sounds := [clip.sound / np.float32(2**15) for clip in clips if clip.sound is not None]):
        given |= {"audio": sounds, "sampling_rate": RATE}
    more = {"use_audio_in_video": True} if hears and any(video.sound is not None for video in videos) else {}
    if more and hasattr(processor, "replace_video_with_audio_token"):
        given["audio_from_video_indices"] = [videos.index(c) if c in videos else None for c in clips]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if isinstance(processor, hf.Qwen3VLProcessor) and "get_text_with_replacements" not in vars(type(processor)):
        # Older releases leave the template's fences around the steps' own.
        text = text.replace(QWEN["video"], "<|video_pad|>")
    return dict(processor(text=text, return_tensors="pt", **given, **more)) | more


def reference_tokens(source, turns, count):
    model, processor = reference(source)
    inputs = reference_inputs(source, turns)
    out = model.generate(**inputs, max_new_tokens=count, do_sample=False, suppress_tokens=control(processor.tokenizer))
    return inputs["input_ids"][0].tolist(), out[0, inputs["input_ids"].shape[1] :].tolist()


def control(tokens):
    """Seeded weights would write these as readily as any other. Tests bar them, so that answers are whole text."""
    return sorted(tokens.added_tokens_decoder)


@torch.no_grad()
def reference_rows(source, part):
    """One medium's embeddings: its pictures' rows, and then its sound's."""
    model, inputs = reference(source)[0], reference_inputs(source, [("user", [part])])
    model, rows = model if "Omni" in type(model).__name__ else model.model, []
    for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if key in inputs:
            out = getattr(model, f"get_{kind}_features")(inputs[key], inputs[f"{kind}_grid_thw"], return_dict=True)
            columns = [out.pooler_output, *getattr(out, "deepstack_features", ())]
            rows.append(torch.cat([c if torch.is_tensor(c) else torch.cat(list(c)) for c in columns], dim=1))
    if "input_features" in inputs:
        rows.append(model.get_audio_features(inputs["input_features"], inputs["feature_attention_mask"])[0])
    return torch.cat(rows)
