"""One contract for every family, against transformers on tiny checkpoints. It also runs on a GPU, if there is one."""

import asyncio
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.pictures import noise
from tests.pipeline import DEVICES, Pipeline
from triptych.errors import LoadError
from triptych.runtime.devices import tuning
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_tensor
from triptych.settings import DecoderSettings


def conversations(name):
    talks = [[("user", ["what is this?" * n])] for n in (1, 9, 60)]
    talks.append([("system", ["Be brief."]), ("user", ["héllo 世界", "x"]), ("assistant", ["hi"]), ("user", ["and?"])])
    if name in tiny.VISION:
        talks += [[("user", [noise(seed), "Describe it"])] for seed in (1, 2)]
        talks.append([("user", ["one\n", noise(3, (20, 70)), "\nthe other", noise(4, (90, 20))])])
    return talks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", tiny.NAMES)
async def test_greedy_tokens_equal_transformers(checkpoints, name, device):
    source, talks = checkpoints[name], conversations(name)
    expected = [tiny.reference_tokens(source, tiny.reference_inputs(source, talk), 40) for talk in talks]
    assert len({tuple(tokens) for tokens in expected}) > 2

    roomy = Pipeline(source, DEVICES[device])
    assert [await roomy.tokens(talk, 40) for talk in talks] == expected
    assert await asyncio.gather(*(roomy.tokens(talk, 40) for talk in talks)) == expected
    assert roomy.decoder.engine.stats()["cache_hits"] > 0

    cramped = Pipeline(source, DEVICES[device], decoder=DecoderSettings(kv_cache_tokens=384))
    assert await cramped.together(cramped.tokens(talk, 40) for talk in talks * 3) == expected * 3
    assert cramped.decoder.engine.stats()["preemptions"] > 0
    assert cramped.decoder.engine.stats()["kv_pages_held"] == 0


@pytest.mark.parametrize("device", DEVICES)
async def test_a_prompt_longer_than_a_step_and_the_repetition_penalty_equal_transformers(checkpoints, device):
    source, talk = checkpoints["qwen3"], [("user", ["0123456789" * 70])]
    expected = tiny.reference_tokens(source, tiny.reference_inputs(source, talk), 24, repetition_penalty=1.5)
    assert await Pipeline(source, DEVICES[device]).tokens(talk, repetition_penalty=1.5) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cpu_bfloat16", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "smolvlm"])
async def test_in_bfloat16_each_token_is_near_transformers_best(checkpoints, monkeypatch, name, cpu_bfloat16, device):
    if not cpu_bfloat16:
        monkeypatch.setattr(tuning, "cpu_has_bfloat16", lambda: False)
    source, talks = checkpoints[name], conversations(name)
    pipeline = Pipeline(source, Device(DEVICES[device].torch, torch.bfloat16, DEVICES[device].memory))
    answers = [await pipeline.tokens(talks[0]), *await asyncio.gather(*map(pipeline.tokens, talks[1:]))]
    for talk, tokens in zip(talks, answers, strict=True):
        inputs = tiny.reference_inputs(source, talk)
        forced = iter(tokens)
        logits = (
            tiny.reference(source)[0]
            .generate(
                **inputs,
                max_new_tokens=len(tokens),
                prefix_allowed_tokens_fn=lambda *_, forced=forced: [next(forced)],
                output_logits=True,
                return_dict_in_generate=True,
            )
            .logits
        )
        # A wrong token would trail by about 4.
        assert max(step.max() - step[0, token] for step, token in zip(logits, tokens, strict=True)) < 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", tiny.VISION)
async def test_tiles_batched_across_requests_equal_transformers(checkpoints, name, dtype, device):
    source, images = checkpoints[name], [noise(seed, (30 + 20 * seed, 40)) for seed in range(4)]
    pipeline = Pipeline(source, Device(DEVICES[device].torch, dtype, DEVICES[device].memory))
    results = await asyncio.gather(*(pipeline.encoder.encode(pipeline.prepare(image)[1]) for image in images))
    assert pipeline.encoder.stats()["batches"] == 1
    for image, result in zip(images, results, strict=True):
        pixels = tiny.reference_inputs(source, [("user", [image])])["pixel_values"]
        with torch.no_grad():
            expected = torch.cat(list(tiny.reference(source)[0].model.get_image_features(pixels).pooler_output))
        error = (to_tensor(result).float() - expected).norm() / expected.norm()
        assert error < (1e-5 if dtype == torch.float32 else 0.03)


