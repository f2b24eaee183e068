"""The one position algorithm, against each family's own, on seeded random mixes."""

import inspect

import numpy as np
import pytest
import torch
import transformers as hf

from tests import tiny, tiny_mrope
from tests.mixes import MIXES, mix, patch_grids
from tests.mrope_cases import golden
from triptych.engines.native.request import Request
from triptych.errors import BadRequest
from triptych.types import ChatOptions, ClipInfo, MediaInfo, Message, SamplingParams, VideoStep


def transformers_positions(name, source, media, prompt):
    model, ids = tiny_mrope.reference(source)[0], torch.tensor([prompt.token_ids])
    kinds, given = torch.zeros_like(ids), {"attention_mask": torch.ones_like(ids)}
    for number, kind in enumerate(("image", "video"), start=1):
        pairs = [(m, span) for m, span in zip(media, prompt.media, strict=True) if m.kind == kind]
        # ERNIE counts a video's frames, where the others count its steps.
        frames = torch.tensor([2 if (name, kind) == ("ernie", "video") else 1, 1, 1])
        given[f"{kind}_grid_thw"] = torch.cat([patch_grids(m) * frames for m, _ in pairs]) if pairs else None
        for _, span in pairs:
            kinds[0, span.indices] = number
    seconds = torch.tensor([media_info.clip.step_seconds for media_info in media if media_info.kind == "video"])
    if name != "omni":
        return type(model.model).get_rope_index(
            model.model, ids, mm_token_type_ids=kinds, second_per_grid_ts=seconds, **given
        )
    sounds = [media_info.clip for media_info in media if media_info.clip and media_info.clip.sound_tokens]
    return model.get_rope_index(
        ids,
        use_audio_in_video=any(clip.steps for clip in sounds),
        audio_seqlens=torch.tensor([4 * clip.sound_tokens for clip in sounds]),
        second_per_grids=seconds,
        **given,
    )


@pytest.mark.parametrize("name", tiny_mrope.NAMES)
def test_mrope_positions_and_deltas_equal_transformers(mrope, name):
    source = mrope(name).source
    if name == "qwen2_5_vl" and "int(next(second" in inspect.getsource(hf.Qwen2_5_VLModel.get_rope_index):
        pytest.skip("this release of transformers rounds a step down to whole seconds")
    processor = tiny.processor(source, video_positions="transformers")
    for seed in range(100):
        media, prompt = mix(processor, seed)
        expected, delta = transformers_positions(name, source, media, prompt)
        assert prompt.positions.tolist() == expected[:, 0].tolist(), seed
        assert Request(prompt, (), SamplingParams(1)).position_delta == delta


@pytest.mark.parametrize(
    ("name", "setting", "theirs"),
    [
        ("keye", "vllm", "keye"),
        ("keye", "default", "qwen2_5_vl"),
        ("keye_1_5", "default", "keye_1_5"),
        ("qwen2_5_vl", "vllm", "qwen2_5_vl"),
        ("qwen2_5_vl", "default", "qwen2_5_vl"),
    ],
)
def test_mrope_positions_equal_vllms(mrope, name, setting, theirs):
    processor = tiny.processor(mrope(name).source, video_positions=setting)
    ours = np.concatenate([mix(processor, seed)[1].positions for seed in range(MIXES)], axis=1)
    assert ours.tolist() == golden()[f"{theirs}_positions"].tolist()


@pytest.mark.parametrize(("name", "last_time"), [("qwen2_vl", 29), ("qwen2_5_vl", 58)])
def test_text_after_a_long_video_resumes_after_its_largest_position(mrope, name, last_time):
    clip = ClipInfo(tuple(VideoStep(2, 3, second) for second in range(30)), 1.0)
    prompt = tiny.processor(mrope(name).source).prompt(
        [Message("user", (MediaInfo("", (), 180, clip=clip), "?"))], ChatOptions()
    )
    first, last = prompt.media[0].indices[[0, -1]]
    assert prompt.positions[:, last + 1].tolist() == [first + last_time + 1] * 3


def test_omni_refuses_times_past_the_mrope_table(mrope):
    media_info = MediaInfo("", (), 2, clip=ClipInfo((VideoStep(1, 1, 0), VideoStep(1, 1, 500)), 500))
    with pytest.raises(BadRequest, match="positions reach"):
        tiny.processor(mrope("omni").source).prompt([Message("user", (media_info,))], ChatOptions())
