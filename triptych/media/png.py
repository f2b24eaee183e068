"""Removes the PNG metadata that a viewer skips, and for which Pillow would refuse the whole file."""

import io
import struct
import zlib

from PIL import PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_CHUNKS = (b"IHDR", b"PLTE")
# These give transparency, resolution and orientation. A text chunk is named by its keyword.
_USED_METADATA = {b"tRNS", b"pHYs", b"eXIf", b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"}
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")


def without_unused_chunks(data: bytes) -> bytes:
    """Keeps the pixels, and the undamaged metadata that we use, which is moved in front for Pillow's open to read."""
    header = bytearray(SIGNATURE)
    pixels = bytearray()
    wanted = set(_USED_METADATA)
    start = len(SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND":
            break
        # A chunk is its length, its kind, its content and a checksum.
        chunk = data[start : start + length + 12]
        start += length + 12
        name = chunk[8:88].partition(b"\0")[0] if kind in _TEXT_CHUNKS else kind
        if kind == b"IDAT":
            pixels += chunk
        elif kind in _HEADER_CHUNKS:
            header += chunk
        elif name in wanted:
            wanted.remove(name)
            if _is_readable(kind, chunk):
                header += chunk
    return b"".join((header, pixels))


def _is_readable(kind: bytes, chunk: bytes) -> bool:
    if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
        return False
    content = chunk[8:-4]
    try:
        PngImagePlugin.PngStream(io.BytesIO(content)).call(kind, 0, len(content))
    except (SyntaxError, ValueError):
        return False
    return True
