"""Decodes an image file to the RGB pixels that a viewer shows."""

import io
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from triptych.errors import BadRequest
from triptych.media import png

# Pillow knows many more, and for some of them it starts other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
# The time and memory for resizing grow with the longer side, however thin the image is.
MAX_SIDE = 65_535

# From an EXIF orientation to the operation that sets the image upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS_SIDES = {_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}
# libjpeg can divide both sides by these as it decodes.
_JPEG_DIVISORS = (8, 4, 2)

# From an upright image's width and height to those that a model resizes it to, or None if they are not known.
ResizedSize = Callable[[int, int], tuple[int, int] | None]


def open_image(data: bytes, max_pixels: int) -> Image.Image:
    """Reads only the header."""
    _set_up_pillow(max_pixels)
    if not data:
        raise BadRequest("the file is empty.", "invalid_image")
    with _as_bad_request(max_pixels):
        image = Image.open(io.BytesIO(_without_unused_metadata(data)), formats=FORMATS)
    check_size(*image.size, max_pixels)
    return image


def upright_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns the width and height after EXIF rotation. It reads only the header."""
    image = open_image(data, max_pixels)
    width, height = image.size
    # The TIFF reader reports the rotated size already, although it keeps the tag until the pixels are loaded.
    if image.format != "TIFF" and _orientation(image) in _SWAPS_SIDES:
        return height, width
    return width, height


def count_pages(data: bytes, max_pixels: int, max_count: int) -> int:
    """It stops counting at `max_count`. Only a TIFF has several pages: other formats' frames are an animation's."""
    image = open_image(data, max_pixels)
    count = 1
    with _as_bad_request(max_pixels), suppress(EOFError):
        while image.format == "TIFF" and count < max_count:
            image.seek(count)
            count += 1
    return count


def decode_image(data: bytes, max_pixels: int, page: int = 0, resized_size: ResizedSize | None = None) -> Image.Image:
    """Returns a TIFF's page or an animation's first frame, upright, in RGB, with any transparency made white.

    With `resized_size`, a JPEG may come back smaller, but never below that size.
    """
    return _decode(data, max_pixels, page, lambda image: _on_white(_to_8_bits(image)), resized_size)


def decode_with_alpha(data: bytes, max_pixels: int) -> Image.Image:
    """Returns the first frame, upright, in RGBA."""
    return _decode(data, max_pixels, 0, lambda image: _to_8_bits(image).convert("RGBA"))


def _decode(
    data: bytes,
    max_pixels: int,
    page: int,
    convert: Callable[[Image.Image], Image.Image],
    resized_size: ResizedSize | None = None,
) -> Image.Image:
    image = open_image(data, max_pixels)
    if resized_size and isinstance(image, JpegImageFile):
        _reduce_jpeg(image, resized_size)
    if page:
        with _as_bad_request(max_pixels):
            image.seek(page)
        check_size(*image.size, max_pixels)
    with _as_bad_request(max_pixels):
        _scale_png_transparency(image, data)
        image.load()
        transpose = _orientation(image)
        converted = convert(image)
    return converted if transpose is None else converted.transpose(transpose)


def _reduce_jpeg(image: JpegImageFile, resized_size: ResizedSize) -> None:
    """Chooses the smallest decoding that the model resizes to the same size, so that its tokens keep their layout."""
    width, height = image.size
    if _orientation(image) in _SWAPS_SIDES:
        width, height = height, width
    target = resized_size(width, height)
    if target is None:
        return
    for divisor in _JPEG_DIVISORS:
        is_large_enough = width >= target[0] * divisor and height >= target[1] * divisor
        if is_large_enough and resized_size(-(-width // divisor), -(-height // divisor)) == target:
            image.draft(None, (image.width // divisor, image.height // divisor))
            return


@lru_cache(maxsize=1)
def _set_up_pillow(max_pixels: int) -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()
    # Some readers allocate while they open a file. Pillow stops them at twice this, and warns from this on.
    Image.MAX_IMAGE_PIXELS = max_pixels
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@contextmanager
def _as_bad_request(max_pixels: int) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise _too_large("is", max_pixels) from error
    except UnidentifiedImageError as error:
        raise BadRequest(f"the file is not a readable image ({', '.join(FORMATS)}).", "invalid_image") from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadRequest(f"the image is damaged or cut off: {error}", "invalid_image") from error


def check_size(width: int, height: int, max_pixels: int, kind: str = "image") -> None:
    if width * height > max_pixels or max(width, height) > MAX_SIDE:
        raise _too_large(f"is {width} x {height}, which is", max_pixels, kind)


def _too_large(size: str, max_pixels: int, kind: str = "image") -> BadRequest:
    limit = f"{max_pixels:,} pixels, or {MAX_SIDE:,} a side"
    return BadRequest(f"the {kind} {size} over the limit of {limit}.", f"{kind}_too_large")


def _without_unused_metadata(data: bytes) -> bytes:
    """Pillow refuses a whole file for metadata that is damaged or large, which a viewer would skip."""
    if data.startswith(png.SIGNATURE):
        return png.without_unused_chunks(data)
    if data.startswith(b"\xff\xd8"):
        # Under another name, a JPEG's Photoshop resources are not parsed.
        return data.replace(b"Photoshop 3.0\0", b"Photoshop 3.0 ")
    if data[4:11] == b"ftypavi":
        # AVIF keeps its orientation outside its EXIF, so that item gets a type which libavif ignores.
        return re.sub(rb"(?s)(infe(?:\x02.{7}|\x03.{9}))Exif", rb"\1skip", data, count=1)
    return data


def _orientation(image: Image.Image) -> Image.Transpose | None:
    """The TIFF and HEIF readers rotate the pixels themselves, and have cleared the tag once the image is loaded."""
    with suppress(OSError, SyntaxError, ValueError, TypeError, struct.error):
        # This calls the base class, because the PNG reader's own method decodes the pixels.
        return _UPRIGHT.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return None


def _scale_png_transparency(image: Image.Image, data: bytes) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    key = image.info.get("transparency")
    if image.format != "PNG" or key is None:
        return
    depth = data[24]
    if image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit and float greys to white, and ignores a CMYK profile."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        white = 1.0 if image.mode == "F" else 65535
        if image.mode in ("F", "I") and (brightest := np.nanmax(values)) > white:
            white = brightest
        grey = np.nan_to_num(values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(rgba, mask=rgba)
    return page
