"""The sizes that the model generates. A size's index in the list is the number of its ratio token."""

from triptych.imagegen.types import Size

_STEPS = 16
# Instruct and Distil have tokens for these too.
_EXTRA_SIZES: list[Size] = [(768, 1024), (720, 1280), (1024, 768), (1280, 720)]


def trained_sizes(base: int) -> list[Size]:
    """From the widest to the tallest. One side grows to 2 * base while the other shrinks to base / 2."""
    step = base // _STEPS
    wide = [(base + n * step, max(base - n * step, base // 2)) for n in range(_STEPS, 0, -1)]
    return [*wide, (base, base), *((height, width) for width, height in reversed(wide)), *_EXTRA_SIZES]


def nearest_aspect_ratio(sizes: list[Size], size: Size) -> Size:
    return min(sizes, key=lambda each: abs(each[1] / each[0] - size[1] / size[0]))
