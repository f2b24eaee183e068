"""Whisper's encoder and decoder. Their modules have the names of a checkpoint's tensors."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from triptych.models.model import Model
from triptych.runtime.checkpoints import weights
from triptych.runtime.checkpoints.allocate import allocate
from triptych.runtime.devices.device import Device
from triptych.transcription.whisper.config import FRAMES_PER_EMBEDDING, StackConfig, WhisperConfig
from triptych.transcription.whisper.kv_cache import KVCache

Network = TypeVar("Network", bound=nn.Module)
# It gets a layer's index, and that layer's cross-attention queries and keys.
CrossAttentionHook = Callable[[int, Tensor, Tensor], None]


class Attention(nn.Module):
    """Queries, keys and values are [batch, heads, positions, head width]."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def queries(self, hidden: Tensor) -> Tensor:
        return self._by_head(self.q_proj(hidden))

    def keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self._by_head(self.k_proj(hidden)), self._by_head(self.v_proj(hidden))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))

    def _by_head(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(2, (self._heads, -1)).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, width: int, stack: StackConfig) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = Attention(width, stack.heads)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, stack.mlp_width)
        self.fc2 = nn.Linear(stack.mlp_width, width)

    def mlp(self, hidden: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(self.final_layer_norm(hidden))))


class EncoderLayer(Layer):
    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.self_attn_layer_norm(hidden)
        hidden = hidden + self.self_attn(self.self_attn.queries(normed), *self.self_attn.keys_and_values(normed))
        return hidden + self.mlp(hidden)


class DecoderLayer(Layer):
    def __init__(self, width: int, stack: StackConfig, index: int) -> None:
        super().__init__(width, stack)
        self._index = index
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn = Attention(width, stack.heads)

    def listen(self, embeddings: Tensor, cache: KVCache) -> None:
        cache.write_audio(self._index, *self.encoder_attn.keys_and_values(embeddings))

    def forward(
        self, hidden: Tensor, positions: Tensor, mask: Tensor, cache: KVCache, hook: CrossAttentionHook | None
    ) -> Tensor:
        normed = self.self_attn_layer_norm(hidden)
        cache.write_text(self._index, positions, *self.self_attn.keys_and_values(normed))
        keys, values = cache.text[self._index, ..., : mask.shape[-1], :]
        hidden = hidden + self.self_attn(self.self_attn.queries(normed), keys, values, mask)

        queries = self.encoder_attn.queries(self.encoder_attn_layer_norm(hidden))
        keys, values = cache.audio[self._index]
        if hook:
            hook(self._index, queries, keys)
        hidden = hidden + self.encoder_attn(queries, keys, values)
        return hidden + self.mlp(hidden)


class WhisperEncoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(config.mel_bins, config.width, 3, padding=1)
        self.conv2 = nn.Conv1d(config.width, config.width, 3, stride=FRAMES_PER_EMBEDDING, padding=1)
        self.embed_positions = nn.Embedding(config.window_embeddings, config.width)
        self.layers = nn.ModuleList(EncoderLayer(config.width, config.encoder) for _ in range(config.encoder.layers))
        self.layer_norm = nn.LayerNorm(config.width)

    def forward(self, windows: Tensor) -> Tensor:
        """From [batch, frames, mel bins] to [batch, embeddings, width]."""
        hidden = functional.gelu(self.conv1(windows.transpose(1, 2)))
        hidden = functional.gelu(self.conv2(hidden))
        hidden = hidden.transpose(1, 2).contiguous() + self.embed_positions.weight
        for layer in self.layers:
            hidden = layer(hidden)
        return self.layer_norm(hidden)


class WhisperDecoder(nn.Module):
    def __init__(self, config: WhisperConfig) -> None:
        super().__init__()
        stack = config.decoder
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width)
        self.embed_positions = nn.Embedding(config.max_tokens, config.width)
        self.layers = nn.ModuleList(DecoderLayer(config.width, stack, index) for index in range(stack.layers))
        self.layer_norm = nn.LayerNorm(config.width)

    def listen(self, embeddings: Tensor, cache: KVCache) -> None:
        """Fills the cache's audio part from the encoder's output."""
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            layer.listen(embeddings, cache)

    def forward(
        self, tokens: list[list[int]], starts: list[int], cache: KVCache, hook: CrossAttentionHook | None = None
    ) -> Tensor:
        """Each of the cache's slots gets equally many tokens, from its own start. Returns [batch, tokens, width]."""
        device = self.embed_tokens.weight.device
        count = len(tokens[0])
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(count, device=device)
        mask = torch.arange(max(starts) + count, device=device) <= positions[:, None, :, None]
        hidden = self.embed_tokens(torch.tensor(tokens, device=device)) + self.embed_positions(positions)
        for layer in self.layers:
            hidden = layer(hidden, positions, mask, cache, hook)
        return self.layer_norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.embed_tokens.weight).float()


def load_network(build: Callable[[], Network], stage: str, model: Model, device: Device) -> Network:
    """Reads only the tensors of this stage."""
    prefix = f"model.{stage}."
    network = allocate(build, device)
    targets = weights.slots(network, lambda name: prefix + name)
    if model.has_random_weights:
        weights.seed(targets)
    else:
        stored = weights.open_tensors(model.download(), lambda name: name)
        weights.load(stored, targets, skip=lambda name: not name.startswith(prefix))
    return network
