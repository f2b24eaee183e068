"""A font that draws nothing, and so serves for every script. A map tells a reader which character each code is."""

import io
import zlib

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, IndirectObject

from triptych.documents.searchable.objects import add_object, add_stream, dictionary

# In thousandths of the font's size. Every character has the same box.
ADVANCE = 500
ASCENT = 800
DESCENT = 200

_NAME = "TriptychInvisible"
# The most entries that one section of a CMap may have.
_SECTION = 100


def add_glyphs(writer: PdfWriter) -> IndirectObject:
    """Adds the part of the font that all pages share. Each two-byte code leads to its one glyph."""
    program = _true_type()
    descriptor = dictionary(
        Type="/FontDescriptor",
        FontName=f"/{_NAME}",
        Flags=5,  # fixed pitch, and symbolic
        FontBBox=[0, -DESCENT, ADVANCE, ASCENT],
        ItalicAngle=0,
        Ascent=ASCENT,
        Descent=-DESCENT,
        CapHeight=ASCENT,
        StemV=80,
        FontFile2=add_stream(writer, program, Length1=len(program)),
    )
    glyphs = dictionary(
        Type="/Font",
        Subtype="/CIDFontType2",
        BaseFont=f"/{_NAME}",
        CIDSystemInfo=dictionary(Registry="Adobe", Ordering="Identity", Supplement=0),
        FontDescriptor=add_object(writer, descriptor),
        DW=ADVANCE,
        CIDToGIDMap=add_stream(writer, zlib.compress(b"\0\1" * 2**16), Filter="/FlateDecode"),
    )
    return add_object(writer, glyphs)


def page_font(writer: PdfWriter, glyphs: IndirectObject, characters: str) -> DictionaryObject:
    """In this font, code 1 is the first of `characters`, code 2 the second, and so on."""
    return dictionary(
        Type="/Font",
        Subtype="/Type0",
        BaseFont=f"/{_NAME}",
        Encoding="/Identity-H",
        DescendantFonts=[glyphs],
        ToUnicode=add_stream(writer, zlib.compress(_to_unicode(characters)), Filter="/FlateDecode"),
    )


def _to_unicode(characters: str) -> bytes:
    entries = [f"<{code:04x}> <{each.encode('utf-16-be').hex()}>" for code, each in enumerate(characters, 1)]
    lines = [
        "/CIDInit /ProcSet findresource begin 12 dict begin begincmap",
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def",
        "/CMapName /Adobe-Identity-UCS def /CMapType 2 def",
        "1 begincodespacerange <0000> <ffff> endcodespacerange",
    ]
    for start in range(0, len(entries), _SECTION):
        section = entries[start : start + _SECTION]
        lines += [f"{len(section)} beginbfchar", *section, "endbfchar"]
    lines.append("endcmap CMapName currentdict /CMap defineresource pop end end")
    return "\n".join(lines).encode()


def _true_type() -> bytes:
    # The outline is a diagonal without area. PDFium skips a word of one letter whose glyph has no extent at all.
    pen = TTGlyphPen(None)
    pen.moveTo((0, -DESCENT))
    pen.lineTo((ADVANCE, ASCENT))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "invisible"], pen.glyph())
    builder = FontBuilder(unitsPerEm=1000, isTTF=True)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (ADVANCE, 0)))
    builder.setupHorizontalHeader(ascent=ASCENT, descent=-DESCENT)
    builder.setupNameTable({"familyName": _NAME, "styleName": "Regular"})
    builder.setupPost()
    # With fixed dates, the same input gives the same file.
    builder.updateHead(created=0, modified=0)
    file = io.BytesIO()
    builder.save(file)
    return file.getvalue()
