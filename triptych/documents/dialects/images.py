"""How the vendors size a page or a crop before the model's own processor sees it."""

import math

import numpy as np
from PIL import Image

_BICUBIC = Image.Resampling.BICUBIC
_LANCZOS = Image.Resampling.LANCZOS
# The side of the square of pixels that one token covers.
_GRID = 28
# Without a bound, a thin strip would be enlarged to gigabytes, only to be shrunk again.
_MAX_ENLARGED_PIXELS = 16_000_000


def unchanged(image: Image.Image) -> Image.Image:
    return image


def squeeze(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), _BICUBIC)


def scale_to(image: Image.Image, longest_side: int) -> Image.Image:
    scale = longest_side / max(image.size)
    return image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), _LANCZOS)


def shrink_to(image: Image.Image, longest_side: int) -> Image.Image:
    return scale_to(image, longest_side) if max(image.size) > longest_side else image


def enlarge_to(image: Image.Image, shortest_side: int) -> Image.Image:
    scale = min(shortest_side / min(image.size), math.sqrt(_MAX_ENLARGED_PIXELS / (image.width * image.height)))
    return image.resize((int(image.width * scale), int(image.height * scale)), _LANCZOS) if scale > 1 else image


def smart_resize(image: Image.Image, min_pixels: int, max_pixels: int) -> Image.Image:
    """Qwen2-VL's rule: whole tokens, with an area between the bounds."""
    area = image.width * image.height
    sides = [round(side / _GRID) for side in image.size]
    if math.prod(sides) * _GRID**2 > max_pixels:
        sides = [math.floor(side / math.sqrt(area / max_pixels) / _GRID) for side in image.size]
    elif math.prod(sides) * _GRID**2 < min_pixels:
        sides = [math.ceil(side * math.sqrt(min_pixels / area) / _GRID) for side in image.size]
    return image.resize((max(sides[0], 1) * _GRID, max(sides[1], 1) * _GRID), _BICUBIC)


def round_to_grid(image: Image.Image, min_pixels: int, max_pixels: int) -> Image.Image:
    """Chandra's rule: the nearest whole tokens, less the rows or columns whose loss distorts the page least."""
    area = image.width * image.height
    scale = math.sqrt(min(max(area, min_pixels), max_pixels) / area)
    columns, rows = (max(round(side * scale / _GRID), 1) for side in image.size)
    while columns * rows * _GRID**2 > max_pixels:
        smaller = [size for size in ((columns, rows - 1), (columns - 1, rows)) if min(size)]
        columns, rows = min(smaller, key=lambda size: abs(size[0] / size[1] - image.width / image.height))
    return image.resize((columns * _GRID, rows * _GRID), _LANCZOS)


def pad_to_aspect(image: Image.Image, max_aspect: int) -> Image.Image:
    """Centres a thin image on white paper."""
    least = math.ceil(max(image.size) / max_aspect)
    if min(image.size) >= least:
        return image
    paper = Image.new("RGB", (max(image.width, least), max(image.height, least)), "white")
    paper.paste(image, ((paper.width - image.width) // 2, (paper.height - image.height) // 2))
    return paper


def mineru_crop(image: Image.Image) -> Image.Image:
    image = pad_to_aspect(image, 50)
    scale = _GRID / min(image.size)
    if scale <= 1:
        return image
    return image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), _BICUBIC)


def trim_margins(image: Image.Image) -> Image.Image:
    """Cuts a crop down to its ink, which is what is darker than about four fifths of its range of greys."""
    grey = np.asarray(image.convert("L"), float)
    if grey.min() == grey.max():
        return image
    rows, columns = np.nonzero((grey - grey.min()) / np.ptp(grey) * 255 < 201)
    trimmed = image.crop((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))
    return trimmed if min(trimmed.size) > 2 else image
