"""The model's diffusion stage. A step runs only the timestep's tokens and the image's slots, on the handed cache."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triptych.imagegen.denoiser import Trajectory
from triptych.imagegen.hunyuan.backbone import Backbone
from triptych.imagegen.hunyuan.family import HunyuanImage3
from triptych.imagegen.hunyuan.latent_projections import LatentEmbedder, VelocityHead
from triptych.imagegen.hunyuan.reasoner import HandOff
from triptych.imagegen.hunyuan.sequence import positions
from triptych.imagegen.hunyuan.shards import own_heads
from triptych.imagegen.types import ImageParams, Tensors
from triptych.models.network import attend_to_all
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.encoder_tuning import fastest_attention
from triptych.runtime.devices.transfer import to_device
from triptych.runtime.rotary import Angles
from triptych.types import Embeddings

# A row's handed cache: the positive one, and for a negative row the last tokens that take the place of that's.
Prefix = tuple[Tensor, Tensor | None]


def sigmas(steps: int, shift: float) -> list[float]:
    """The share of noise, from 1 to 0."""
    even = np.linspace(1, 0, steps + 1)
    return list((shift * even / (1 + (shift - 1) * even)).tolist())


class Velocity:
    """What each rank runs."""

    def __init__(self, family: HunyuanImage3, backbone: Backbone, device: Device) -> None:
        widths = (
            family.facts["vae"]["latent_channels"],
            family.facts["patch_embed_hidden_dim"],
            family.text_config.hidden_size,
        )
        self._in = family.load_part(lambda: LatentEmbedder(*widths, family.guided, family.mean_flow), device)
        self._out = family.load_part(lambda: VelocityHead(*widths), device)
        self._backbone, self._device, self._rotary = backbone, device, backbone.rotary(device.torch)
        # The choice holds for the whole process, so it is made for good: another thread's exit would undo it.
        self._attention = ExitStack()
        self._attention.enter_context(fastest_attention())

    def inject(self, cache: Embeddings) -> Tensor:
        return own_heads(to_device(cache, self._device.torch), self._device.ranks).to(self._device.dtype).contiguous()

    def __call__(self, latents: np.ndarray, times: np.ndarray, images: list[int], prefixes: list[Prefix]) -> Tensor:
        """For each row, which has a prefix and one of the `images`. `times` are as `LatentEmbedder` takes them."""
        device, grid = self._device.torch, latents.shape[2:]
        when = torch.tensor(times, dtype=torch.float32, device=device)
        x = self._in(torch.tensor(latents, dtype=self._device.dtype, device=device), when)[images]
        count, lead = x.shape[1], x.shape[1] - grid[0] * grid[1]
        starts = [positive.shape[1] for positive, _ in prefixes]
        places = np.hstack([positions(start, start + count, [(start + lead, grid[0], grid[1])]) for start in starts])
        angles = Angles(self._rotary, torch.tensor(places.T.copy(), device=device))
        hidden = self._backbone.raw(x.flatten(0, 1), angles, partial(_attend, prefixes, lead))
        return self._out(hidden.unflatten(0, (-1, count))[:, lead:].unflatten(1, grid), when[images, 0])


def _attend(prefixes: list[Prefix], lead: int, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
    """Each row's `lead` tokens are causal. Its slots see everything, so they need no mask."""
    out = []
    for (positive, negative), q, own in zip(
        prefixes, queries.chunk(len(prefixes)), kv.chunk(len(prefixes)), strict=True
    ):
        start = positive.shape[1]
        before = [positive[layer]] if negative is None else [positive[layer, : -negative.shape[1]], negative[layer]]
        seen = torch.cat((*before, own))
        out += [attend_to_all(q[n : n + 1], seen[: start + n + 1]) for n in range(lead)]
        out.append(attend_to_all(q[lead:], seen))
    return torch.cat(out)


@dataclass(eq=False)
class Run(Trajectory):
    """Its latents are float32, on the CPU. With guidance, its second prefix is the negative row's."""

    sigmas: list[tuple[float, float]]
    guidance: float
    prefixes: list[Prefix]


class HunyuanDenoiser:
    def __init__(self, family: HunyuanImage3, backbone: Backbone, device: Device) -> None:
        self._family, self._ranks = family, device.ranks
        self._velocity = self._ranks.make(Velocity, family, backbone, device)
        self._counts = {"handed_tokens": 0, "denoised_tokens": 0}

    def begin(self, params: ImageParams, seed: int, conditions: HandOff, start: Tensors) -> Run:
        assert params.size and params.num_inference_steps and params.guidance_scale is not None
        family = self._family
        positive, negative = self._injected(conditions.positive), self._injected(conditions.negative)
        prefixes = [(positive, None), *[(positive, negative)] * (negative is not None)]
        shape = (
            1,
            family.facts["vae"]["latent_channels"],
            params.size[1] // family.scale,
            params.size[0] // family.scale,
        )
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        steps = list(pairwise(sigmas(params.num_inference_steps, family.generation.get("flow_shift", 3.0))))
        return Run(len(steps), noise, noise, 0, steps, params.guidance_scale, prefixes)

    def step(self, images: list[Run]) -> None:
        times = 1000 * np.array([(run.sigmas[run.done][0], run.guidance, run.sigmas[run.done][1]) for run in images])
        # As its vendor does, which makes 2496 of 2500. The embedding tells them well apart.
        times[:, 1] = torch.tensor(times[:, 1]).bfloat16().tolist()
        rows = [(image, prefix) for image, run in enumerate(images) for prefix in run.prefixes]
        latents = torch.cat([run.latents for run in images]).numpy()
        outputs = self._ranks.run(self._velocity, latents, times, *map(list, zip(*rows, strict=True)))
        for run, output in zip(images, outputs.float().cpu().split([len(r.prefixes) for r in images]), strict=True):
            velocity = output[1:] + run.guidance * (output[:1] - output[1:]) if len(output) > 1 else output
            now, then = run.sigmas[run.done]
            run.guess, run.latents = run.latents - now * velocity, run.latents + (then - now) * velocity
        lead = 1 + self._family.guided + self._family.mean_flow
        self._counts["denoised_tokens"] += len(rows) * (lead + latents[0, 0].size)

    def stats(self) -> dict[str, int]:
        """Tokens whose keys and values were injected, and tokens that went through the backbone here."""
        return self._counts

    def _injected(self, cache: Any) -> Any:
        if isinstance(cache, Embeddings):
            cache = self._ranks.make(self._velocity.inject, cache)
        self._counts["handed_tokens"] += 0 if cache is None else cache.shape[1]
        return cache
