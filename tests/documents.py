"""Documents that the tests make themselves."""

import hashlib
import io

from benchmarks.pdfs import pdf, prose, text
from triptych.types import Document

SMALL = (200, 160)


def numbered(count, size=SMALL):
    """Each page has a few lines of its own."""
    return pdf([text(prose(n, lines=7, words=4), top=size[1] - 30, left=15) for n in range(count)], size)


def locked(data, password):
    import pypdf

    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(data)), io.BytesIO()
    writer.encrypt(password, algorithm="RC4-128")
    writer.write(file)
    return file.getvalue()


def form():
    """The entry Alice, which has no appearance of its own, a hidden entry, and a password."""
    fields = [
        f"<< /Type /Annot /Subtype /Widget /FT /Tx /T ({value}) /V ({value}) /DA (/F1 12 Tf 0 g) "
        f"/Rect [100 {top - 20} 300 {top}] {flags} >>"
        for value, top, flags in (("Alice", 700, "/F 4"), ("hidden", 600, "/F 2"), ("secret", 500, "/F 4 /Ff 8192"))
    ]
    listed = "[4 0 R 5 0 R 6 0 R]"
    catalog = f"/AcroForm << /Fields {listed} /NeedAppearances true /DR << /Font << /F1 3 0 R >> >> >>"
    return pdf([text(["Name"])], page=f"/Annots {listed}", catalog=catalog, more=fields)


def chinese():
    """In a font that the file only names."""
    system = "/CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 2 >>"
    described = "/FontDescriptor << /Type /FontDescriptor /FontName /STSong-Light /Flags 6 /Ascent 880 /Descent -120 >>"
    inner = f"<< /Type /Font /Subtype /CIDFontType0 /BaseFont /STSong-Light {system} {described} >>"
    font = (
        f"<< /Type /Font /Subtype /Type0 /BaseFont /STSong-Light /Encoding /UniGB-UCS2-H /DescendantFonts [{inner}] >>"
    )
    return pdf([f"BT /F2 20 Tf 60 700 Td <{'春天的河水很清'.encode('utf-16-be').hex()}> Tj ET"], more=[font])


def document(data, password=None):
    return Document(hashlib.sha256(data).hexdigest(), len(data), data, password)


def at(x, y, words, size=12, font="F1"):
    return f"BT /{font} {size} Tf {x} {y} Td ({words}) Tj ET "


def standard_font(name):
    return f"<< /Type /Font /Subtype /Type1 /BaseFont /{name} /Encoding /WinAnsiEncoding >>"


def stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


def mapped_font(claims):
    """Objects 4 and 5: Helvetica, with a map to Unicode that `claims` other characters for some of its glyphs."""
    pairs = {chr(code): chr(code) for code in range(32, 127)} | claims
    entries = " ".join(f"<{ord(shown):02x}> <{said.encode('utf-16-be').hex()}>" for shown, said in pairs.items())
    codes = "1 begincodespacerange <00> <ff> endcodespacerange"
    cmap = f"begincmap {codes} {len(pairs)} beginbfchar {entries} endbfchar endcmap"
    return ["<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /ToUnicode 5 0 R >>", stream(cmap)]


def with_font_map(sound_lines, shown, claims):
    """Sound lines, and under them the text `shown` in a font whose map is wrong."""
    return pdf([text(sound_lines) + " " + at(60, 400, shown, font="F2")], more=mapped_font(claims))


def ruled_table(rows, top):
    """A content stream. Each cell is 150 by 20 points."""
    content = ""
    for down, row in enumerate(rows, start=1):
        for across, words in enumerate(row):
            x, y = 60 + 150 * across, top - 20 * down
            content += f"{x} {y} 150 20 re S " + at(x + 5, y + 6, words)
    return content
