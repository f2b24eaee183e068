"""An image file to the RGB pixels that a viewer shows."""

import io
import struct
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from triptych.errors import BadRequest

# Pillow knows many more, and for some of them it starts other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame, upright, on white."""
    _set_up_pillow()
    if not data:
        raise BadRequest("the file is empty.", "invalid_image")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise BadRequest(
                f"the image is {image.width} x {image.height}, over the limit of {max_pixels:,} pixels.",
                "image_too_large",
            )
        _scale_png_key(image, data)
        image.load()
        turn = _orientation(image)
        shown = _on_white(_eight_bits(image))
    except BadRequest:
        raise
    except UnidentifiedImageError as error:
        raise BadRequest(f"the file is not a readable image ({', '.join(FORMATS)}).", "invalid_image") from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadRequest(f"the image is damaged or cut off: {error}", "invalid_image") from error
    return shown if turn is None else shown.transpose(turn)


@cache
def _set_up_pillow() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()
    # Ours is checked instead, with a message that states it.
    Image.MAX_IMAGE_PIXELS = None


def _orientation(image: Image.Image) -> Image.Transpose | None:
    """Call it after loading: the TIFF and HEIF readers turn the pixels themselves, and clear the tag."""
    with suppress(OSError, SyntaxError, ValueError, TypeError, struct.error):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _scale_png_key(image: Image.Image, data: bytes) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    key = image.info.get("transparency")
    if image.format != "PNG" or key is None:
        return
    depth = data[24]
    if image.mode == "L" and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in key)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys to white, and ignores a print profile."""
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
    clear = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(clear, mask=clear)
    return page
