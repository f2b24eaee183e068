"""Seeded tables of results and of invoice lines."""

from benchmarks.corpus.page import Block, Cell
from benchmarks.corpus.words import GOODS, MATERIALS, NOUNS, TOWNS, Words

# Each format has a template, a thousands separator and a decimal separator.
MONEY = [("${}", ",", "."), ("£{}", ",", "."), ("{} €", ".", ","), ("{}", " ", ","), ("CHF {}", "\u2019", ".")]
MEASURES = ["Mean", "Error", "Cost", "Yield", "Share", "Count", "Peak", "Score", "Loss", "Rate"]


def money(amount: float, form: tuple[str, str, str]) -> str:
    template, thousands, decimal = form
    digits = f"{abs(amount):,.2f}".translate({ord(","): thousands, ord("."): decimal})
    text = template.format(digits).replace(" ", "\u00a0")
    return f"-{text}" if amount < 0 else text


def table_of(cells: list[Cell], header_rows: int, place: str) -> Block:
    count = max(cell.column + cell.colspan for cell in cells)
    widths = [max(len(c.text) + c.bold for c in cells if c.column == i and c.colspan == 1) for i in range(count)]
    cells.sort(key=lambda cell: (cell.row, cell.column))
    return Block("table", place=place, cells=cells, header_rows=header_rows, widths=widths)


def measurement(words: Words, form: int) -> str:
    if words.chance(0.07):
        return words.choice(["", "", "\u2013"])
    value = words.random()
    return [f"{value * 100:.1f}", f"{value:.3f}", f"{value * 9e4:,.0f}", f"{value * 60 - 20:.1f}%"][form]


def results_table(words: Words, place: str, max_rows: int) -> Block:
    wide = place == "full"
    measures = words.sample(MEASURES, words.randint(2, 4) if wide else 2)
    has_groups = wide and words.chance(0.3)
    has_remarks = wide and len(measures) < 4 and words.chance(0.5)
    header_rows = 2 if len(measures) % 2 == 0 and words.chance(0.5) else 1
    stubs = ["Site", "Subject"] if has_groups else [words.choice(["Subject", "Method", "Category"])]
    align = words.choice(["right", "right", "right", "center"])
    forms = [words.randrange(4) for _ in measures]
    first = len(stubs)
    last = first + len(measures)

    cells = [Cell(text, 0, i, rowspan=header_rows, bold=True) for i, text in enumerate(stubs)]
    cells += [Cell(text, header_rows - 1, first + i, align=align, bold=True) for i, text in enumerate(measures)]
    if header_rows == 2:
        spans = words.choice([["Before", "After"], ["Planned", "Actual"], ["FY 2024", "FY 2025"]])
        cells += [Cell(spans[i], 0, first + 2 * i, 1, 2, "center", True) for i in range(len(measures) // 2)]
    if has_remarks:
        cells.append(Cell("Remarks", 0, last, rowspan=header_rows, bold=True))

    count = words.randint(3, max_rows)
    if has_groups:
        count += count % 2
        towns = words.sample(TOWNS, count // 2)
        cells += [Cell(town, header_rows + 2 * i, 0, rowspan=2) for i, town in enumerate(towns)]
    for row, noun in enumerate(words.sample([noun for noun in NOUNS if len(noun) < 10], count), header_rows):
        cells.append(Cell(noun.capitalize(), row, first - 1))
        cells += [Cell(measurement(words, form), row, first + i, align=align) for i, form in enumerate(forms)]
        if has_remarks:
            cells.append(Cell(words.choice([words.title(), words.title(), words.heading(), ""]), row, last))
    if not has_remarks and words.chance(0.3):
        row = header_rows + count
        cells.append(Cell("Overall", row, 0, colspan=first, bold=True))
        cells += [Cell(measurement(words, f), row, first + i, align=align, bold=True) for i, f in enumerate(forms)]
    return table_of(cells, header_rows, place)


def invoice_lines(words: Words, count: int, fractions: str, forms: list[tuple[str, str, str]]) -> list[Block]:
    """Returns the table of goods. The totals are its last rows, or key-value pairs below it."""
    form = words.choice(forms)
    code = words.choice(["", "Pos.", "SKU"])
    rows = [[code, "Description", "Qty", words.choice(["Unit price", "Rate"]), words.choice(["Amount", "Line total"])]]
    subtotal = 0.0
    for position in range(1, count + 1):
        text = f"{words.choice(MATERIALS)} {words.choice(GOODS)}"
        if words.chance(0.45):
            text += f", {words.choice(['', '', '1', '2'])}{words.choice(fractions)} in"
        if words.chance(0.3):
            text += f", fitted to the {words.phrase()} and tested with the {words.phrase()}"
        quantity = words.choice([1, 1, 2, 3, 4, 10, 12, 25])
        price = round(words.uniform(1, words.choice([20, 200, 1500])), 2)
        subtotal += quantity * price
        number = str(position) if code == "Pos." else f"{words.choice('ABKMT')}X-{words.randint(1000, 9999)}"
        rows.append([number, text, str(quantity), money(price, form), money(quantity * price, form)])
    if words.chance(0.4):
        text, amount = words.choice([("Delivery", 24.5), ("Loyalty discount", -round(subtotal * 0.03, 2))])
        subtotal += amount
        rows.append(["", text, "", "", money(amount, form)])
    if not code:
        rows = [row[1:] for row in rows]
    last = len(rows[0]) - 1
    cells = [
        Cell(text, row, i, align="right" if i > last - 3 else "left", bold=row == 0)
        for row, texts in enumerate(rows)
        for i, text in enumerate(texts)
    ]
    rate = words.choice([7, 8.25, 19, 20])
    tax = round(subtotal * rate / 100, 2)
    totals = {"Subtotal": subtotal, f"{words.choice(['VAT', 'Tax'])} {rate}%": tax, "Total due": subtotal + tax}
    if words.chance(0.3):
        text = "\n".join(f"{key}\t{money(amount, form)}" for key, amount in totals.items())
        return [table_of(cells, 1, "full"), Block("fields", text, place="right")]
    for row, (key, amount) in enumerate(totals.items(), len(rows)):
        cells.append(Cell(key, row, 0, colspan=last, align="right", bold=key == "Total due"))
        cells.append(Cell(money(amount, form), row, last, align="right", bold=key == "Total due"))
    return [table_of(cells, 1, "full")]
