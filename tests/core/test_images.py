import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from tests.pictures import noise, raw_png, saved
from triptych.errors import BadRequest
from triptych.media.images import FORMATS, decode_image, upright_size

register_heif_opener()
QUARTERS = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (0, 0, 0)]], np.uint8).repeat(32, 0).repeat(48, 1)
# How a camera stores that picture under each orientation.
STORED = {
    1: QUARTERS,
    2: QUARTERS[:, ::-1],
    3: QUARTERS[::-1, ::-1],
    4: QUARTERS[::-1],
    5: QUARTERS.swapaxes(0, 1),
    6: np.rot90(QUARTERS),
    7: QUARTERS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(QUARTERS, -1),
}


def shown(data):
    image = decode_image(data, 10**6)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_looks_like(data, expected):
    pixels = shown(data)
    assert pixels.shape == expected.shape
    assert np.abs(pixels - expected).mean() < 6


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format):
    assert_looks_like(saved(Image.fromarray(QUARTERS), format), QUARTERS)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_picture_is_turned_upright_once(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_looks_like(saved(Image.fromarray(STORED[orientation].copy()), format, exif=exif.tobytes()), QUARTERS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"garbage!", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09\x01\x12", b"II*\0"])
def test_damaged_exif_is_ignored(format, block):
    assert_looks_like(saved(Image.fromarray(QUARTERS), format, exif=b"Exif\0\0" + block), QUARTERS)


def test_an_avif_with_damaged_exif_is_still_turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "camera"
    data = saved(Image.fromarray(STORED[6].copy()), "AVIF", exif=exif.tobytes())
    assert b"MM\0*" in data
    assert_looks_like(data.replace(b"MM\0*", b"junk"), QUARTERS)


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def with_chunk(chunk, place, image=QUARTERS):
    """A PNG's first chunk ends at byte 33, and its last one takes 12 bytes."""
    data = saved(Image.fromarray(image.copy()))
    at = 33 if place == "before the pixels" else len(data) - 12
    return data[:at] + chunk + data[at:]


LARGE = zlib.compress(bytes(3 * 2**20))
SKIPPED_CHUNKS = {
    "large profile": png_chunk(b"iCCP", b"display\0\0" + LARGE),
    "large comment": png_chunk(b"zTXt", b"Comment\0\0" + LARGE),
    "large XMP": png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
    "unknown compression": png_chunk(b"zTXt", b"Raw profile type exif\0\7abc"),
    "short resolution": png_chunk(b"pHYs", b"\0"),
    "short gamma": png_chunk(b"gAMA", b"\0"),
    "wrong checksum": png_chunk(b"pHYs", bytes(9))[:-4] + b"junk",
    "stray frame": png_chunk(b"fcTL", b"\7" * 26),
}


@pytest.mark.parametrize("place", ["before the pixels", "after the pixels"])
@pytest.mark.parametrize("name", SKIPPED_CHUNKS)
def test_a_pngs_large_or_damaged_metadata_is_skipped(name, place):
    assert np.array_equal(shown(with_chunk(SKIPPED_CHUNKS[name], place)), QUARTERS)


@pytest.mark.parametrize("place", ["before the pixels", "after the pixels"])
@pytest.mark.parametrize("kind", ["EXIF", "XMP"])
def test_a_pngs_orientation_counts_wherever_it_is(kind, place):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    chunks = {
        "EXIF": png_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")),
        "XMP": png_chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'),
    }
    data = with_chunk(SKIPPED_CHUNKS["large profile"] + chunks[kind], place, STORED[6])
    assert np.array_equal(shown(data), QUARTERS)
    assert upright_size(data, 10**6) == (96, 64)


def test_a_jpegs_damaged_photoshop_block_is_skipped():
    data = saved(Image.fromarray(QUARTERS), "JPEG")
    block = b"Photoshop 3.0\x008BIM\4\4"
    assert_looks_like(data[:2] + b"\xff\xed" + struct.pack(">H", len(block) + 2) + block + data[2:], QUARTERS)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG2000", {}),
        ("RGB", "JPEG2000", {"no_jp2": True}),
        ("RGBA", "JPEG2000", {"irreversible": True, "tile_size": (32, 32)}),
        ("CMYK", "JPEG2000", {}),
        ("RGB", "PPM", {}),
    ],
)
def test_the_formats_of_archives_and_scanners(mode, format, options):
    assert_looks_like(saved(Image.fromarray(QUARTERS).convert(mode), format, **options), QUARTERS)


