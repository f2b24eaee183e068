"""Boxes, as parsers write them."""

import re

from triptych.types import Box

# A block whose parser gives no box, or a broken one, has this.
WHOLE_PAGE: Box = (0.0, 0.0, 1.0, 1.0)


def read_box(text: str, width: float = 1000, height: float = 1000) -> Box:
    """Reads left, top, right and bottom, on a page of `width` x `height`. Several boxes are joined into one."""
    numbers = [float(number) for number in re.findall(r"-?\d{1,9}(?:\.\d+)?", text)]
    if not numbers or len(numbers) % 4:
        return WHOLE_PAGE
    xs = [min(max(x / width, 0.0), 1.0) for x in numbers[0::2]]
    ys = [min(max(y / height, 0.0), 1.0) for y in numbers[1::2]]
    if min(xs) == max(xs) or min(ys) == max(ys):
        return WHOLE_PAGE
    return min(xs), min(ys), max(xs), max(ys)