@pytest.mark.parametrize(
    ("size", "detail", "grid"),
    [((40, 30), "high", (3, 4)), ((40, 30), "auto", (2, 2)), ((40, 30), "low", (0, 0)), ((400, 300), "auto", (3, 4))]
    + [(size, "auto", (0, 0)) for size in ((1, 1), (26, 28), (20, 3), (3, 3))]
    + [(size, "high", grid) for size, grid in (((1, 1), (4, 4)), ((5000, 20), (1, 4)), ((3, 9000), (4, 1)))],
)
def test_detail_and_odd_sizes(checkpoints, size, detail, grid):
    media_info, tiles = Pipeline(checkpoints["smolvlm"]).prepare(noise(0, size), detail)
    assert media_info.grid == grid
    assert [(tile.shape, tile.dtype.name) for tile in tiles] == [((3, 32, 32), "uint8")] * (grid[0] * grid[1] + 1)


async def test_seeded_weights_need_only_a_config_and_repeat(checkpoints, tmp_path):
    shutil.copy(checkpoints["qwen3"] / "config.json", tmp_path)
    first, second = [
        await Pipeline(tmp_path, weights="random").tokens([("user", ["hi"])], ignore_eos=True) for _ in "ab"
    ]
    assert first == second
    assert len(set(first)) > 3


def test_a_stage_holds_only_its_own_tensors(checkpoints):
    family = tiny.family(checkpoints["smolvlm"])
    model = tiny.reference(checkpoints["smolvlm"])[0]

    def count(*modules):
        return sum(parameter.numel() for module in modules for parameter in module.parameters())

    assert count(family.native_decoder.load(tiny.CPU)) == count(model.model.text_model, model.lm_head)
    assert count(family.encoder.load(tiny.CPU)) == count(model.model.vision_model, model.model.connector)


def rewrite_tensors(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def rewrite_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (
            "llama",
            rewrite_tensors(lambda t: t.pop("model.layers.1.self_attn.k_proj.weight")),
            "lacks.*1.self_attn.k_proj",
        ),
        ("llama", rewrite_tensors(lambda t: t.update(stray=torch.ones(1))), "unexpected tensors: stray"),
        (
            "llama",
            rewrite_tensors(lambda t: t.update({"model.norm.weight": torch.ones(1)})),
            r"is \[1\].*implies \[96\]",
        ),
        (
            "smolvlm",
            rewrite_tensors(lambda t: t.pop("model.vision_model.post_layernorm.bias")),
            "lacks.*post_layernorm",
        ),
        (
            "smolvlm",
            rewrite_tensors(lambda t: t.update({"model.connector.x": torch.ones(1)})),
            "unexpected.*connector.x",
        ),
        ("llama", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "only safetensors"),
        (
            "llama",
            lambda f: (f / "model.safetensors").write_bytes(b"version https://git-lfs"),
            "cannot read the weights",
        ),
        ("qwen3", lambda f: next(f.glob("model-*")).unlink(), "cannot read the weights"),
        ("llama", lambda f: (f / "chat_template.jinja").write_text("{% if %}"), "not valid Jinja: line 1"),
        ("llama", lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (
            "llama",
            rewrite_config(architectures=["NovelForCausalLM"], auto_map={"AutoModelForCausalLM": "novel.Novel"}),
            "NovelForCausalLM.*Tuned: .*Generic: .*Whole: ",
        ),
        ("llama", rewrite_config(quantization_config={"quant_method": "awq"}), "quantised"),
    ],
)
def test_a_bad_checkpoint_names_its_fault(checkpoints, tmp_path, name, damage, cause):
    folder = shutil.copytree(checkpoints[name], tmp_path / "copy")
    damage(folder)
    with pytest.raises(LoadError, match=cause):
        Pipeline(folder)


def test_a_checkpoints_code_is_never_run(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "copy")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    tiny.edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})
    Pipeline(folder)
    assert not (tmp_path / "ran").exists()
