"""The manual's pages, and the examples in them."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text("utf-8"))


def examples(language, *pages):
    return [
        t.content for page in pages or sorted(PAGES) for t in tokens(page) if t.type == "fence" and t.info == language
    ]
