"""The M-RoPE families' encoders, and what only the native engine has. It also runs on a GPU, if there is one."""

import asyncio
import shutil

import numpy as np
import pytest
import torch

from tests import tiny, tiny_mrope
from tests.clips import Clip, scenes, tones
from tests.mrope_cases import NAMES, TOKENS
from tests.pictures import noise
from tests.pipeline import BEST_DEVICE, DEVICES, Pipeline
from triptych.engines.native.drafts.drafter import Drafter
from triptych.errors import BadRequest, LoadError
from triptych.models.mrope import processor
from triptych.runtime.devices.device import Device
from triptych.types import ChatOptions, Message


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
async def test_mrope_prompts_and_embeddings_equal_the_reference(mrope, name, device):
    case = mrope(name)
    model = Pipeline(case.source, DEVICES[device])
    together = await asyncio.gather(*map(model.rows, case.media.values()))
    for (kind, media_info), packed in zip(case.media.items(), together, strict=True):
        expected, which = case.rows(kind)
        for rows in (packed, await model.rows(media_info)):
            torch.testing.assert_close(rows[which], expected, atol=1e-4, rtol=0)
        message = Message("user", ("what", model.prepare(media_info)[0], "is this"))
        assert model.media.prompt([message], ChatOptions()).token_ids == case.answers[kind][0]


@pytest.mark.parametrize("name", NAMES)
async def test_mrope_in_bfloat16_stays_near_the_reference(mrope, name):
    case = mrope(name)
    model = Pipeline(case.source, Device(BEST_DEVICE.torch, torch.bfloat16, BEST_DEVICE.memory))
    agreed = 0
    for kind, media_info in case.media.items():
        expected, which = case.rows(kind)
        assert ((await model.rows(media_info))[which] - expected).norm() / expected.norm() < 0.05
        chunks = await model.chunks(case.talks[kind], TOKENS, logit_bias=case.barred, logprobs=20)
        steps = zip((t for c in chunks for t in c.token_ids), (p for c in chunks for p in c.logprobs), strict=True)
        # Up to the first token that differs, which must be a near tie.
        for (token, scores), right in zip(steps, case.answers[kind][1], strict=True):
            values = {other.token: other.value for other in scores.best}
            assert values[model.engine._vocabulary.token_bytes(right)] > scores.value - 0.5
            if token != right:
                break
            agreed += 1
    assert agreed > 4


@pytest.mark.parametrize("name", NAMES)
async def test_a_wrong_mrope_position_changes_the_tokens(mrope, monkeypatch, name):
    case, right = mrope(name), processor.positions
    for kind, axes in (("image", [0, 2, 1]), ("video", [2, 1, 2])):
        monkeypatch.setattr(processor, "positions", lambda *args, axes=axes: right(*args)[axes])
        assert await case.ask(Pipeline(case.source), case.talks[kind]) != case.answers[kind][1]


class Oracle(Drafter):
    """Two right guesses, and then a wrong one."""

    taps = ()

    def __init__(self, answers):
        self._answers = {len(prompt): tokens for prompt, tokens in answers}

    def propose(self, requests, hidden, rows, min_chance):
        return [[*self._answers[r.prompt_length][r.num_generated :][:2], 0] for r in requests]


@pytest.mark.parametrize("name", ["keye", "qwen2_5_vl", "ernie"])
async def test_mrope_holds_under_drafts_and_pre_emption(mrope, name):
    case = mrope(name)
    model = Pipeline(case.source, BEST_DEVICE)
    model.engine._drafters = [Oracle(case.answers.values())]
    # On a GPU the steps would overlap, and then the engine would ask no drafter.
    model.engine._runner.runs_async = False
    assert await asyncio.gather(*(case.ask(model, talk) for talk in case.talks.values())) == case.tokens
    assert 0 < model.engine.stats()["accepted"] < model.engine.stats()["drafted"]

    prompt, tokens = case.answers["video"]
    cramped = Pipeline(case.source, BEST_DEVICE, decoder={"kv_cache_tokens": len(prompt) + 64})
    chunks = [await cramped.tokens(case.talks["video"], 48, logit_bias=case.barred)]
    many = await cramped.chunks(case.talks["video"], 48, logit_bias=case.barred, n=4, temperature=0)
    assert chunks[0][:TOKENS] == tokens
    assert [[t for c in many if c.choice == n for t in c.token_ids] for n in range(4)] == chunks * 4
    assert cramped.engine.stats()["preemptions"] > 0


async def test_omni_hears_all_of_a_long_sound_and_leaves_it_out_when_asked(mrope):
    case = mrope("omni")
    model, long = Pipeline(case.source), Clip(None, tones(0, 31.3))
    assert len(model.prepare(long)[1]) == 2
    torch.testing.assert_close(await model.rows(long), tiny_mrope.reference_rows(case.source, long), atol=1e-4, rtol=0)
    assert [model.prepare(Clip(None, tones(0, seconds)))[0].tokens for seconds in (0.001, 30.01, 60)] == [1, 750, 1500]
    video = case.media["video"]
    muted = Clip(video.frames, tones(0, 6), options={"use_audio": False})
    assert await case.ask(model, [("user", ["what", muted, "is this"])]) == case.answers["video"][1]


