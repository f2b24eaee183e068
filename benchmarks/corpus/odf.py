"""The parts of flat OpenDocument that Writer and Impress share: styles, paragraphs, lists, tables and images."""

from base64 import b64encode
from html import escape

from benchmarks.corpus.figures import chart_svg, picture
from benchmarks.corpus.page import Block, Cell, Page, nested, runs
from benchmarks.corpus.words import soft_hyphens

OASIS = {name: name for name in ("office", "style", "text", "table", "presentation")}
OASIS |= {"draw": "drawing", "fo": "xsl-fo-compatible", "svg": "svg-compatible"}
NAMESPACES = (
    " ".join(f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for prefix, name in OASIS.items())
    + ' xmlns:xlink="http://www.w3.org/1999/xlink"'
    + ' xmlns:loext="urn:org:documentfoundation:names:experimental:office:xmlns:loext:1.0"'
)
BOLD = 'fo:font-weight="bold"'
SPANS = {
    "b": BOLD,
    "i": 'fo:font-style="italic"',
    "sup": 'style:text-position="super 58%"',
    "sub": 'style:text-position="sub 58%"',
}
ALIGN = {"left": "start", "right": "end", "center": "center"}


class Document:
    """Collects the automatic styles of one page while its body is written."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.styles: dict[tuple[str, str, str], str] = {}

    def style(self, family: str, properties: str, parent: str = "") -> str:
        return self.styles.setdefault((family, properties, parent), f"S{len(self.styles)}")

    def inline(self, text: str) -> str:
        xml = ""
        for tag, piece in runs(text):
            piece = escape(piece).replace("\n", "<text:line-break/>").replace("\t", "<text:tab/>")
            piece = piece.replace("    ", '<text:s text:c="4"/>')
            if tag == "a":
                xml += f'<text:a xlink:type="simple" xlink:href="https://example.com/">{piece}</text:a>'
            elif tag == "note":
                note = self.paragraph(self.inline(self.page.footnote), scale=0.8, after=0, parent="Footnote")
                xml += '<text:note text:note-class="footnote"><text:note-citation>1</text:note-citation>'
                xml += f"<text:note-body>{note}</text:note-body></text:note>"
            elif tag:
                name = self.style("text", f"<style:text-properties {SPANS[tag]}/>")
                xml += f'<text:span text:style-name="{name}">{piece}</text:span>'
            else:
                xml += piece
        return xml

    def paragraph(
        self,
        xml: str,
        *,
        scale: float = 1,
        align: str = "start",
        after: float = 0.6,
        font: str = "",
        text: str = "",
        layout: str = "",
        tabs: str = "",
        parent: str = "Standard",
        outline: int = 0,
    ) -> str:
        """`text` and `layout` are more attributes for the text's and the paragraph's properties."""
        style = self.page.style
        properties = (
            f'<style:paragraph-properties fo:text-align="{align}" fo:margin-bottom="{after * style.size:.1f}pt" '
            f'fo:line-height="{style.leading / 1.15:.0%}" {layout}><style:tab-stops>{tabs}</style:tab-stops>'
            f'</style:paragraph-properties><style:text-properties fo:font-family="{font or style.font}" '
            f'fo:font-size="{scale * style.size:.1f}pt" {text}/>'
        )
        name = self.style("paragraph", properties, parent)
        if outline:
            return f'<text:h text:style-name="{name}" text:outline-level="{outline}">{xml}</text:h>'
        return f'<text:p text:style-name="{name}">{xml}</text:p>'

    def text_block(self, block: Block) -> str:
        style = self.page.style
        xml = self.inline(block.text)
        title_align = "center" if style.centered_title else "start"
        strong = {"font": style.heading_font, "text": f'{BOLD} fo:color="#{style.accent}"'}
        width = style.width_of(block)
        right_tab = f'<style:tab-stop style:position="{width - 2:.0f}pt" style:type="right"/>'
        above = f'fo:margin-top="{0.8 * style.size:.1f}pt"'
        match block.type:
            case "title":
                return self.paragraph(xml, scale=style.title_scale, align=title_align, parent="Title", **strong)
            case "subtitle":
                return self.paragraph(xml, align=title_align, after=1)
            case "heading":
                xml = f"{block.label} {xml}".strip()
                scale = style.heading_size(block.level) / style.size
                layout = f'{above} fo:keep-with-next="always"'
                parent = f"Heading_20_{block.level}"
                outline = 0 if self.page.kind == "slide" else block.level
                return self.paragraph(
                    xml, scale=scale, after=0.4, layout=layout, parent=parent, outline=outline, **strong
                )
            case "caption":
                return self.paragraph(xml, scale=0.9, align="center", text=SPANS["i"], layout=above, parent="Caption")
            case "code":
                return self.paragraph(
                    xml, scale=0.8, font="Liberation Mono", layout=above, parent="Preformatted_20_Text"
                )
            case "formula":
                tabs = f'<style:tab-stop style:position="{width / 2:.0f}pt" style:type="center"/>{right_tab}'
                return self.paragraph(self.inline(f"\t{block.text}\t{block.label}"), tabs=tabs, layout=above)
            case "address" | "fields":
                return "".join(self.paragraph(self.inline(t), after=0, tabs=right_tab) for t in block.text.split("\n"))
        if style.hyphenated:
            xml = self.inline(soft_hyphens(block.text))
        align = "justify" if style.justified else "start"
        if style.indented:
            return self.paragraph(xml, align=align, after=0, layout=f'fo:text-indent="{1.5 * style.size}pt"')
        return self.paragraph(xml, align=align)

    def item_list(self, items: list[Block]) -> str:
        xml = ""
        for item, children in nested(items):
            lines = [self.paragraph(self.inline(block.text), after=0.25) for block in (item, *children)]
            inner = "".join(f"<text:list-item>{line}</text:list-item>" for line in lines[1:])
            xml += f"<text:list-item>{lines[0]}{f'<text:list>{inner}</text:list>' if inner else ''}</text:list-item>"
        return f'<text:list text:style-name="{"Numbers" if items[0].label else "Bullets"}">{xml}</text:list>'

    def image(self, block: Block, position: str) -> str:
        width, height = self.page.style.figure_size(block)
        data = b64encode(chart_svg(self.page, block).encode() if block.bars else picture(self.page)).decode()
        image = f"<draw:image><office:binary-data>{data}</office:binary-data></draw:image>"
        return f'<draw:frame {position} svg:width="{width:.1f}pt" svg:height="{height:.1f}pt">{image}</draw:frame>'

    def cell(self, table: Block, cell: Cell) -> str:
        style = self.page.style
        in_header = cell.row < table.header_rows
        sides = dict.fromkeys(("top", "bottom", "left", "right"), style.rules == "grid")
        if style.rules == "booktabs":
            sides["top"] = cell.row in (0, table.header_rows)
            sides["bottom"] = in_header or cell.row + cell.rowspan == len(table.rows())
        borders = " ".join(
            f'fo:border-{side}="{"0.5pt solid #000000" if on else "none"}"' for side, on in sides.items()
        )
        text = BOLD if cell.bold else ""
        fill = ""
        if style.rules == "zebra" and in_header:
            fill = style.accent
            text += ' fo:color="#FFFFFF"'
        elif style.rules == "zebra" and (cell.row - table.header_rows) % 2:
            fill = "EDF0F4"
        padding = " ".join(
            f'fo:padding-{s}="{style.size * (0.18 if s in ("top", "bottom") else 0.4):.1f}pt"' for s in sides
        )
        if self.page.kind == "slide":
            paint = f'draw:fill="solid" draw:fill-color="#{fill}"' if fill else 'draw:fill="none"'
            properties = f"<loext:graphic-properties {paint} {padding}/><style:paragraph-properties {borders}/>"
        else:
            paint = f'fo:background-color="#{fill}"' if fill else ""
            properties = f"<style:table-cell-properties {paint} {padding} {borders}/>"
        parent = "Table_20_Heading" if in_header else "Table_20_Contents"
        xml = self.paragraph(escape(cell.text), scale=0.9, align=ALIGN[cell.align], after=0, text=text, parent=parent)
        spans = f'table:number-rows-spanned="{cell.rowspan}" table:number-columns-spanned="{cell.colspan}"'
        name = self.style("table-cell", properties)
        return f'<table:table-cell table:style-name="{name}" {spans}>{xml}</table:table-cell>'

    def grid(self, widths: list[float], rows: str) -> str:
        columns = ""
        for width in widths:
            name = self.style("table-column", f'<style:table-column-properties style:column-width="{width:.1f}pt"/>')
            columns += f'<table:table-column table:style-name="{name}"/>'
        layout = f'style:width="{sum(widths):.1f}pt" table:align="center" style:may-break-between-rows="false"'
        name = self.style("table", f'<style:table-properties {layout} fo:margin-bottom="{self.page.style.size}pt"/>')
        return f'<table:table table:style-name="{name}">{columns}{rows}</table:table>'

    def table(self, block: Block) -> str:
        widths = self.page.style.column_widths(block)
        rows = ""
        for cells in block.rows():
            starts = {cell.column: self.cell(block, cell) for cell in cells}
            xml = "".join(starts.get(column, "<table:covered-table-cell/>") for column in range(len(widths)))
            rows += f"<table:table-row>{xml}</table:table-row>"
        return self.grid(widths, rows)

    def list_styles(self) -> str:
        indent = 1.6 * self.page.style.size
        bullets = ""
        numbers = ""
        for level, bullet, number in ((1, "•", "1"), (2, "\u2013", "a")):
            spacing = f'text:space-before="{(level - 1) * indent:.1f}pt" text:min-label-width="{indent:.1f}pt"'
            inner = f'<style:list-level-properties {spacing}/><style:text-properties fo:font-size="100%"/>'
            bullets += f'<text:list-level-style-bullet text:level="{level}" text:bullet-char="{bullet}">'
            bullets += f"{inner}</text:list-level-style-bullet>"
            numbers += f'<text:list-level-style-number text:level="{level}" style:num-format="{number}" '
            numbers += f'style:num-suffix=".">{inner}</text:list-level-style-number>'
        pairs = (("Bullets", bullets), ("Numbers", numbers))
        return "".join(f'<text:list-style style:name="{name}">{levels}</text:list-style>' for name, levels in pairs)

    def finish(self, kind: str, master: str, body: str) -> str:
        """Returns the whole file. The kind is "text" or "presentation"."""
        style = self.page.style
        automatic = self.list_styles()
        for (family, properties, parent), name in self.styles.items():
            inherits = f'style:parent-style-name="{parent}"' if parent and kind == "text" else ""
            automatic += (
                f'<style:style style:name="{name}" style:family="{family}" {inherits}>{properties}</style:style>'
            )
        # Tagged export takes the role of a paragraph from the name of its style.
        named = "".join(
            f'<style:style style:name="{name}" style:display-name="{name.replace("_20_", " ")}" '
            'style:family="paragraph"/>'
            for name in sorted({parent for _, _, parent in self.styles if parent})
        )
        margin = style.margin if kind == "text" else 0
        top = margin - 24 if self.page.header else margin
        bottom = max(0, margin - 24) if self.page.footer else margin
        return f"""<?xml version="1.0" encoding="UTF-8"?>
        <office:document {NAMESPACES} office:version="1.3" office:mimetype="application/vnd.oasis.opendocument.{kind}">
        <office:styles>{named}</office:styles><office:automatic-styles>{automatic}
        <style:page-layout style:name="Layout"><style:page-layout-properties fo:page-width="{style.width}pt"
        fo:page-height="{style.height}pt" fo:margin-left="{margin}pt" fo:margin-right="{margin}pt"
        fo:margin-top="{top}pt" fo:margin-bottom="{bottom}pt"/>
        <style:header-style><style:header-footer-properties fo:margin-bottom="12pt"/></style:header-style>
        <style:footer-style><style:header-footer-properties fo:margin-top="12pt"/></style:footer-style>
        </style:page-layout></office:automatic-styles><office:master-styles>
        <style:master-page style:name="Standard" style:page-layout-name="Layout">{master}</style:master-page>
        </office:master-styles><office:body><office:{kind}>{body}</office:{kind}></office:body></office:document>"""
