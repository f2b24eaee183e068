"""Media for the request that `triptych serve` prints for the user to try."""

import base64
import io

from PIL import Image, ImageDraw


def red_circle() -> str:
    """A data URL that is short enough for a command line."""
    image = Image.new("P", (64, 64), "white")
    ImageDraw.Draw(image).ellipse((8, 8, 55, 55), "red")
    file = io.BytesIO()
    image.save(file, "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
