"""The model's decoder stage. It thinks, recaptions and chooses a size, and then hands on its KV cache.

Each of these is a request to the engine, which finds the one before in its prefix cache.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from triptych.chat.decoder import Decoder
from triptych.engines.native.engine import NativeEngine
from triptych.imagegen.hunyuan.family import HunyuanImage3
from triptych.imagegen.hunyuan.prompt_builder import MARKS, image_room
from triptych.imagegen.hunyuan.sequence import TokenSequence
from triptych.imagegen.hunyuan.shards import gather_heads
from triptych.imagegen.types import ImageParams
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.transfer import to_embeddings
from triptych.runtime.worker import DeviceThread
from triptych.types import ChatOptions, Embeddings, SamplingParams

# Far more than any two logits differ by.
_FORCE = 1000.0


@dataclass(frozen=True)
class HandOff:
    """Keys and values, [layers, tokens, 2 * kv_heads, dim], of all that precedes the image's timestep token.

    With guidance, `negative` has that row's last tokens. Before them, it is the same as `positive`. Within a replica
    these are tensors, of which each rank has its own heads.
    """

    positive: Tensor | Embeddings
    negative: Tensor | Embeddings | None


class Reasoner(Decoder):
    def __init__(self, family: HunyuanImage3, engine: NativeEngine, device: Device | None) -> None:
        """With a `device` of its own, it moves the cache out of the replica."""
        super().__init__(family, engine)
        self._family, self._engine, self._mover = (
            family,
            engine,
            device and (DeviceThread("decoder", device), device.ranks),
        )
        # Little memory is left beside the engine's cache, so one live copy waits there at a time, and one other.
        self._moving = {background: asyncio.Lock() for background in (False, True)}

    async def condition(
        self, params: ImageParams, script: TokenSequence, embeddings: list[Embeddings]
    ) -> tuple[ImageParams, HandOff]:
        family = self._family
        params, script = await self._write(params, script, embeddings)
        script = family.begin_image(script.add(*family.marks("<answer>") * family.instructed))
        if not params.size:
            sampling = SamplingParams(
                1, logit_bias=dict.fromkeys(family.sizes.values(), _FORCE), background=params.background
            )
            (token,) = await self._tokens(script, embeddings, sampling)
            params = replace(params, size=next(size for size, its in family.sizes.items() if its == token))
        assert params.size and params.guidance_scale is not None
        script = script.add(family.sizes[params.size])
        positive, negative = await self._export(params, script, embeddings, 0), None
        if params.guidance_scale > 1 and not family.guided and script.first_wish < len(script.tokens):
            negative = await self._export(
                params, script.negative(*family.marks("<cfg>")), embeddings, script.first_wish
            )
        return params, HandOff(positive, negative)

    async def _write(
        self, params: ImageParams, script: TokenSequence, embeddings: list[Embeddings]
    ) -> tuple[ImageParams, TokenSequence]:
        """What the caller supplies takes the place of what the model would write."""
        family, before = self._family, script
        room = min(family.context - image_room(family, params), self._engine.context - MARKS)
        texts = {"think": params.reasoning, "recaption": params.revised_prompt}
        given = {tag: family.template.encode_plain(text) for tag, text in texts.items() if text}
        # A caller who brings the recaption leaves nothing to think about.
        tags = [tag for tag in texts if tag in given or (tag in (params.bot_task or "") and "recaption" not in given)]
        for left, tag in zip(range(len(tags), 0, -1), tags, strict=True):
            if not (tokens := given.get(tag)):
                opening, closing = family.marks(f"<{tag}>", f"</{tag}>")
                most = min((room - len(script.tokens)) // left, family.generation.get("max_new_tokens", 2048))
                sampling = self._sampling_params(
                    ChatOptions(max(most, 1), seed=params.seed, background=params.background), 0
                )
                sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids | {closing})
                tokens = await self._tokens(script.add(opening), embeddings, sampling)
                texts[tag] = family.vocabulary.backend.decode(tokens)
            if tag == "recaption" and family.generation.get("drop_think"):
                script = before
            script = family.tagged(script, tag, tokens)
        return replace(params, reasoning=texts["think"], revised_prompt=texts["recaption"]), script

    async def _tokens(
        self, script: TokenSequence, embeddings: Sequence[Embeddings], sampling: SamplingParams
    ) -> list[int]:
        chunks = [chunk async for chunk in self._engine.generate(script.prompt(), embeddings, sampling)]
        return [token for chunk in chunks for token in chunk.token_ids if token not in sampling.stop_token_ids]

    async def _export(
        self, params: ImageParams, script: TokenSequence, embeddings: Sequence[Embeddings], start: int
    ) -> Tensor | Embeddings:
        export = partial(self._engine.export, script.prompt(), embeddings, start, params.background)
        if not self._mover:
            return await export()
        worker, ranks = self._mover
        async with self._moving[params.background]:
            cache = await export()
            return await worker.run(lambda: to_embeddings(ranks.run(gather_heads, cache, ranks)))
