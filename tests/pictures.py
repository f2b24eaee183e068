"""Images that the tests draw themselves."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def shape(kind, colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    x, y, r = size[0] // 2, size[1] // 2, min(size) // 3
    getattr(ImageDraw.Draw(image), kind)((x - r, y - r, x + r, y + r), colour)
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    # Pillow leaves an encoder's settings on an image, and uses them again if that image is appended to another.
    if "append_images" in options:
        options["append_images"] = [frame.copy() for frame in options["append_images"]]
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def raw_png(width, height, depth, colour_type, rows, transparency=b""):
    """For the kinds that Pillow cannot write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    key = chunk(b"tRNS", transparency) if transparency else b""
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + key + pixels + chunk(b"IEND", b"")
