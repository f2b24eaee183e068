"""The table of M-RoPE families: for each, a tiny checkpoint, media, and an outside reference's results for them."""

from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from tests import tiny_keye, tiny_mrope
from tests.clips import Clip, scenes, tones
from tests.pictures import noise

NAMES = [*tiny_keye.VERSIONS, *tiny_mrope.NAMES]
# These differ from a family above only in their decoders, so tests of media leave them out.
WITH_MOE = [*NAMES, *tiny_mrope.MOE_NAMES]
TOKENS = 12
# Keye's golden file has every seventh row.
EVERY = 7
# The video's time axis reaches further than its height and width.
MEDIA = {"image": noise(0, (200, 120)), "video": Clip(scenes(0, 48))}
SOUNDS = {
    "audio": Clip(None, tones(0, 1.3)),
    "audio_in_video": Clip(scenes(1, 40), tones(1, 4.3), options={"fps": 1.2}),
}


@cache
def golden():
    return dict(np.load(Path(__file__).parent / "golden" / "keye.npz"))


class Case:
    def __init__(self, name, folder):
        self.name, self.is_keye = name, name in tiny_keye.VERSIONS
        self.source = (tiny_keye if self.is_keye else tiny_mrope).write(name, folder)
        self.media = tiny_keye.MEDIA if self.is_keye else MEDIA | (SOUNDS if name == "omni" else {})
        self.talks = {kind: [("user", ["what", media_info, "is this"])] for kind, media_info in self.media.items()}
        if not self.is_keye:
            self.talks["text"] = [("user", ["what is this?"])]
            # transformers' GLM fails on images beside videos, and its Omni gives all videos one rate.
            first, last = ("a", "b") if name.startswith("glm4v") else (noise(1, (30, 300)), noise(2))
            other = Clip(scenes(2, 16 if name == "omni" else 28, (60, 130)))
            self.talks["mixed"] = [("user", [first, MEDIA["video"]]), ("assistant", ["yes"]), ("user", [other, last])]
        self.tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(self.source)
        self.barred = dict.fromkeys(tiny_mrope.control(self.tokenizer), -100)

    @cached_property
    def answers(self):
        """For each talk, its prompt and its greedy tokens."""
        if self.is_keye:
            return {
                k: [golden()[f"{self.name}_{k}_{part}"].tolist() for part in ("prompt", "tokens")] for k in self.talks
            }
        return {key: tiny_mrope.reference_tokens(self.source, talk, TOKENS) for key, talk in self.talks.items()}

    @property
    def tokens(self):
        return [tokens for _, tokens in self.answers.values()]

    def rows(self, kind):
        """The reference's embeddings, and which of all rows they are."""
        if self.is_keye:
            return torch.from_numpy(golden()[f"{self.name}_{kind}_rows"]), slice(None, None, EVERY)
        return tiny_mrope.reference_rows(self.source, self.media[kind]), slice(None)

    async def ask(self, pipeline, talk):
        return await pipeline.tokens(talk, TOKENS, logit_bias=self.barred)
