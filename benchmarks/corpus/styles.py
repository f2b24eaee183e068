"""Seeded page sizes, fonts and other choices of layout."""

from benchmarks.corpus.page import Style
from benchmarks.corpus.words import Words

SERIF = ["Liberation Serif", "Liberation Serif", "Noto Serif", "DejaVu Serif"]
SANS = ["Liberation Sans", "Liberation Sans", "Noto Sans", "DejaVu Sans"]
TEX_FONTS = ["lmodern", "lmodern", "mathptmx", "mathpazo", "charter", "helvet"]


def choose_style(words: Words, producer: str, kind: str, tagged: bool) -> Style:
    is_paper = kind == "paper"
    width, height = words.choice([(595, 842), (612, 792)])
    margin = words.choice([50, 57, 64, 72])
    columns = words.choice({"paper": [1, 2, 2, 2], "report": [1, 1, 1, 2, 3]}.get(kind, [1]))
    size = words.choice([9, 10] if columns > 1 or kind == "invoice" else [10, 10.5, 11, 12])
    font = words.choice(SERIF if words.chance(0.9 if is_paper else 0.3) else SANS)
    heading_font = words.choice([font, words.choice(SANS)])
    if kind == "slide":
        width, height = words.choice([(794, 446), (960, 540), (720, 540)])
        size = words.choice([16, 18, 20])
        margin = 44
    if producer == "latex":
        font = words.choice(TEX_FONTS)
        if kind == "slide":
            width, height = words.choice([(454, 255), (363, 272)])
            size = words.choice([9, 10])
            margin = 26
            font = words.choice(["helvet", "lmsans"])
        heading_font = font
    justified = words.chance({"paper": 0.9, "report": 0.45}.get(kind, 0))
    return Style(
        width=width,
        height=height,
        margin=margin,
        font=font,
        heading_font=heading_font,
        size=size,
        leading=words.choice([1.15, 1.2, 1.2, 1.3, 1.4]),
        title_scale=words.choice([1.5, 1.7] if kind == "slide" else [1.6, 1.9, 2.3]),
        heading_scale=words.choice([1, 1.2, 1.2, 1.4] if is_paper else [1.2, 1.35, 1.5]),
        columns=columns,
        justified=justified,
        hyphenated=words.chance(0.8 if justified else 0.1),
        indented=words.chance({"paper": 0.8, "report": 0.2}.get(kind, 0)),
        centered_title=words.chance(0.85 if is_paper else 0.2),
        accent="000000" if is_paper else words.choice(["000000", "1F3864", "2E74B5", "7A1F2B", "1D6B52"]),
        rules=words.choice(["grid", "booktabs", "booktabs" if is_paper else "zebra", "none"]),
        stretch_tables=words.chance({"invoice": 1, "paper": 0.2}.get(kind, 0.5)),
        tagged=tagged and producer != "latex",
    )
