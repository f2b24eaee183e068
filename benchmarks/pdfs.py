"""PDFs written from nothing, for benchmarks and tests."""

import random
from collections.abc import Sequence

A4 = (595, 842)
_WORDS = """the of and light harbour table window before bright little market behind kettle island follow shelter little
northern whether distance children thought build letter field market bridge valley between yellow hill and the"""


def prose(seed: int, lines: int = 48, words: int = 12) -> list[str]:
    chance = random.Random(seed)
    return [" ".join(chance.choices(_WORDS.split(), k=words)).capitalize() for _ in range(lines)]


def text(lines: Sequence[str], size: int = 12, top: int = 780, left: int = 60) -> str:
    """A page's content stream. The lines are ASCII, with no brackets."""
    return f"BT /F1 {size} Tf {size * 1.25} TL {left} {top} Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET"


def pdf(
    contents: Sequence[str], size: tuple[int, int] = A4, page: str = "", catalog: str = "", more: Sequence[str] = ()
) -> bytes:
    """`page` and `catalog` are further entries of those dictionaries. `more` are objects, numbered from 4."""
    first = 4 + len(more)
    kids = " ".join(f"{first + 2 * i} 0 R" for i in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Count {len(contents)} /Kids [{kids}] /MediaBox [0 0 {size[0]} {size[1]}] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        *more,
    ]
    for i, content in enumerate(contents):
        fonts = "/Resources << /Font << /F1 3 0 R /F2 4 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {fonts} /Contents {first + 2 * i + 1} 0 R {page} >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    out, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        table += f"{len(out):010} 00000 n \n"
        out += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(out)}\n%%EOF\n"
    return f"{out}xref\n0 {len(objects) + 1}\n{table}{trailer}".encode()
