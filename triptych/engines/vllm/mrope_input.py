"""The M-RoPE plugin's input: a prompt's embeddings and positions, as vLLM's multimodal items."""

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
# An image or clip is cut into items of at most this many rows, so that vLLM's encoder cache can be small.
ITEM_ROWS = 512

# An item has a name for the prefix cache, the indices of its tokens, and their embeddings.
_Item = tuple[str, np.ndarray, Tensor]


def mrope_input(prompt: Prompt, embeddings: Sequence[Embeddings], dtype: torch.dtype) -> Any:
    assert prompt.positions is not None
    items: list[_Item] = []
    for span, rows in zip(prompt.media, embeddings, strict=True):
        for start in range(0, len(span.indices), ITEM_ROWS):
            part = slice(start, start + ITEM_ROWS)
            items.append((f"{span.key}-{start}", span.indices[part], to_tensor(rows, span.rows(part)).to(dtype)))
    # After a long video, an answer has other positions than it gets as part of the next prompt. vLLM's prefix cache
    # does not look at positions, so the two must differ in a name.
    if prompt.positions[0, -1] < prompt.positions.max():
        name, indices, last_rows = items[-1]
        items[-1] = (f"{name}-{len(prompt.token_ids)}", indices, last_rows)
    return _input(prompt.token_ids, items, torch.tensor(prompt.positions))


def dummy_input(tokens: int, width: int, dtype: torch.dtype) -> Any:
    item = "dummy", np.arange(tokens), torch.zeros(tokens, width, dtype=dtype)
    return _input([0] * tokens, [item], torch.arange(tokens).repeat(3, 1))


def _input(token_ids: list[int], items: list[_Item], positions: Tensor) -> Any:
    """Each item carries the positions up to the next one."""
    item_positions = positions.tensor_split([int(indices[0]) for _, indices, _ in items[1:]], dim=1)
    fields = []
    ranges = []
    for (_, indices, rows), own_positions in zip(items, item_positions, strict=True):
        first = int(indices[0])
        is_embed = torch.zeros(int(indices[-1] - indices[0]) + 1, dtype=torch.bool)
        is_embed[torch.from_numpy(indices - first)] = True
        ranges.append(PlaceholderRange(first, len(is_embed), None if is_embed.all() else is_embed))
        # After a hit in the prefix cache, vLLM drops all other fields. Yet it needs the positions at once, and the
        # rows again if the request is pre-empted.
        field = MultiModalBatchedField(keep_on_cpu=True)
        values = {"rows": rows, "positions": own_positions.contiguous()}
        fields.append(MultiModalKwargsItem({key: MultiModalFieldElem(value, field) for key, value in values.items()}))
    names = [name for name, _, _ in items]
    return mm_input(list(token_ids), MultiModalKwargsItems({MODALITY: fields}), {MODALITY: names}, {MODALITY: ranges})
