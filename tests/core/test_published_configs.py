"""The published configs at their full size, on the meta device, and the other layouts that vendors publish."""

import json
import re
import shutil
from collections import Counter

import pytest
import torch
import transformers as hf

from benchmarks import hunyuan_model, parse_model
from tests import published_configs as published
from tests import tiny, tiny_mrope
from tests.pictures import noise
from tests.pipeline import Pipeline
from triptych.errors import LoadError
from triptych.imagegen.hunyuan.backbone import Backbone
from triptych.imagegen.hunyuan.prompt_builder import PromptBuilder
from triptych.imagegen.types import ImageParams
from triptych.runtime.checkpoints import weights
from triptych.settings import Limits
from triptych.types import ChatOptions, Message


def open_published(folder, config, preprocessor=None, **settings):
    """Beside a stand-in tokenizer, and with no weights."""
    tiny_mrope.tokenizer(tiny_mrope.QWEN).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    if preprocessor:
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return tiny.family(folder, **settings)


def tensors_on_meta(family):
    """The tensors that the two stages would read, by their names in the checkpoint."""
    with torch.device("meta"):
        tower, decoder = family.encoder.build(), family.native_decoder.build()
    return weights.slots(tower, family.encoder.checkpoint_name) | weights.slots(
        decoder, family.native_decoder.checkpoint_name
    )


def index(prefix, count, weight_only="", with_bias=""):
    """Part of a tensor index, as the number of tensors of each name. N stands for a layer's number."""
    names = [f"{name}.weight" for name in f"{weight_only} {with_bias}".split()]
    names += [f"{name}.bias" for name in with_bias.split()]
    return {prefix + name: count for name in names}


LAYER = "input_layernorm post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj self_attn.o_proj"
QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
QWEN2_VL_INDEX = (
    index("", 1, "lm_head model.embed_tokens model.norm visual.patch_embed.proj")
    | index("model.layers.N.", 28, LAYER, QKV)
    | index("visual.blocks.N.", 32, with_bias="attn.proj attn.qkv mlp.fc1 mlp.fc2 norm1 norm2")
    | index("visual.merger.", 1, with_bias="ln_q mlp.0 mlp.2")
)
QWEN3_VL_INDEX = (
    index("", 1, "lm_head model.language_model.embed_tokens model.language_model.norm")
    | index("model.language_model.layers.N.", 36, f"{LAYER} {QKV} self_attn.q_norm self_attn.k_norm")
    | index("model.visual.", 1, "pos_embed", "patch_embed.proj merger.linear_fc1 merger.linear_fc2 merger.norm")
    | index("model.visual.blocks.N.", 27, with_bias="attn.proj attn.qkv mlp.linear_fc1 mlp.linear_fc2 norm1 norm2")
    | index("model.visual.deepstack_merger_list.N.", 3, with_bias="linear_fc1 linear_fc2 norm")
)


@pytest.mark.parametrize(
    ("config", "preprocessor", "tensor_index", "parameters"),
    [
        (published.QWEN2_VL, published.QWEN2_VL_PREPROCESSOR, QWEN2_VL_INDEX, 8_291_375_616),
        (published.QWEN3_VL, published.QWEN3_VL_PREPROCESSOR, QWEN3_VL_INDEX, 8_767_123_696),
    ],
    ids=["qwen2_vl", "qwen3_vl"],
)
def test_our_tensors_are_those_of_the_published_index(tmp_path, config, preprocessor, tensor_index, parameters):
    family = open_published(tmp_path, config, preprocessor)
    ours = tensors_on_meta(family)
    rename = family.model.family_spec.rename
    names = Counter(re.sub(r"(layers|blocks|list)\.\d+\.", r"\1.N.", name) for name in ours)
    assert dict(names) == {rename(name): count for name, count in tensor_index.items()}
    assert sum(tensor.numel() for tensor in ours.values()) == parameters


def test_glm4v_moe_has_as_many_parameters_as_the_published_checkpoint(tmp_path):
    family = open_published(tmp_path, published.GLM4V_MOE, published.QWEN2_VL_PREPROCESSOR)
    assert sum(tensor.numel() for tensor in tensors_on_meta(family).values()) == 107_710_933_120


@pytest.mark.parametrize("config", [published.GLM4V, published.flat_glm(published.GLM4V)], ids=["nested", "flat"])
def test_glm4v_has_the_decoder_tensors_of_transformers(tmp_path, config):
    family = open_published(tmp_path, config)
    with torch.device("meta"):
        decoder = family.native_decoder.build()
        theirs = hf.Glm4vForConditionalGeneration(hf.Glm4vConfig(**published.cut(published.GLM4V, {}))).state_dict()
    rename = family.model.family_spec.rename
    expected = {rename(name): tensor.shape for name, tensor in theirs.items() if ".visual." not in name}
    assert {
        name: tensor.shape for name, tensor in weights.slots(decoder, family.native_decoder.checkpoint_name).items()
    } == expected
    assert (family.processor.context, len(decoder.rotary(torch.device("cpu")).frequencies)) == (65_536, 32)


