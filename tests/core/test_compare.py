"""`triptych compare`, with parsers that a server on loopback plays."""

import os
import re
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from benchmarks.jobs import write_config
from benchmarks.pdfs import pdf, text
from graphs.cli import cli
from tests import parser_outputs as outputs
from tests.remote_server import refuses, remote_server, says

WORDS = "Spring tides lifted the catch by a third this year"
ANSWERS = {
    "exact": says(WORDS),
    # It misreads one word of ten, and adds one.
    "sloppy": says(WORDS.replace("catch", "<script>cash")),
    "locked": refuses(401),
}


class Report(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = set()
        self.addresses = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The command sets variables for Ray, which must not reach other tests.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    (tmp_path / "<b>.pdf").write_bytes(pdf([text([WORDS], top=150, left=10)] * 3, size=(300, 200)))
    outputs.page((300, 400)).save(tmp_path / "scan.png")
    (tmp_path / "notes.md").write_text("# Notes")
    with remote_server(lambda body, _: ANSWERS[body["model"]]) as (url, requests):
        models = {name: {"source": name, "engine": "remote", "url": url, "dialect": "markdown"} for name in ANSWERS}
        write_config(tmp_path / "config.yaml", **models, chat={"source": "exact", "engine": "remote", "url": url})
        yield lambda *words: (CliRunner().invoke(cli, ["compare", *words, "--config", "config.yaml"]), requests)


def test_it_scores_each_parser_against_the_text_layer_and_outlasts_one_that_is_down(compare, tmp_path, caplog):
    result, requests = compare("<b>.pdf", "scan.png", "--max-pages=2", *(f"--model={name}" for name in ANSWERS))
    assert result.exit_code == 0, result.output
    assert "the first 2 of its 3 pages" in result.output and len(requests) == 9
    assert "Unclosed" not in caplog.text
    html = (tmp_path / "compare.html").read_text()
    summary = [re.findall(r"<td>([^<]+)</td>", row) for row in re.findall(r"<tr><td><b>.*?</tr>", html)]
    assert [(row[0], row[-1]) for row in summary] == [
        ("100.0%", "3 of 3"),
        (f"{2 * 9 / (2 * 9 + 3):.1%}", "3 of 3"),
        ("0.0%", "0 of 3"),
    ]
    assert html.count("<mark>cash</mark>") == html.count("Missed (1):</b> catch") == 2
    assert "it needs a key" in html and "&lt;b&gt;.pdf, page 2" in html
    report = Report(html)
    assert "script" not in report.tags
    assert [address[:15] for address in report.addresses] == ["data:image/jpeg"] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.pdf"], "missing.pdf"),
        (["."], "is a folder"),
        (["notes.md"], "nothing to compare"),
        (["scan.png", "--model=chat"], "'chat' does not parse pages"),
        (["scan.png", "--output=absent/page.html"], "a folder that exists"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_any_page_is_read(compare, words, message):
    result, requests = compare("scan.png", "--model=exact", *words)
    assert (result.exit_code, requests) == (1, []) and message in result.output, result.output
