"""Compares office files with the Markdown beside them: python -m benchmarks.office_files DIR

DIR holds pairs such as report.docx and report.docx.md. Each file is also compared with its copy as LibreOffice saves
it, for which `soffice` must be on the PATH.
"""

import difflib
import hashlib
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import typer
from bs4 import BeautifulSoup, Tag
from markdown_it import MarkdownIt

from triptych.documents import office
from triptych.documents.whole.document import WholeDocument
from triptych.media.pages.source import PageSource
from triptych.settings import Limits
from triptych.types import Document, PageRef

_MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@dataclass(frozen=True)
class Content:
    """`words` are those outside tables. Each of `rows` has its table's number, and then its cells."""

    words: list[str]
    rows: list[str]


def content(markdown: str) -> Content:
    soup = BeautifulSoup(_MARKDOWN.render(markdown), "html.parser")
    tables = [_grid(table.extract()) for table in soup("table")]
    rows = [f"{number}: {' | '.join(row)}" for number, table in enumerate(tables) for row in table]
    return Content(re.findall(r"\w+", soup.get_text(" ")), rows)


def _grid(table: Tag) -> list[list[str]]:
    """A cell that spans several is repeated in each, as in a pipe table."""
    rows: list[dict[int, str]] = [{} for _ in table("tr")]
    for index, row in enumerate(table("tr")):
        for cell in row(["td", "th"]):
            left = next(column for column in range(len(rows[index]) + 1) if column not in rows[index])
            columns = range(left, left + int(str(cell.get("colspan", 1))))
            for covered in rows[index : index + int(str(cell.get("rowspan", 1)))]:
                covered.update(dict.fromkeys(columns, " ".join(cell.get_text(" ").split())))
    return [[row[column] for column in sorted(row)] for row in rows]


def parsed(source: PageSource, file: Path) -> str:
    data = file.read_bytes()
    document = Document(hashlib.sha256(data).hexdigest(), len(data), data, name=file.name)
    indexes = range(office.count_pages(source, document))
    pages = (office.read_page(source, PageRef(document, index), with_images=False) for index in indexes)
    return WholeDocument([page for page in pages if page]).write()[0]


def save_with_libreoffice(files: Sequence[Path], folder: Path) -> None:
    """Each copy has its file's name and format."""
    profile = f"-env:UserInstallation={(folder / 'profile').as_uri()}"
    for suffix in {file.suffix for file in files}:
        sources = [file for file in files if file.suffix == suffix]
        command = ["soffice", profile, "--headless", "--convert-to", suffix[1:], "--outdir", str(folder)]
        subprocess.run([*command, *sources], check=True, capture_output=True)


def report(what: str, expected: list[str], found: list[str]) -> None:
    changes = difflib.SequenceMatcher(None, expected, found, autojunk=False).get_opcodes()
    same = sum(end - start for kind, start, end, _, _ in changes if kind == "equal")
    print(f"  {what}: {same} of {len(expected)}, and {len(found) - same} others")
    for kind, start, end, found_start, found_end in changes:
        if kind != "equal":
            print(f"    {expected[start:end]} -> {found[found_start:found_end]}")


def main(folder: Path) -> None:
    files = sorted(file.with_suffix("") for file in folder.glob("*.*.md"))
    source = PageSource(Limits(), 1)
    with tempfile.TemporaryDirectory() as copies:
        save_with_libreoffice(files, Path(copies))
        for file in files:
            markdown = parsed(source, file)
            found = content(markdown)
            expected = content(Path(f"{file}.md").read_text("utf-8"))
            print(file.name)
            report("words", expected.words, found.words)
            report("table rows", expected.rows, found.rows)
            copy = parsed(source, Path(copies, file.name))
            report("lines in LibreOffice's copy", markdown.splitlines(), copy.splitlines())


if __name__ == "__main__":
    typer.run(main)
