"""Runs a transformers decoder on the engine's paged attention, through transformers' attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from triptych.models.network import Attend

# transformers builds no masks for an implementation that has no mask function.
PAGED = "triptych_paged"

# It takes queries, keys and values, each [1, heads, tokens, dim], then the mask and the layer's further arguments.
AttentionFunction = Callable[[nn.Module, Tensor, Tensor, Tensor, Tensor | None, dict[str, Any]], Tensor]
_current: ContextVar[AttentionFunction] = ContextVar("attention")


def call_current(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    return _current.get()(module, q, k, v, attention_mask, options), None


AttentionInterface.register(PAGED, call_current)


def set_implementation(model: Any, name: str) -> None:
    """Sets it for the decoder alone. A config's own setter would pass it on to the vision encoder's."""
    for config in (model.config.get_text_config(decoder=True), model.get_decoder().config):
        config._attn_implementation = {"": name}


@contextmanager
def attending(function: AttentionFunction) -> Iterator[None]:
    token = _current.set(function)
    try:
        yield
    finally:
        _current.reset(token)


def paged(attend: Attend) -> AttentionFunction:
    """For one step. Layers are numbered in the order of their calls, since a model may run a layer twice."""
    layers = count()

    def attention(_module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_unused: Any) -> Tensor:
        value_dim = v.shape[3]
        # Latent attention, as in DeepSeek-V3, has narrower values than keys.
        dim = max(q.shape[3], value_dim)
        q, k, v = (_widened(each[0].transpose(0, 1), dim) for each in (q, k, v))
        out = attend(next(layers), q.to(v.dtype).contiguous(), torch.cat((k.to(v.dtype), v), dim=1))
        return out.view(1, len(q), -1, dim)[..., :value_dim].contiguous()

    return attention


def _widened(heads: Tensor, dim: int) -> Tensor:
    return heads if heads.shape[2] == dim else F.pad(heads, (0, dim - heads.shape[2]))
