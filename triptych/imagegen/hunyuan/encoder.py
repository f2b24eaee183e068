"""How the model sees a reference image: once through the VAE and the way in, and once through SigLIP2."""

import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Siglip2VisionConfig
from transformers.models.siglip2.modeling_siglip2 import Siglip2Encoder, Siglip2VisionEmbeddings

from triptych.imagegen.hunyuan import vae
from triptych.imagegen.hunyuan.latent_projections import LatentEmbedder

# The published config also has keys that transformers no longer takes.
_VISION_KEYS = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"}
_VISION_KEYS |= {"num_patches", "patch_size", "hidden_act", "layer_norm_eps"}


class Siglip2(nn.Module):
    def __init__(self, config: Any, slots: int) -> None:
        super().__init__()
        self.embeddings, self.encoder, self.slots = Siglip2VisionEmbeddings(config), Siglip2Encoder(config), slots
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, patches: Tensor) -> Tensor:
        """From [rows, columns, values] to [slots, width]. The padding's rows count too: they see the real patches."""
        grid: Any = torch.tensor([patches.shape[:2]])
        side = self.embeddings.position_embedding_size
        table = self.embeddings.position_embedding.weight.unflatten(0, (side, side))
        real = torch.arange(self.slots, device=patches.device) < (count := int(grid.prod()))
        x = self.embeddings.patch_embedding(F.pad(patches.flatten(0, 1), (0, 0, 0, self.slots - count)))
        x = x + self.embeddings.resize_positional_embeddings(table, grid, self.slots)
        return self.post_layernorm(self.encoder(x, attention_mask=real[None, None, None]).last_hidden_state)[0]


class ReferenceImageEncoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.latents = config["hidden_size"], config["vae"]
        vision = Siglip2VisionConfig(**{key: value for key, value in config["vit"].items() if key in _VISION_KEYS})
        vision._attn_implementation = "sdpa"
        self.vision_model = Siglip2(vision, config["vit_processor"]["max_num_patches"])
        aligner = nn.Sequential(nn.Linear(vision.hidden_size, width), nn.GELU(), nn.Linear(width, width))
        self.vision_aligner = nn.ModuleDict({"layers": aligner})
        self.vae = nn.ModuleDict({"encoder": vae.Encoder(self.latents)})
        self.latent_embedder = LatentEmbedder(self.latents["latent_channels"], config["patch_embed_hidden_dim"], width)

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        """A piece is uint8: [height, width, 3] for the VAE, or [rows, columns, side, side, 3] for SigLIP2."""
        return [self._paint(piece) if piece.dim() == 3 else self._look(piece) for piece in pieces]

    def _look(self, patches: Tensor) -> Tensor:
        return self.vision_aligner["layers"](self.vision_model(self._scaled(patches).flatten(2)))

    def _paint(self, picture: Tensor) -> Tensor:
        """The row of time 0, and the slots. The picture seeds its own draw, so that its rows can be cached."""
        generator = torch.Generator().manual_seed(zlib.crc32(picture.cpu().numpy().tobytes()))
        pixels, scale = self._scaled(picture).permute(2, 0, 1)[None], self.latents["ffactor_spatial"]
        shape = (1, self.latents["latent_channels"], picture.shape[0] // scale, picture.shape[1] // scale)
        latents = self.vae["encoder"](pixels, torch.randn(shape, generator=generator).to(pixels))
        return self.latent_embedder(latents, torch.zeros(1, 3, device=picture.device))[0]

    def _scaled(self, pixels: Tensor) -> Tensor:
        return (pixels / 127.5 - 1).to(self.vision_model.post_layernorm.weight.dtype)
