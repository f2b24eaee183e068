"""Encodes a reference image twice: through the VAE and the latent embedder, and through SigLIP2."""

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
    def __init__(self, config: Any, num_tokens: int) -> None:
        super().__init__()
        self.num_tokens = num_tokens
        self.embeddings = Siglip2VisionEmbeddings(config)
        self.encoder = Siglip2Encoder(config)
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, patches: Tensor) -> Tensor:
        """From [rows, columns, values] to [num_tokens, width]. The padding attends to the patches, and is kept."""
        grid: Any = torch.tensor([patches.shape[:2]])
        side = self.embeddings.position_embedding_size
        table = self.embeddings.position_embedding.weight.unflatten(0, (side, side))
        count = int(grid.prod())
        is_patch = torch.arange(self.num_tokens, device=patches.device) < count
        x = self.embeddings.patch_embedding(F.pad(patches.flatten(0, 1), (0, 0, 0, self.num_tokens - count)))
        x = x + self.embeddings.resize_positional_embeddings(table, grid, self.num_tokens)
        return self.post_layernorm(self.encoder(x, attention_mask=is_patch[None, None, None]).last_hidden_state)[0]


class ReferenceImageEncoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.vae_config = config["vae"]
        vision = Siglip2VisionConfig(**{key: value for key, value in config["vit"].items() if key in _VISION_KEYS})
        vision._attn_implementation = "sdpa"
        self.vision_model = Siglip2(vision, config["vit_processor"]["max_num_patches"])
        aligner = nn.Sequential(nn.Linear(vision.hidden_size, width), nn.GELU(), nn.Linear(width, width))
        self.vision_aligner = nn.ModuleDict({"layers": aligner})
        self.vae = nn.ModuleDict({"encoder": vae.Encoder(self.vae_config)})
        self.latent_embedder = LatentEmbedder(
            self.vae_config["latent_channels"], config["patch_embed_hidden_dim"], width
        )

    def forward(self, pieces: list[Tensor]) -> list[Tensor]:
        """A piece is uint8: [height, width, 3] for the VAE, or [rows, columns, side, side, 3] for SigLIP2."""
        return [
            self._encode_with_vae(piece) if piece.dim() == 3 else self._encode_with_siglip(piece) for piece in pieces
        ]

    def _encode_with_siglip(self, patches: Tensor) -> Tensor:
        return self.vision_aligner["layers"](self.vision_model(self._normalize(patches).flatten(2)))

    def _encode_with_vae(self, image: Tensor) -> Tensor:
        """Embeds the latents at timestep 0. The pixels seed the VAE's sampling, so that the result can be cached."""
        generator = torch.Generator().manual_seed(zlib.crc32(image.cpu().numpy().tobytes()))
        pixels = self._normalize(image).permute(2, 0, 1)[None]
        scale = self.vae_config["ffactor_spatial"]
        shape = (1, self.vae_config["latent_channels"], image.shape[0] // scale, image.shape[1] // scale)
        latents = self.vae["encoder"](pixels, torch.randn(shape, generator=generator).to(pixels))
        return self.latent_embedder(latents, torch.zeros(1, 3, device=image.device))[0]

    def _normalize(self, pixels: Tensor) -> Tensor:
        return (pixels / 127.5 - 1).to(self.vision_model.post_layernorm.weight.dtype)
