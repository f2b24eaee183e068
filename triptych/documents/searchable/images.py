"""An image or a multi-page TIFF as a PDF, with the same pixels."""

import io
import zlib

import numpy as np
from PIL import ExifTags, Image
from pypdf import PdfWriter

from triptych.documents.searchable.objects import add_stream, dictionary
from triptych.media.images import count_pages, decode_image, open_image
from triptych.media.pages.source import check_page_count, resolution
from triptych.settings import Limits

# In points. Acrobat opens no larger page.
_MAX_SIDE = 14_400
# From an EXIF orientation to the page's /Rotate.
_ROTATIONS = {1: 0, 3: 180, 6: 90, 8: 270}
_COLOUR_SPACES = {"1": "/DeviceGray", "L": "/DeviceGray", "RGB": "/DeviceRGB"}


def image_to_pdf(data: bytes, limits: Limits) -> bytes:
    count = count_pages(data, limits.max_pixels, limits.max_pages + 1)
    check_page_count(count, limits.max_pages)
    writer = PdfWriter()
    original = open_image(data, limits.max_pixels)
    is_jpeg = original.format in ("JPEG", "MPO") and original.mode in _COLOUR_SPACES
    orientation = original.getexif().get(ExifTags.Base.Orientation, 1) if is_jpeg else None
    if orientation in _ROTATIONS:
        # A PDF can hold a JPEG file as it is.
        _add_page(writer, original, data, "/DCTDecode", _ROTATIONS[orientation])
    else:
        for index in range(count):
            image = _in_fewest_bits(decode_image(data, limits.max_pixels, index))
            _add_page(writer, image, zlib.compress(image.tobytes()), "/FlateDecode", 0)
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def _in_fewest_bits(image: Image.Image) -> Image.Image:
    """Most scans are grey, or black and white."""
    grey = image.getchannel("R")
    if any(image.getchannel(channel).tobytes() != grey.tobytes() for channel in "GB"):
        return image
    return grey if any(grey.histogram()[1:255]) else grey.convert("1", dither=Image.Dither.NONE)


def _add_page(writer: PdfWriter, image: Image.Image, encoded: bytes, encoding: str, rotation: int) -> None:
    size = np.divide(image.size, np.round(resolution(image))) * 72
    width, height = (size * min(_MAX_SIDE / size.max(), 1)).round(3).tolist()
    scan = add_stream(
        writer,
        encoded,
        Subtype="/Image",
        Width=image.width,
        Height=image.height,
        ColorSpace=_COLOUR_SPACES[image.mode],
        BitsPerComponent=1 if image.mode == "1" else 8,
        Filter=encoding,
    )
    content = add_stream(writer, f"q {width} 0 0 {height} 0 0 cm /Scan Do Q".encode())
    resources = dictionary(XObject=dictionary(Scan=scan))
    writer.add_blank_page(width, height).update(dictionary(Resources=resources, Contents=content, Rotate=rotation))