def pair(mode, first, second):
    image = Image.new(mode, (2, 1), first)
    image.putpixel((1, 0), second)
    return image


def palette():
    image = pair("P", 0, 1)
    image.putpalette([9, 9, 9, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    "data",
    [
        saved(pair("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))),
        saved(pair("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), "WEBP", lossless=True),
        saved(pair("LA", (0, 0), (0, 255))),
        saved(palette(), transparency=0),
        saved(palette(), "GIF", transparency=0),
        saved(pair("RGB", (1, 2, 3), (0, 0, 0)), transparency=(1, 2, 3)),
        saved(pair("L", 7, 0), transparency=7),
        saved(pair("1", 1, 0)),
        raw_png(2, 1, 4, 0, [b"\x50"], struct.pack(">H", 5)),
        raw_png(2, 1, 16, 0, [struct.pack(">2H", 300, 0)], struct.pack(">H", 300)),
        raw_png(2, 1, 16, 2, [struct.pack(">6H", 300, 600, 900, 0, 0, 0)], struct.pack(">3H", 300, 600, 900)),
    ],
    ids=lambda data: str(len(data)),
)
def test_black_on_clear_is_black_on_white(data):
    assert shown(data).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 255, 128))), (127, 127, 255)),
        (saved(Image.new("I;16", (8, 8), 0x8080)), (128, 128, 128)),
        (saved(Image.new("I;16B", (8, 8), 0x4040), "TIFF"), (64, 64, 64)),
        (saved(Image.new("F", (8, 8), 0.25), "TIFF"), (64, 64, 64)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=b"damaged"), (255, 0, 0)),
        (saved(Image.new("RGB", (8, 8), "red"), "GIF", save_all=True, append_images=[noise(0, (8, 8))]), (255, 0, 0)),
    ],
    ids=["half clear", "16-bit", "big-endian", "float", "cmyk", "bad profile", "animation"],
)
def test_colours(data, colour):
    assert np.abs(shown(data) - colour).max() <= 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"%PDF-1.7", "not a readable image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a readable image"),
        (saved(noise(0), "JPEG")[:-300], "cut off"),
        (saved(noise(0))[:-300], "cut off"),
        (saved(noise(0), "JPEG2000")[:-300], "cut off"),
        (saved(Image.new("L", (1001, 1000)), "JPEG2000"), "1001 x 1000"),
        (raw_png(60000, 60000, 8, 2, [b""]), "over the limit of 1,000,000 pixels"),
        (raw_png(1001, 1000, 8, 2, [b""]), "1001 x 1000"),
        (raw_png(70000, 1, 8, 2, [b""]), "65,535 a side"),
        # Opening this GIF would fill a buffer as large as its frame.
        (b"GIF89a\1\0\1\0\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;", "the image is over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, cause):
    with pytest.raises(BadRequest, match=cause):
        shown(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
@given(st.floats(0, 1, exclude_max=True), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(format, where, junk):
    data = saved(noise(0, (16, 16)), format)
    at = int(where * len(data))
    try:
        assert shown(data[:at] + (junk + data[at + len(junk) :] if junk else b"")).ndim == 3
    except BadRequest as error:
        assert error.code in ("invalid_image", "image_too_large")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_upright_size_follows_the_orientation_without_decoding(kind, monkeypatch):
    files = {}
    for orientation in (None, *range(1, 9)):
        exif = Image.Exif()
        if orientation:
            exif[0x0112] = orientation
        file = io.BytesIO()
        Image.new("RGB", (48, 32)).save(file, kind, exif=exif.tobytes())
        files[file.getvalue()] = (32, 48) if orientation in (5, 6, 7, 8) else (48, 32)
    assert {data: decode_image(data, 10_000).size for data in files} == files
    reader = type(Image.open(file))
    monkeypatch.setattr(reader, "load", lambda image: pytest.fail("The pixels were decoded."))
    assert {data: upright_size(data, 10_000) for data in files} == files
    with pytest.raises(BadRequest, match="over the limit"):
        upright_size(file.getvalue(), 1_000)
