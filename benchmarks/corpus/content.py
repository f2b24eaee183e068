"""Seeded invoices, papers, reports and slides."""

from math import ceil

from benchmarks.corpus.page import Block, Page, Style, plain
from benchmarks.corpus.styles import choose_style
from benchmarks.corpus.tables import MONEY, invoice_lines, results_table
from benchmarks.corpus.words import LAST_NAMES, MONTHS, NOUNS, TOWNS, Words

# Each formula is given as inline markup, as TeX and as MathML.
FORMULAS = [
    (
        "<i>y</i> = (<i>a</i> + <i>b</i><sup>2</sup>) / <i>n</i>",
        r"y = \frac{a + b^2}{n}",
        "<mi>y</mi><mo>=</mo><mfrac><mrow><mi>a</mi><mo>+</mo><msup><mi>b</mi><mn>2</mn></msup></mrow><mi>n</mi></mfrac>",
    ),
    (
        "<i>L</i> = ∑<sub>k</sub> <i>w</i><sub>k</sub> <i>x</i><sub>k</sub> + λ",
        r"L = \sum_k w_k x_k + \lambda",
        "<mi>L</mi><mo>=</mo><munder><mo>∑</mo><mi>k</mi></munder><msub><mi>w</mi><mi>k</mi></msub>"
        "<msub><mi>x</mi><mi>k</mi></msub><mo>+</mo><mi>λ</mi>",
    ),
    (
        "<i>r</i> ≤ β √(<i>t</i> + 1)",
        r"r \le \beta \sqrt{t + 1}",
        "<mi>r</mi><mo>≤</mo><mi>β</mi><msqrt><mi>t</mi><mo>+</mo><mn>1</mn></msqrt>",
    ),
]


def estimated_height(block: Block, style: Style) -> float:
    """Guesses the height in points, a little generously, with the space after the block."""
    size = style.size * style.title_scale if block.type == "title" else style.size
    line = size * style.leading
    if block.type == "figure":
        return style.figure_size(block)[1] + line
    if block.type == "table":
        widths = style.column_widths(block)
        lines = [max(ceil(len(c.text) * size / 2 / widths[c.column] / c.colspan) for c in row) for row in block.rows()]
        return sum(count * line + 0.4 * size for count in lines) + line
    lines = [ceil(len(text) * size / 2 / style.width_of(block)) for text in plain(block.text).split("\n")]
    return (sum(lines) + {"heading": 1.3, "formula": 2, "item": 0.2}.get(block.type, 0.5)) * line


def list_items(words: Words, place: str, count: int) -> list[Block]:
    numbered = words.chance(0.4)
    items = []
    for number in range(1, count + 1):
        items.append(Block("item", words.point(), f"{number}." if numbered else "", 1, place))
        if words.chance(0.25):
            items += [Block("item", words.heading(), f"{letter}." if numbered else "", 2, place) for letter in "ab"]
    return items


def figure(words: Words, place: str) -> Block:
    months = MONTHS[words.randint(0, 6) :][: words.randint(3, 6)] if words.chance(0.6) else []
    return Block("figure", place=place, bars={month[:3]: words.randint(15, 98) for month in months})


def code(words: Words, place: str) -> Block:
    name, item = words.sample([noun for noun in NOUNS if len(noun) < 7], 2)
    lines = [f"def scale_{name}(rows):", f"    for {item} in rows:", f"        if {item} > {words.randint(11, 500)}:"]
    return Block("code", "\n".join([*lines, f"            yield {item} * {words.random():.2f}"]), place=place)


def extra(words: Words, page: Page, name: str, place: str, number: int) -> list[Block]:
    """Returns a list, formula, code sample, figure or table, with its caption."""
    if name == "list":
        return list_items(words, place, words.randint(2, 4))
    if name == "code":
        return [code(words, place)]
    if name == "formula":
        text, tex, mathml = words.choice(FORMULAS)
        return [Block("formula", text, f"({number})", place=place, tex=tex, mathml=mathml)]
    caption = f"{name.capitalize()} {number}{words.choice(':.')} {words.title()}."
    if name == "figure":
        return [figure(words, place), Block("caption", caption, place=place)]
    if page.style.columns == 3 or words.chance(0.35):
        place = "full"
    return [Block("caption", caption, place=place), results_table(words, place, 7)]


