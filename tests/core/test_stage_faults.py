"""A fault in diffusion or the VAE is charged to its image or to its replica, and a broken replica is replaced."""

import asyncio
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from PIL import Image

from deployments import meter
from deployments import model as replicas
from tests import tiny
from triptych.chat.calls import Encode
from triptych.chat.encoder import Encoder
from triptych.errors import Interrupted, Unavailable
from triptych.graph.calls import Ref
from triptych.graph.kind import LoadedStages
from triptych.imagegen.denoiser import DenoisingState
from triptych.imagegen.diffusion import Diffusion
from triptych.imagegen.types import ImageParams
from triptych.imagegen.vae import Vae
from triptych.runtime.devices.transfer import to_embeddings, to_tensor

STEPS, BAD_SEED = 6, 13


class Doubler:
    """A denoiser whose step doubles the seed. It fails on the bad seed's fourth step, part way through its batch."""

    max_batch = 8

    def begin(self, params, seed, conditions, start):
        return DenoisingState(STEPS, torch.tensor([seed]), torch.tensor([seed]), 0)

    def step(self, images):
        if len(images) > self.max_batch:
            raise torch.OutOfMemoryError("CUDA out of memory")
        for image in images:
            if image.latents == BAD_SEED * 8:
                raise ValueError("a bad image")
            image.latents = image.latents * 2

    def stats(self):
        return {}


async def denoise(stage, seed):
    results = [each async for each in stage.denoise(ImageParams("", size=(8, 8), previews=2), seed, None, None)]
    assert [each.preview_index for each in results] == [0, 1, None]
    return int(to_tensor(results[-1].data))


async def test_a_bad_image_fails_alone_and_leaves_diffusion_healthy():
    stage = Diffusion(Doubler(), tiny.CPU, 8)
    for _ in range(4):
        results = await asyncio.gather(*(denoise(stage, seed) for seed in (1, 3, BAD_SEED, 5)), return_exceptions=True)
        assert type(results.pop(2)) is Unavailable
        assert results == [64, 192, 320]
    stage.check_health()


async def test_a_diffusion_batch_that_runs_out_of_memory_is_split():
    denoiser = Doubler()
    denoiser.max_batch = 1
    stage = Diffusion(denoiser, tiny.CPU, 8)
    assert await asyncio.gather(*(denoise(stage, seed) for seed in range(8))) == [64 * seed for seed in range(8)]
    stage.check_health()


@pytest.mark.parametrize(("worked_once", "errors"), [(True, [Interrupted]), (False, [Unavailable] * 2 + [Interrupted])])
async def test_diffusion_that_always_fails_is_unhealthy(worked_once, errors):
    denoiser = Doubler()
    stage = Diffusion(denoiser, tiny.CPU, 8)
    if worked_once:
        await denoise(stage, 1)
    denoiser.max_batch = 0
    for expected in errors:
        with pytest.raises(Unavailable) as caught:
            await denoise(stage, 1)
        assert caught.type is expected
    with pytest.raises(Interrupted):
        stage.check_health()


async def test_the_vae_tells_bad_latents_from_its_own_fault():
    codec = SimpleNamespace(decode=lambda latents: Image.new("RGB", (8 // int(latents), 8)))
    vae, good, bad = Vae(codec, tiny.CPU), to_embeddings(torch.ones(1)), to_embeddings(torch.zeros(1))
    assert await vae.decode(ImageParams(""), good)
    for _ in range(4):
        with pytest.raises(Unavailable, match="ZeroDivisionError") as caught:
            await vae.decode(ImageParams(""), bad)
        assert caught.type is Unavailable
    vae.check_health()
    codec.decode = lambda latents: 1 / 0
    with pytest.raises(Interrupted):
        await vae.decode(ImageParams(""), good)
    with pytest.raises(Interrupted):
        vae.check_health()


async def test_a_replica_with_a_broken_encoder_fails_its_health_check_and_ends_so_that_calls_are_retried(
    checkpoints, monkeypatch
):
    family = tiny.family(checkpoints["smolvlm"])
    encoder = Encoder(family, tiny.CPU)
    monkeypatch.setattr(replicas, "load_stages", lambda *_: (LoadedStages({"encoder": encoder}), None))
    monkeypatch.setattr(meter, "metrics", MagicMock(COUNTERS={}))
    monkeypatch.setattr(replicas, "os", SimpleNamespace(_exit=Mock(side_effect=ChildProcessError)))
    replica = replicas.ModelReplica(family, None, 0)
    await replica.check_health()
    encoder._network.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ChildProcessError):
        await anext(replica.store("tiny", Encode(Ref([np.zeros(3, np.uint8)]), None)))
    with pytest.raises(Interrupted):
        await replica.check_health()
