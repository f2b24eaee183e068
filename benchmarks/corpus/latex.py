"""Writes pages as LaTeX, and compiles them with pdflatex."""

import re
import subprocess
from pathlib import Path

from benchmarks.corpus.figures import BAR_COLOUR, chart_layout, picture
from benchmarks.corpus.page import Block, Page, grouped, halves, nested, runs

ESCAPES = str.maketrans({char: "\\" + char for char in "&%$#_"} | {"|": r"\textbar{}", "\u00a0": "~"})
COMMANDS = {"": "", "b": r"\textbf", "i": r"\emph", "sup": r"\textsuperscript", "a": r"\href{https://example.com/}"}
SANS = r"\renewcommand\familydefault{\sfdefault}"
FONTS = {"lmsans": SANS, "helvet": r"\usepackage[scaled]{helvet}" + SANS}


def inline(page: Page, text: str) -> str:
    tex = ""
    for tag, piece in runs(text):
        if tag == "note":
            tex += rf"\footnote{{{inline(page, page.footnote)}}}"
        else:
            tex += f"{COMMANDS[tag]}{{{piece.translate(ESCAPES)}}}"
    return tex


def font_size(size: float, leading: float = 1.2) -> str:
    return rf"\fontsize{{{size:.1f}}}{{{size * leading:.1f}}}\selectfont "


def list_tex(page: Page, items: list[Block]) -> str:
    name = "enumerate" if items[0].label else "itemize"
    begin = rf"\begin{{{name}}}\setlength\itemsep{{0pt}}"
    end = rf"\end{{{name}}}"
    tex = ""
    for item, children in nested(items):
        inner = "".join(rf"\item {inline(page, child.text)}" for child in children)
        tex += rf"\item {inline(page, item.text)}{begin + inner + end if inner else ''}"
    return begin + tex + end


def table_tex(page: Page, block: Block) -> str:
    style = page.style
    widths = style.column_widths(block)
    bar = "|" if style.rules == "grid" else ""
    aligns = {cell.column: cell.align[0] for cell in block.cells if cell.colspan == 1}
    columns = [aligns[index] for index in range(len(widths))]
    fills_width = sum(widths) > style.width_of(block) - 1
    if fills_width:
        columns[block.widths.index(max(block.widths))] = r">{\raggedright\arraybackslash}X"
    tex = {"grid": r"\hline ", "booktabs": r"\toprule "}.get(style.rules, "")
    for row, cells in enumerate(block.rows()):
        if style.rules == "zebra" and (row < block.header_rows or (row - block.header_rows) % 2):
            tex += rf"\rowcolor{{accent!{25 if row < block.header_rows else 8}}}"
        parts = {c.column: "" for c in block.cells if c.row < row < c.row + c.rowspan}
        for cell in cells:
            text = inline(page, f"<b>{cell.text}</b>" if cell.bold else cell.text)
            if cell.colspan > 1:
                text = rf"\multicolumn{{{cell.colspan}}}{{{'' if cell.column else bar}{cell.align[0]}{bar}}}{{{text}}}"
            parts[cell.column] = text
        tex += " & ".join(parts[column] for column in sorted(parts)) + "\\\\\n"
        ending = [c for c in block.cells if c.row + c.rowspan == row + 1]
        if style.rules == "grid":
            lines = [rf"\cline{{{c.column + 1}-{c.column + c.colspan}}}" for c in ending]
            tex += r"\hline " if sum(c.colspan for c in ending) == len(widths) else "".join(lines)
        elif style.rules == "booktabs" and row < block.header_rows:
            lines = [rf"\cmidrule(lr){{{c.column + 1}-{c.column + c.colspan}}}" for c in ending]
            tex += r"\midrule " if row == block.header_rows - 1 else "".join(lines)
    if style.rules == "booktabs":
        tex += r"\bottomrule"
    name = "tabularx" if fills_width else "tabular"
    width = r"{\linewidth}" if fills_width else ""
    return rf"\begin{{{name}}}{width}{{{bar}{bar.join(columns)}{bar}}}{tex}\end{{{name}}}"


def figure_tex(page: Page, block: Block) -> str:
    width, height = page.style.figure_size(block)
    if not block.bars:
        return rf"\includegraphics[width={width:.1f}pt]{{{page.name}.jpg}}"
    rectangles, labels = chart_layout(page, block)
    tex = "".join(
        rf"\put({x:.1f},{y:.1f}){{\color{{bar}}\rule{{{w:.1f}pt}}{{{h:.1f}pt}}}}" for x, y, w, h in rectangles
    )
    tex += "".join(rf"\put({x:.1f},{y:.1f}){{\makebox[0pt]{{\footnotesize\sffamily {t}}}}}" for x, y, t in labels)
    return rf"\begin{{picture}}({width:.1f},{height:.1f}){tex}\end{{picture}}"


