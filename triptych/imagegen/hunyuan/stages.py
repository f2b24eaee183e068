"""The model's stages in one replica. A decoder and a diffusion stage that share one also share the backbone."""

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
from triptych.imagegen.hunyuan.family import HunyuanImage3
from triptych.imagegen.hunyuan.reasoner import Reasoner
from triptych.imagegen.vae import Vae
from triptych.models.family import Family
from triptych.models.model import Model
from triptych.runtime.devices.device import Device
from triptych.runtime.devices.ranks import Ranks

# Beside a diffusion stage, the decoder's cache cannot take all the memory that is left.
_CONTEXTS_WHEN_TOGETHER = 4


class HunyuanCodec:
    def __init__(self, family: HunyuanImage3, device: Device) -> None:
        self._decoder = family.load_part(lambda: vae.Decoder(family.facts["vae"]), device, "vae.decoder.")

    def decode(self, latents: Tensor) -> Image.Image:
        pixels = (self._decoder(latents)[0].float() * 127.5 + 127.5).round().clamp(0, 255)
        return Image.fromarray(pixels.to(torch.uint8).permute(1, 2, 0).cpu().numpy())


def load_stages(model: Model, names: tuple[str, ...], claim: Callable[[str], Device], ranks: Ranks) -> dict[str, Stage]:
    """The encoder and the VAE are small, and run on the first rank alone."""
    family, stages, settings = ranks.make(HunyuanImage3, model), dict[str, Stage](), model.settings
    if "encoder" in names:
        encoder = Encoder(Family(model), claim("encoder"))
        encoder.warm_up()
        stages["encoder"] = encoder
    if "vae" in names:
        stages["vae"] = Vae(HunyuanCodec(family, device := claim("vae")), device)
    devices = {name: claim(name) for name in names if name in ("decoder", "diffusion")}
    if devices:
        backbone = ranks.make(family.load_decoder, next(iter(devices.values())), "decoder" in names)
    if "decoder" in names:
        usual = _CONTEXTS_WHEN_TOGETHER * family.context if "diffusion" in names else None
        sizes = {"drafters": (), "kv_cache_tokens": settings.decoder.kv_cache_tokens or usual}
        decoder = settings.decoder.model_copy(update=sizes)
        engine = NativeEngine(backbone, family.vocabulary, devices["decoder"], decoder, family.context)
        stages["decoder"] = Reasoner(family, engine, None if "diffusion" in names else claim("decoder"))
    if "diffusion" in names:
        denoiser = HunyuanDenoiser(family, backbone, devices["diffusion"])
        beside = [engine.has_requests] if "decoder" in names else []
        stages["diffusion"] = Diffusion(denoiser, devices["diffusion"], settings.diffusion.max_running, *beside)
    return stages
