"""A prompt with M-RoPE positions, as the engine input that our plugin reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.inputs import mm_input
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from triptych.runtime.devices.transfer import to_tensor
from triptych.types import Embeddings, Prompt

MODALITY = "image"
# A medium is cut into items of at most this many rows, so that vLLM's encoder cache can be small.
ITEM_ROWS = 512

# A name for the prefix cache, the indices of its tokens, and its rows.
_Item = tuple[str, np.ndarray, Tensor]


def mrope_input(prompt: Prompt, embeddings: Sequence[Embeddings], dtype: torch.dtype) -> Any:
    assert prompt.positions is not None
    items = [
        (f"{span.key}-{at}", span.indices[part], to_tensor(rows, span.rows(part)).to(dtype))
        for span, rows in zip(prompt.media, embeddings, strict=True)
        for at in range(0, len(span.indices), ITEM_ROWS)
        for part in [slice(at, at + ITEM_ROWS)]
    ]
    # After a long video, an answer has other positions than it gets as part of the next prompt. vLLM's prefix cache
    # does not look at positions, so the two must differ in a name.
    if prompt.positions[0, -1] < prompt.positions.max():
        items[-1] = (f"{items[-1][0]}-{len(prompt.token_ids)}", *items[-1][1:])
    return _input(prompt.token_ids, items, torch.tensor(prompt.positions))


def dummy_input(tokens: int, width: int, dtype: torch.dtype) -> Any:
    item = "dummy", np.arange(tokens), torch.zeros(tokens, width, dtype=dtype)
    return _input([0] * tokens, [item], torch.arange(tokens).repeat(3, 1))


def _input(token_ids: list[int], items: list[_Item], positions: Tensor) -> Any:
    """Each item carries the positions up to the next one."""
    shares = positions.tensor_split([int(indices[0]) for _, indices, _ in items[1:]], dim=1)
    fields, ranges = [], []
    for (_, indices, rows), share in zip(items, shares, strict=True):
        first, is_row = int(indices[0]), torch.zeros(int(indices[-1] - indices[0]) + 1, dtype=torch.bool)
        is_row[torch.from_numpy(indices - first)] = True
        ranges.append(PlaceholderRange(first, len(is_row), None if is_row.all() else is_row))
        # After a hit in the prefix cache, vLLM drops all other fields. Yet it needs the positions at once, and the
        # rows again if the request is pre-empted.
        kept = MultiModalBatchedField(keep_on_cpu=True)
        values = {"rows": rows, "positions": share.contiguous()}
        fields.append(MultiModalKwargsItem({key: MultiModalFieldElem(value, kept) for key, value in values.items()}))
    names = [name for name, _, _ in items]
    return mm_input(list(token_ids), MultiModalKwargsItems({MODALITY: fields}), {MODALITY: names}, {MODALITY: ranges})