async def test_glm4v_answers_alike_from_its_older_flat_config(mrope, tmp_path):
    case = mrope("glm4v")
    path = shutil.copytree(case.source, tmp_path / "flat") / "config.json"
    path.write_text(json.dumps(published.flat_glm(json.loads(path.read_text()))))
    assert await case.ask(Pipeline(path.parent), case.talks["image"]) == case.answers["image"][1]


def write_hunyuan(folder, config):
    hunyuan_model.write_config(folder, "distil", vocab_size=384)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_hunyuan_opens_its_published_config_and_takes_any_size(tmp_path):
    family = tiny.family(write_hunyuan(tmp_path, published.HUNYUAN))
    with torch.device("meta"):
        tower = family.encoder.build()
    assert tower.latent_embedder.patch_embed["model"][0].weight.shape == (1024, 32, 3, 3)
    writer = PromptBuilder(family.model, Limits(), None)
    for asked, trained in (((1536, 1024), (1216, 832)), ((512, 512), (1024, 1024))):
        order, _ = writer.build_sequence(ImageParams("a cat", size=asked), [Message("user", ("a cat",))])
        assert (order.size, order.output_size) == (trained, asked)


@pytest.mark.parametrize(
    ("config", "preprocessor", "size", "tokens"),
    [
        (published.QWEN3_VL, published.QWEN3_VL_PREPROCESSOR, (200, 60), 75),
        (published.QWEN2_VL, published.QWEN2_VL_PREPROCESSOR, (30, 30), 4),
        (published.KEYE, published.KEYE_PREPROCESSOR, (30, 30), 4),
    ],
    ids=["qwen3_vl", "qwen2_vl", "keye"],
)
def test_detail_auto_keeps_the_checkpoints_minimum_pixels(tmp_path, config, preprocessor, size, tokens):
    media_info, _ = open_published(tmp_path, config, preprocessor).processor.prepare("key", noise(0, size), "auto")
    assert media_info.tokens == tokens


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        ({}, {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}),
        ({}, {"quantize_config.json": {"bits": 4, "group_size": 128}}),
        ({}, {"quant_config.json": {"w_bit": 4, "q_group_size": 128}}),
        ({"quantization_config": {"quant_method": "gptq"}}, {}),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, {}),
        ({"quantization": {"bits": 4, "group_size": 64}}, {}),
    ],
)
def test_a_quantised_checkpoint_is_seen_however_it_says_so(tmp_path, keys, files):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(LoadError, match="the native engine cannot run a quantised checkpoint"):
        open_published(tmp_path, published.LLAMA | keys, engine="native")


def test_a_null_quantization_config_is_no_quantisation(tmp_path):
    assert not open_published(tmp_path, published.LLAMA | {"quantization_config": None}).model.needs_vllm


def test_quantisation_in_the_decoders_section_reaches_vllm(tmp_path):
    text = published.QWEN3_VL["text_config"] | {"quantization_config": published.QWEN3_FP8}
    family = open_published(tmp_path, published.QWEN3_VL | {"text_config": text})
    assert family.processor.vllm_config["quantization_config"] == published.QWEN3_FP8


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(("hunyuan", key) for key in ("vae", "vae.scaling_factor", "vit.patch_size", "moe_topk", "vocab_size")),
        *(("keye", key) for key in ("vision_config", "vision_config.image_size", "num_hidden_layers")),
        *(("parse", key) for key in ("encoder", "encoder.args.model", "decoder.d_model", "image_size")),
        *(("llama", key) for key in ("rope_scaling.low_freq_factor", "model_type")),
    ],
)
def test_a_missing_key_fails_the_load_by_its_name(tmp_path, name, path):
    if name == "parse":
        config = json.loads((parse_model.write_config(tmp_path) / "config.json").read_text())
    else:
        config = published.cut(getattr(published, name.upper()), {})
    *parents, key = path.split(".")
    section = config
    for parent in parents:
        section = section[parent]
    del section[key]
    # transformers words the refusal of the configs that it reads.
    with pytest.raises(LoadError, match=key if name == "llama" else f"config.json lacks the key '{path}'"):
        family = open_published(tmp_path, config, published.KEYE_PREPROCESSOR)
        with torch.device("meta"):
            _ = Backbone(family.processor.backbone_config, True) if name == "hunyuan" else family.encoder.build()


def test_an_empty_text_beside_tool_calls_adds_nothing_to_the_prompt(mrope, tmp_path):
    """As Qwen3-VL's does, this template sets the calls apart from any content."""
    folder = shutil.copytree(mrope("qwen3_vl").source, tmp_path / "copy")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}"
        "{% for c in m.tool_calls %}{{ '|' if m.content }}{{ c.function.name }}{% endfor %}{% endfor %}"
    )
    family = tiny.family(folder)
    calls = {"tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}
    rendered = [
        family.processor.render([Message("assistant", parts, calls)], ChatOptions()) for parts in ((), ("",), ("So",))
    ]
    assert rendered == ["look", "look", "So|look"]
