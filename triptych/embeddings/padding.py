"""Which of the waiting inputs go into one batch, so that little of it is padding."""

from collections.abc import Sequence

from triptych.embeddings.types import EncoderInput

# Padding may take this share of the budget. With less, the cost of starting more batches outweighs the saving.
_PADDING_SHARE = 1 / 16


def choose_batch(waiting: Sequence[EncoderInput], max_tokens: int) -> list[int]:
    """Returns the index of the oldest input, so that none starves, and of those that are nearest to it in length.

    `max_tokens` bounds the batch with its padding, but the oldest input is taken even if it alone is longer.
    """
    lengths = {index: each.length for index, each in enumerate(waiting) if each.is_image == waiting[0].is_image}
    chosen: list[int] = []
    longest = 0
    tokens = 0
    for index in sorted(lengths, key=lambda index: abs(lengths[index] - lengths[0])):
        longest = max(longest, lengths[index])
        tokens += lengths[index]
        padded = longest * (len(chosen) + 1)
        if chosen and (padded > max_tokens or padded - tokens > max_tokens * _PADDING_SHARE):
            break
        chosen.append(index)
    return chosen
