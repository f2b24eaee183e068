"""HunyuanImage-3's parts against vllm-omni's, in the golden file, and against transformers'."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Siglip2ImageProcessor, Siglip2VisionConfig, Siglip2VisionModel

from tests import tiny
from tests.image_pipeline import LocalImageModel
from tests.pictures import noise
from tests.tiny_hunyuan import SLOTS, VAE, VIT, WIDTH, golden, seeded
from triptych.errors import LoadError
from triptych.imagegen.hunyuan import vae
from triptych.imagegen.hunyuan.denoiser import sigmas
from triptych.imagegen.hunyuan.latent_projections import LatentEmbedder, VelocityHead
from triptych.imagegen.hunyuan.sequence import positions
from triptych.imagegen.hunyuan.shards import shard_config
from triptych.imagegen.hunyuan.sizes import trained_sizes
from triptych.kinds import resolve_model
from triptych.models.family import Family
from triptych.runtime.rotary import Angles
from triptych.settings import ModelSettings

LATENTS, TIMES = seeded("latents", (2, 4, 3, 5)) * 8, torch.tensor([1000.0, 57.7])


@pytest.fixture(scope="module")
def processor(saved_hunyuan):
    return tiny.processor(saved_hunyuan("distil"))


def assert_golden(tensor, name):
    np.testing.assert_allclose(tensor.detach(), golden()[name], atol=1e-4, rtol=0)


def test_hunyuan_vae_equals_the_reference(processor):
    encoder, pixels = (
        Family(processor.model).encoder.load(tiny.CPU).vae["encoder"],
        seeded("pixels", (1, 3, 12, 20)) * 12,
    )
    mean, above = (encoder(pixels, noise) / VAE["scaling_factor"] for noise in (0, 1))
    assert_golden(mean, "mean")
    assert_golden(above - mean, "deviation")
    assert_golden(processor.load_module(lambda: vae.Decoder(VAE), tiny.CPU, "vae.decoder.")(LATENTS), "decoded")


def test_hunyuan_unets_equal_the_reference(processor):
    rows = processor.load_module(lambda: LatentEmbedder(4, 32, WIDTH, True, True), tiny.CPU)(
        LATENTS, TIMES[:, None].expand(2, 3)
    )
    for index, name in enumerate(("timestep_emb", "guidance_emb", "timestep_r_emb")):
        assert_golden(rows[:, index], name)
    assert_golden(rows[:, 3:], "slots")
    velocity_head = processor.load_module(lambda: VelocityHead(4, 32, WIDTH), tiny.CPU)
    assert_golden(velocity_head(seeded("rows", (2, 15, WIDTH)).unflatten(1, (3, 5)) * 30, TIMES), "velocity")


def test_hunyuan_rope_sizes_and_schedule_equal_the_reference(processor):
    places = positions(0, 11, [(3, 2, 3)])
    assert places[1:].tolist() == [[0, 1, 2, 5, 5, 5, 6, 6, 6, 9, 10], [0, 1, 2, 4, 5, 6, 4, 5, 6, 9, 10]]
    rotary = processor.load_decoder(tiny.CPU).rotary(tiny.CPU.torch)
    assert_golden(Angles(rotary, torch.tensor(places.T)).table, "turns")
    assert [list(size) for size in trained_sizes(1024)] == golden()["sizes"].tolist()
    assert sigmas(50, 3.0)[-2:] == pytest.approx([0.0577, 0], abs=1e-4)


@pytest.mark.parametrize("size", [(50, 30), (9, 9), (20, 70)])
def test_hunyuan_siglip2_and_aligner_equal_the_reference(processor, size):
    encoder, image = Family(processor.model).encoder.load(tiny.CPU), noise(0, size)
    assert_golden(encoder.vision_aligner["layers"](seeded("seen", (3, VIT["hidden_size"])) * 6), "aligned")
    theirs = Siglip2VisionModel(Siglip2VisionConfig(**VIT))
    stored = load_file(processor.folder / "model.safetensors")
    theirs.load_state_dict(
        {name: stored[f"vision_model.{name.removeprefix('vision_model.')}"] for name in theirs.state_dict()}
    )
    inputs = Siglip2ImageProcessor(patch_size=4, max_num_patches=SLOTS)(image, return_tensors="pt")
    _, (_, patches) = processor.prepare("key", image, "high")
    pixels = torch.tensor(patches).flatten(2).flatten(0, 1) / 127.5 - 1
    # Pillow and torchvision round a resized pixel differently.
    torch.testing.assert_close(pixels, inputs["pixel_values"][0, : len(pixels)], atol=0.016, rtol=0)
    inputs["pixel_values"][0, : len(pixels)] = pixels
    expected = encoder.vision_aligner["layers"](theirs(**inputs).last_hidden_state[0])
    torch.testing.assert_close(encoder([torch.tensor(patches)])[0], expected, atol=1e-4, rtol=0)


def test_hunyuan_shares_one_backbone_by_default_and_splits_on_request(hunyuan, saved_hunyuan):
    groups = resolve_model("h", ModelSettings(source=str(saved_hunyuan("base")))).groups
    assert [group.stages for group in groups] == [("encoder", "decoder", "vae", "diffusion")]
    together, split = (hunyuan("instruct", placement).stages for placement in ("together", "split"))
    assert together["diffusion"]._denoiser._velocity._backbone is together["decoder"].engine._runner._network
    assert {name.split(".")[0] for name in split["diffusion"]._denoiser._velocity._backbone.state_dict()} == {"layers"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"engine": "vllm"}, "only the native engine"),
        ({"decoder": {"tensor_parallel": 2}}, "set decoder.tensor_parallel under diffusion"),
        ({"decoder": {"dtype": "float16"}}, "need the same dtype"),
        ({"vae": {"tiling": True}}, "no use for vae.tiling"),
    ],
)
def test_hunyuan_refuses_settings_that_it_cannot_honour(saved_hunyuan, given, message):
    with pytest.raises(LoadError, match=message):
        resolve_model("h", ModelSettings(source=str(saved_hunyuan("base")), **given))


def test_hunyuan_refuses_ranks_that_do_not_divide_it(processor):
    with pytest.raises(LoadError, match="tensor_parallel is 3, but must divide the 2 KV heads"):
        shard_config(processor.backbone_config, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"final_layer.model.1.2.bias": None}, "lacks tensors: final_layer.model.1.2.bias"),
        ({"model.layers.1.mlp.experts.4.down_proj.weight": torch.ones(2, 2)}, "unexpected tensors: model.layers.1"),
        ({"stray": torch.ones(1)}, "unexpected tensors: stray"),
        ({"model.layers.0.self_attn.qkv_proj.weight": torch.ones(7, 7)}, r"qkv_proj.weight is \[7, 7\]"),
    ],
)
def test_hunyuan_names_a_wrong_tensor(saved_hunyuan, tmp_path, change, message):
    folder = shutil.copytree(saved_hunyuan("base"), tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        LocalImageModel(folder)