def block_tex(page: Page, block: Block) -> str:
    style = page.style
    align = r"\centering" if style.centered_title else r"\raggedright"
    if block.type == "formula":
        return rf"\begin{{equation}}{block.tex}\tag{{{block.label[1:-1]}}}\end{{equation}}"
    text = inline(page, block.text)
    match block.type:
        case "title":
            return rf"{{{align}{font_size(style.size * style.title_scale)}\bfseries\color{{accent}}{text}\par}}\medskip"
        case "subtitle":
            return rf"{{{align} {text}\par}}\bigskip"
        case "heading":
            label = rf"{block.label}\quad " if block.label else ""
            font = font_size(style.heading_size(block.level)) + r"\raggedright"
            return rf"\{'sub' * (block.level - 1)}section*{{{font}\textcolor{{accent}}{{{label}{text}}}}}"
        case "table":
            return rf"\nopagebreak\smallskip{{\centering\small {table_tex(page, block)}\par}}\medskip"
        case "figure":
            return rf"\medskip{{\centering {figure_tex(page, block)}\par}}\nopagebreak"
        case "caption":
            return rf"\smallskip{{\centering\small {text}\par}}\nopagebreak\smallskip"
        case "code":
            return f"{{\\footnotesize\\begin{{verbatim}}\n{block.text}\n\\end{{verbatim}}\n}}"
        case "address" | "fields":
            lines = r"\\".join(inline(page, line).replace("\t", "}&{") for line in block.text.split("\n"))
            start = r"\hfill\begin{tabular}[t]{lr@{}}" if block.type == "fields" else r"\begin{tabular}[t]{@{}l}"
            return start + lines + r"\end{tabular}"
    return text


def flow_tex(page: Page, blocks: list[Block]) -> str:
    return "\n\n".join(list_tex(page, g) if g[0].type == "item" else block_tex(page, g[0]) for g in grouped(blocks))


def preamble(page: Page) -> str:
    style = page.style
    lines = [
        r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern}",
        FONTS.get(style.font, rf"\usepackage{{{style.font}}}"),
        rf"\usepackage[paperwidth={style.width}bp,paperheight={style.height}bp,margin={style.margin}bp,",
        rf"headsep={style.margin / 4}pt,footskip={style.margin / 2}pt]{{geometry}}",
        r"\usepackage[table]{xcolor}\usepackage{amsmath,booktabs,tabularx,multicol,graphicx,fancyhdr}",
        r"\usepackage[colorlinks,urlcolor=blue]{hyperref}" if "<a>" in repr(page) else "",
        rf"\definecolor{{accent}}{{HTML}}{{{style.accent}}}\definecolor{{bar}}{{HTML}}{{{BAR_COLOUR}}}",
        rf"\pagestyle{{fancy}}\fancyhf{{}}\lhead{{\footnotesize {inline(page, page.header)}}}",
        rf"\fancyfoot[{'C' if style.centered_title else 'R'}]{{\footnotesize {inline(page, page.footer)}}}",
        "" if page.header else r"\renewcommand\headrulewidth{0pt}",
        rf"\setlength\columnsep{{{style.gap:.1f}pt}}\renewcommand\arraystretch{{{style.leading}}}\sloppy",
        r"\renewcommand\labelenumii{\alph{enumii}.}\begin{document}",
        font_size(style.size, style.leading),
        "" if style.justified else r"\raggedright",
        "" if style.hyphenated else r"\hyphenpenalty=10000",
        r"\parindent=1.5em" if style.indented else r"\parindent=0pt\parskip=0.6em",
    ]
    return "\n".join(line for line in lines if line)


def page_tex(page: Page) -> str:
    parts = [preamble(page)]
    for place, blocks in page.sections():
        if place == "pair":
            boxes = [
                rf"\begin{{minipage}}[t]{{.47\linewidth}}\vspace{{0pt}}\raggedright {flow_tex(page, half)}"
                r"\end{minipage}"
                for half in halves(blocks)
            ]
            parts.append(r"\noindent" + r"\hfill".join(boxes) + r"\par\bigskip")
        elif place == "columns":
            parts.append(rf"\begin{{multicols}}{{{page.style.columns}}}{flow_tex(page, blocks)}\end{{multicols}}")
        else:
            parts.append(flow_tex(page, blocks))
    return "\n\n".join([*parts, r"\end{document}"])


def render(pages: list[Page], folder: Path) -> None:
    """Leaves no PDF for a page whose content sticks out of its box."""
    for page in pages:
        (folder / f"{page.name}.tex").write_text(page_tex(page), "utf-8")
        (folder / f"{page.name}.jpg").write_bytes(picture(page))
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", page.name]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"pdflatex failed on {page.name}:\n{result.stdout[-800:]}")
        if any(float(excess) > 6 for excess in re.findall(r"Overfull \\[hv]box \(([\d.]+)pt", result.stdout)):
            (folder / f"{page.name}.pdf").unlink()
