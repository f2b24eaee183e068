"""Learns how each layer of a transformers decoder attends, by running a few tokens through it and watching.

That needs no weights, so a model that cannot run on paged attention is known before they download.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from triptych.errors import LoadError
from triptych.models.generic.attention import PAGED, attending, call_current, set_implementation
from triptych.runtime.attention import AttentionSpec

_PROBE = "triptych_probe"
# In the probe's prompt, an image takes tokens 1 and 2, and another takes token 4.
_TOKEN_TYPES = (0, 1, 1, 0, 1, 0)
_TOKEN_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")
# A layer's other tensors, such as a position bias, would change its scores.
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux", *_TOKEN_TYPE_ARGUMENTS}
# Beside the embeddings, these are the only inputs through which the decoder stage passes images on.
DEEPSTACK_INPUTS = {"deepstack_visual_embeds", "visual_pos_masks"}
_IMAGE_INPUT = re.compile("deepstack|vision|visual|image")
_MAX_ACTIVATION = 2**21
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


class _Mask(Tensor):
    """A mask that carries the function that defines it. A model that computes with its masks loses that."""

    mask_function: Callable[..., Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        """Before layers that share keys, Gemma 4 takes the rows that need logits, which here are all of them."""
        part = super().__getitem__(index)
        return self if part.shape == self.shape else part


def _probe_mask(
    *, mask_function: Callable[..., Tensor], q_length: int, dtype: torch.dtype, device: torch.device, **_: Any
) -> Tensor:
    mask = torch.zeros(1, 1, q_length, q_length, dtype=dtype, device=device).as_subclass(_Mask)
    mask.mask_function = mask_function
    return mask


AttentionInterface.register(_PROBE, call_current)
AttentionMaskInterface.register(_PROBE, _probe_mask)


class _WithoutWeights(TorchFunctionMode):
    """Lets a model on the meta device take real inputs. Whatever is computed from a weight is zeros."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(tensor.is_meta for tensor in _tensors((args, kwargs))):
            args, kwargs = _map_tensors((args, kwargs), lambda tensor: tensor.to("meta"))
            if func in (Tensor.to, Tensor.cpu):
                args = (_zeros_if_small(args[0]), *args[1:])
        return _map_tensors(func(*args, **kwargs), _zeros_if_small)


class _ClampedIndices(TorchFunctionMode):
    """A mask may look up each token's type. This gives the tokens beyond the probe's the type of its last, text."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            tensor, indices = args
            return tensor[tuple(index.clamp(max=size - 1) for index, size in zip(indices, tensor.shape, strict=False))]
        return func(*args, **kwargs or {})


def _zeros_if_small(tensor: Tensor) -> Tensor:
    """A large result is a weight in another shape or dtype, and stays on the meta device."""
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta and tensor.numel() <= _MAX_ACTIVATION else tensor


def _map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _map_tensors(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, change) for item in value)
    return value


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map_tensors(value, found.append)
    return found


def mrope_positions(model: Any, token_ids: Tensor, token_types: Tensor, grids: Tensor | None) -> Tensor:
    """The model's own M-RoPE positions for a prompt, [axes, tokens]."""
    arguments = {"input_ids": token_ids[None], "mm_token_type_ids": token_types[None], "image_grid_thw": grids}
    get_rope_index = model.base_model.get_rope_index
    wanted = inspect.signature(get_rope_index).parameters
    positions, _ = get_rope_index(**{name: value for name, value in arguments.items() if name in wanted})
    return positions[:, 0]


def position_axes(model: Any) -> int:
    if not hasattr(model.base_model, "get_rope_index"):
        return 1
    text = torch.zeros(2, dtype=torch.int64)
    return len(mrope_positions(model, text, text, None))


