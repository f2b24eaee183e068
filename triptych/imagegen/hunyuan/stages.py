"""Loads the stages of one replica. If it has both the decoder and the diffusion stage, they share one backbone."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from triptych.chat.encoder import Encoder
from triptych.engines.native.engine import NativeEngine
from triptych.graph.kind import Stage
from triptych.imagegen.diffusion import Diffusion
from triptych.imagegen.hunyuan import vae
from triptych.imagegen.hunyuan.denoiser import HunyuanDenoiser
from triptych.imagegen.hunyuan.family import HunyuanProcessor
from triptych.imagegen.hunyuan.reasoner import Reasoner
from triptych.imagegen.vae import Vae
from triptych.models.family import Family
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.ranks import Ranks

# Beside a diffusion stage, the decoder's cache cannot take all the memory that is left.
_CONTEXTS_WHEN_TOGETHER = 4


class HunyuanCodec:
    def __init__(self, processor: HunyuanProcessor, device: Device) -> None:
        self._decoder = processor.load_module(lambda: vae.Decoder(processor.raw_config["vae"]), device, "vae.decoder.")

    def decode(self, latents: Tensor) -> Image.Image:
        pixels = (self._decoder(latents)[0].float() * 127.5 + 127.5).round().clamp(0, 255)
        return Image.fromarray(pixels.to(torch.uint8).permute(1, 2, 0).cpu().numpy())


def load_stages(model: Model, names: tuple[str, ...], claim: Callable[[str], Device], ranks: Ranks) -> dict[str, Stage]:
    """The encoder and the VAE are small, and run on the first rank alone."""
    processor = ranks.make(HunyuanProcessor, model)
    settings = model.settings
    stages: dict[str, Stage] = {}
    if "encoder" in names:
        encoder = Encoder(Family(model), claim("encoder"))
        encoder.warm_up()
        stages["encoder"] = encoder
    if "vae" in names:
        device = claim("vae")
        stages["vae"] = Vae(HunyuanCodec(processor, device), device)
    devices = {name: claim(name) for name in names if name in ("decoder", "diffusion")}
    if devices:
        backbone = ranks.make(processor.load_decoder, next(iter(devices.values())), "decoder" in names)
    if "decoder" in names:
        default_tokens = _CONTEXTS_WHEN_TOGETHER * processor.context if "diffusion" in names else None
        overrides = {"drafters": (), "kv_cache_tokens": settings.decoder.kv_cache_tokens or default_tokens}
        decoder = settings.decoder.model_copy(update=overrides)
        engine = NativeEngine(backbone, processor.vocabulary, devices["decoder"], decoder, processor.context)
        stages["decoder"] = Reasoner(processor, engine, None if "diffusion" in names else claim("decoder"))
    if "diffusion" in names:
        denoiser = HunyuanDenoiser(processor, backbone, devices["diffusion"])
        decoder_is_busy = engine.has_requests if "decoder" in names else None
        stages["diffusion"] = Diffusion(denoiser, devices["diffusion"], settings.diffusion.max_running, decoder_is_busy)
    return stages