def write_article(words: Words, page: Page, fill: float) -> None:
    style = page.style
    is_paper = page.kind == "paper"
    place = "columns" if style.columns > 1 else "full"
    numbered = words.chance(0.8 if is_paper else 0.3)
    section = words.randint(1, 5)
    subsection = 0
    number = words.randint(2, 60)
    if words.chance(0.75):
        page.header = f"{words.choice(['Journal of', 'Notes on'])} {words.phrase().title()}, {words.date(3)}"
    page.footer = words.choice([str(number), f"Page {number} of {number + 7}", f"{words.company()} | {number}", ""])
    # The other pages come from the middle of a document.
    if words.chance(0.6):
        section = 0
        authors = ", ".join(f"{words.person()}<sup>{mark}</sup>" for mark in "23")
        byline = authors if is_paper else f"Prepared by {words.person()}, {words.date(3)}"
        page.blocks += [Block("title", words.title()), Block("subtitle", byline)]
        if is_paper:
            page.blocks.append(Block("paragraph", f"<b>Abstract.</b> {words.paragraph(2, 4)}"))
    names = ["table", "figure", "list", "formula" if is_paper else "list", "formula" if is_paper else "code"]
    names = words.sample(names, len(names))
    if words.chance(0.5):
        names.sort(key=lambda name: name != "table")
    note = words.sentence() if words.chance(0.4) else ""
    room = (style.height - 2 * style.margin - 30) * fill

    def height(blocks: list[Block]) -> float:
        return sum(estimated_height(b, style) / (style.columns if b.place == "columns" else 1) for b in blocks)

    for step in range(24):
        blocks = []
        if step == 0 or words.chance(0.45):
            level = 2 if step and words.chance(0.4) else 1
            section += level == 1
            subsection = subsection + 1 if level == 2 else 0
            label = f"{section}.{subsection}" if subsection else str(section)
            blocks.append(Block("heading", words.heading(), label if numbered else "", level, place))
        blocks.append(Block("paragraph", words.paragraph(2, 5, cite=is_paper), place=place))
        if step == 0 and note:
            page.footnote = note
            blocks[-1].text += f"<note>1</note> {words.sentence()}"
        if names and words.chance(0.65):
            more = extra(words, page, names.pop(0), place, step + 1)
            if height(page.blocks + blocks + more) < room:
                blocks += more
        if step and height(page.blocks + blocks) > room:
            break
        page.blocks += blocks


def address(words: Words, label: str, place: str) -> Block:
    lines = [f"<b>{label}</b>"] if label else []
    lines += [words.company(), words.person()][: words.randint(1, 2)]
    lines.append(f"{words.randint(2, 980)} {words.choice(NOUNS).capitalize()} {words.choice(['Road', 'Lane', 'St'])}")
    lines.append(f"{words.choice(TOWNS)} {words.randint(10000, 99999)}")
    return Block("address", "\n".join(lines), place=place)


def write_invoice(words: Words, page: Page, fill: float) -> None:
    form = words.randrange(4)
    colon = words.choice([":", ""])
    number = words.choice(["INV-{}", "{}", "2025/{}"]).format(words.randint(1000, 99999))
    pairs = [("Invoice no.", number), ("Issue date", words.date(form)), ("Due date", words.date(form))]
    pairs += [("Customer ID", str(words.randint(100, 9999))), ("Terms", "Net 30")][: words.randint(0, 2)]
    fields = Block("fields", "\n".join(f"{key}{colon}\t{value}" for key, value in pairs), place="right")
    title = Block("title", words.choice(["Invoice", "INVOICE", "Tax Invoice", f"Invoice {number}"]))
    parties = [address(words, "Bill to", "left"), address(words, "Ship to", "right")]
    sender = address(words, "", "left")
    subject = Block("paragraph", f"Order for the {words.phrase()}, placed by {words.person()}.")
    layouts = [[title, sender, fields, subject, *parties], [sender, fields, title, *parties]]
    page.blocks += words.choice([*layouts, [title, parties[0], fields, subject]])
    # TeX's text fonts have only three fractions, and some have no euro sign.
    is_tex = page.producer == "latex"
    forms = [form for form in MONEY if "€" not in form[0] or not is_tex or page.style.font == "lmodern"]
    page.blocks += invoice_lines(words, ceil(words.randint(3, 11) * fill), "½¼¾" if is_tex else "⅜⅝⅛½¾", forms)
    if words.chance(0.6):
        page.blocks.append(Block("heading", words.choice(["Payment details", "Notes and conditions"]), level=1))
    account = " ".join(str(words.randint(1000, 9999)) for _ in range(3))
    link = f"<a>{words.choice(['pay', 'billing'])}.example.com</a>"
    page.blocks.append(Block("paragraph", f"Please pay to account {account} or at {link}. {words.sentence()}"))
    registration = f"{words.choice(LAST_NAMES)} Group | Registered no. {words.randint(100000, 999999)}"
    page.footer = words.choice(["Page 1 of 1", registration, ""])


def write_slide(words: Words, page: Page, fill: float) -> None:
    page.blocks.append(Block("title", words.heading()))
    page.footer = words.choice(["", "{}", f"{words.company()} | {{}}"]).format(words.randint(2, 40))
    layout = words.choice(["list", "figure", "figure", "table", "table", "compare", "code"])
    count = ceil(3 * fill)
    if layout == "list":
        page.blocks += list_items(words, "full", count + 1)
    elif layout == "figure":
        page.blocks += list_items(words, "left", count)
        page.blocks += [figure(words, "right"), Block("caption", words.heading(), place="right")]
    elif layout == "table":
        page.blocks += [Block("paragraph", words.point() + "."), results_table(words, "full", max(3, int(5 * fill)))]
    elif layout == "code":
        page.blocks += [*list_items(words, "full", max(1, count - 1)), code(words, "full")]
    else:
        for side in ("left", "right"):
            page.blocks.append(Block("heading", words.phrase().capitalize(), level=1, place=side))
            page.blocks += list_items(words, side, max(1, count - 1))


WRITERS = {"invoice": write_invoice, "paper": write_article, "report": write_article, "slide": write_slide}


def describe(name: str, producer: str, kind: str, tagged: bool, attempt: int) -> Page:
    """The name seeds the page. Each later attempt keeps the style and has less content."""
    page = Page(name, producer, kind, choose_style(Words(name), producer, kind, tagged), [])
    WRITERS[kind](Words(f"{name}/{attempt}"), page, 0.88**attempt)
    return page
