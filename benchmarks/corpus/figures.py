"""Bar charts and raster pictures."""

import io
from random import Random

from PIL import Image

from benchmarks.corpus.page import Block, Page

BAR_COLOUR = "5B8DB8"


def picture(page: Page) -> bytes:
    """Returns a JPEG of smooth colours, without text."""
    noise = Image.frombytes("RGB", (8, 4), Random(page.name).randbytes(96))
    file = io.BytesIO()
    noise.resize((480, 240), Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def chart_layout(page: Page, block: Block) -> tuple[list[tuple[float, ...]], list[tuple[float, float, str]]]:
    """Returns rectangles (x, y, width, height) and labels (centre, baseline, text), in points from the lower left."""
    width, height = page.style.figure_size(block)
    line = page.style.size
    step = width / len(block.bars)
    rectangles: list[tuple[float, ...]] = [(0, 1.2 * line - 0.6, width, 0.6)]
    labels = []
    for index, (name, value) in enumerate(block.bars.items()):
        middle = (index + 0.5) * step
        length = (height - 2.4 * line) * value / 100
        rectangles.append((middle - 0.3 * step, 1.2 * line, 0.6 * step, length))
        labels += [(middle, 0.3 * line, name), (middle, 1.5 * line + length, str(value))]
    return rectangles, labels


def chart_svg(page: Page, block: Block) -> str:
    width, height = page.style.figure_size(block)
    rectangles, labels = chart_layout(page, block)
    font = f'font-family="Liberation Sans" font-size="{0.8 * page.style.size}" text-anchor="middle"'
    shapes = [
        f'<rect x="{x}" y="{height - y - h}" width="{w}" height="{h}" fill="#{BAR_COLOUR}"/>'
        for x, y, w, h in rectangles
    ]
    shapes += [f'<text x="{x}" y="{height - y}" {font}>{text}</text>' for x, y, text in labels]
    size = f'width="{width}pt" height="{height}pt" viewBox="0 0 {width} {height}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(shapes)}</svg>'