def model_inputs(token_ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """All tokens are one row of a batch. `positions` is [tokens, axes]."""
    position_ids = positions.T if positions.shape[1] == 1 else positions.T[:, None]
    return {"input_ids": token_ids[None], "position_ids": position_ids}


def probe_attention(model: Any, context: int, has_images: bool) -> list[AttentionSpec]:
    """Raises a `LoadError` if paged attention cannot run the model. If it can, the model is set to use it."""
    _check_structure(model)
    set_implementation(model, _PROBE)
    calls = _record_calls(model, {})
    if not calls:
        raise LoadError("its attention does not go through transformers' attention interface")
    specs = [_spec_of(call, calls[:index], context) for index, call in enumerate(calls)]
    parameters = inspect.signature(model.forward).parameters
    if has_images and (name := next((name for name in _TOKEN_TYPE_ARGUMENTS if name in parameters), None)):
        for index, call in enumerate(_record_calls(model, {name: [_TOKEN_TYPES]})):
            specs[index] = replace(specs[index], bidirectional=_is_bidirectional(call["mask"]))
    set_implementation(model, PAGED)
    return specs


def _check_structure(model: Any) -> None:
    decoder = model.get_decoder()
    if model.config.is_encoder_decoder or any("cross" in name for name, _ in decoder.named_modules()):
        raise LoadError("its decoder has cross-attention")
    if model.get_output_embeddings() is None or not hasattr(decoder, "config"):
        raise LoadError("it does not declare its decoder and its output layer")
    if other_types := set(getattr(decoder.config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise LoadError(f"its decoder has {' and '.join(sorted(other_types))} layers")
    if any(isinstance(layer, nn.Conv1d) for layer in decoder.modules()):
        raise LoadError("its decoder has recurrent or convolutional layers")
    arguments = inspect.signature(decoder.forward).parameters.keys() - DEEPSTACK_INPUTS
    if image_inputs := sorted(filter(_IMAGE_INPUT.search, arguments)):
        raise LoadError(f"its decoder takes images through {', '.join(image_inputs)}")


def _record_calls(model: Any, further_inputs: dict[str, Any]) -> list[dict[str, Any]]:
    calls = []

    def record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Any) -> Tensor:
        calls.append({"module": module, "q": q, "k": k, "v": v, "mask": mask, "options": options})
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    weight = model.get_input_embeddings().weight
    device = "cpu" if weight.is_meta else weight.device
    indices = torch.arange(len(_TOKEN_TYPES), device=device)
    inputs = model_inputs(torch.zeros_like(indices), indices[:, None].expand(-1, position_axes(model)))
    # Without a padding mask, transformers would look for several sequences in the positions.
    inputs["attention_mask"] = torch.ones_like(indices)[None]
    inputs |= {name: torch.tensor(value, device=device) for name, value in further_inputs.items()}
    with torch.inference_mode(), attending(record), _WithoutWeights() if weight.is_meta else nullcontext():
        model(**inputs, use_cache=False)
    return calls


def _spec_of(call: dict[str, Any], earlier: list[dict[str, Any]], context: int) -> AttentionSpec:
    options = call["options"]
    _, heads, num_tokens, key_dim = call["q"].shape
    _, kv_heads, num_keys, value_dim = call["v"].shape
    if num_keys != num_tokens or num_tokens != len(_TOKEN_TYPES):
        raise LoadError("its attention has other keys than one for each token")
    if unknown := [name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]:
        raise LoadError(f"its attention takes {', '.join(unknown)}, which paged attention does not")
    sinks = options.get("s_aux")
    shared = (index for index, other in enumerate(earlier) if other["k"] is call["k"] and other["v"] is call["v"])
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=max(key_dim, value_dim),
        scale=float(options.get("scaling") or key_dim**-0.5),
        window=_window(call["mask"], context),
        soft_cap=float(options.get("softcap") or 0),
        sinks=None if sinks is None else sinks.float().contiguous(),
        kv_source=next(shared, None),
        bidirectional=False,
    )


def _visible(mask: Any, query: int, keys: range) -> list[bool]:
    if not hasattr(mask, "mask_function"):
        raise LoadError("it builds attention masks of its own")
    zero = torch.zeros((), dtype=torch.int64, device=mask.device)
    key_indices = torch.arange(keys.start, keys.stop, device=mask.device)
    with _ClampedIndices():
        return mask.mask_function(zero, zero, zero + query, key_indices).expand(len(keys)).tolist()


def _window(mask: Tensor | None, context: int) -> int:
    """A sliding window shows the same number of keys to the context's last two queries. A chunk does not."""
    windows = set()
    for query in (context - 2, context - 1):
        *visible, sees_ahead = _visible(mask, query, range(query + 2))
        if sees_ahead:
            raise LoadError("its attention is not causal")
        num_visible = sum(visible)
        if not all(visible[-num_visible:]):
            raise LoadError("its attention is sparse")
        windows.add(0 if all(visible) else num_visible)
    if len(windows - {0}) > 1:
        raise LoadError("its attention is limited to chunks")
    return max(windows)


def _is_bidirectional(mask: Tensor | None) -> bool:
    if _visible(mask, 0, range(3, 4))[0]:
        raise LoadError("it attends to the whole prompt in both directions")
    sees_own_image, _, sees_next_image = _visible(mask, 1, range(2, 5))
    if sees_next_image:
        raise LoadError("an image attends to the images after it")
    return sees_own_image