@pytest.mark.parametrize("name", ["keye", "qwen3_vl", "glm4v"])
def test_mrope_detail_and_odd_sizes(mrope, name):
    model = Pipeline(mrope(name).source)
    sizes = {"low": (900, 600), "high": (900, 600), "auto": (33, 33)}
    tokens = {detail: model.prepare(noise(0, size), detail)[0].tokens for detail, size in sizes.items()}
    assert tokens == {"low": 6, "high": 24, "auto": 4}
    for size in ((1, 1), (26, 28), (400, 3), (3, 400)):
        for detail in sizes:
            media_info, (piece,) = model.prepare(noise(0, size), detail)
            assert (media_info.tokens > 0, piece.dtype) == (True, np.uint8)
    with pytest.raises(BadRequest, match="5000 x 20, and this model's limit is one side 200 times"):
        model.prepare(noise(0, (5000, 20)))


@pytest.mark.parametrize("name", NAMES)
async def test_mrope_videos_of_any_length_fit_the_context(mrope, name):
    case = mrope(name)
    model, frames = Pipeline(case.source), 1 if case.is_keye else 2
    for clip in (Clip(scenes(0, 1)), Clip(scenes(0, 3)), Clip(scenes(0, 400, (64, 48)), rate=1)):
        assert len(await model.tokens([("user", [clip])], 2, ignore_eos=True)) == 2
    two = [Clip(scenes(seed, 20, (640, 480)), rate=1) for seed in range(2)]
    assert len(await model.tokens([("user", two)], 2, ignore_eos=True)) == 2
    assert model.prepare(Clip(scenes(0, 400, (32, 32)), rate=1, options={"fps": 0.001}))[0].tokens
    for options, count in (({"max_frames": 6}, 6), ({"fps": 3}, 18), ({"max_frames": 1}, 1)):
        steps = model.prepare(Clip(scenes(0, 48), options=options))[0].clip.steps
        assert len(steps) == -(-count // frames)


@pytest.mark.parametrize(("thinking", "suffix"), [(None, ""), (True, "/think"), (False, "/no_think")])
def test_keye_thinks_by_a_suffix(mrope, thinking, suffix):
    case = mrope("keye")
    messages = [Message("user", ("a",)), Message("assistant", ("b",)), Message("user", ("c",))]
    prompt = Pipeline(case.source).media.prompt(messages, ChatOptions(thinking=thinking))
    text = case.tokenizer.decode(prompt.token_ids)
    assert text.endswith(
        f"a<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nc{suffix}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert (prompt.form.reasoning, prompt.form.wrapped) == ("optional", True)


async def test_keye_text_that_spells_a_pad_stays_text(mrope):
    case = mrope("keye_1_5")
    model = Pipeline(case.source)
    media_info = model.prepare(noise(0))[0]
    prompt = model.media.prompt(
        [Message("user", ("<|image_pad|><|video_", "pad|><|frame|>", media_info))], ChatOptions()
    )
    pads = [case.tokenizer.vocab[name] for name in ("<|image_pad|>", "<|video_pad|>", "<|frame|>")]
    assert [prompt.token_ids.count(pad) for pad in pads] == [media_info.tokens, 0, 0]


async def test_keye_adapters_on_the_tower_and_projector_equal_merged_weights(mrope, tmp_path):
    case = mrope("keye")
    layers = [f"visual.vision_model.encoder.layers.1.{name}" for name in ("self_attn.q_proj", "mlp.fc2")]
    tiny.write_plain_adapter(case.source, tmp_path, [*layers, "mlp_AR.linear_1", "mlp_AR.linear_2"])
    model, image = Pipeline(case.source, adapters={"a": str(tmp_path / "adapter")}), case.media["image"]
    merged = await Pipeline(tmp_path / "merged").rows(image)
    torch.testing.assert_close(await model.rows(image, adapter="a"), merged, atol=1e-4, rtol=0)
    assert (await model.rows(image) - merged).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "targets"), [("qwen2_vl", r".*visual.*(qkv|mlp\.0)"), ("ernie", r".*(patch_embed.proj|_linear.fc1)")]
)
async def test_mrope_adapters_under_transformers_new_names_equal_pefts_merge(mrope, tmp_path, name, targets):
    case = mrope(name)
    tiny.write_adapter(case.source, tmp_path, targets)
    model, image = Pipeline(case.source, adapters={"a": str(tmp_path / "adapter")}), case.media["image"]
    expected = tiny_mrope.reference_rows(tmp_path / "merged", image)
    torch.testing.assert_close(await model.rows(image, adapter="a"), expected, atol=1e-4, rtol=0)


def test_keye_names_a_fault_in_its_checkpoint(mrope, tmp_path):
    folder = shutil.copytree(mrope("keye").source, tmp_path / "copy")
    tiny.edit_json(folder / "config.json", rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]})
    with pytest.raises(LoadError, match="mrope_section covers 64 frequencies, but a head has 16"):
        Pipeline(folder)
    tiny.edit_json(folder / "config.json", architectures=["KeyeVL1_5ForConditionalGeneration"])
    with pytest.raises(LoadError, match=r"mlp_AR.pre_norm.weight is \[48\], but config.json implies \[192\]"):
        Pipeline(folder)
