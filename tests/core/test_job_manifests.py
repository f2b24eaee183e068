"""Each manifest format by its own rules, and the choice of its media column."""

import csv
import gzip
import json

import pytest

from tests.jobs import CAPTION, resumed
from triptych.errors import JobError
from triptych.jobs.folder import JobFolder
from triptych.jobs.inputs import Inputs

URLS = [f"https://example.org/w_100,h_50/{n}.jpg" for n in range(5)]


def found(path, data=None):
    if data is not None:
        data = data.encode() if isinstance(data, str) else data
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return list(Inputs(CAPTION, str(path.parent / "out"), 1000).items([str(path)]))


@pytest.mark.parametrize("url_first", [True, False])
@pytest.mark.parametrize(
    "prompts",
    [
        ["one", '"It opens here', "three", 'a pipe of 3"', "five"],
        ["one", '"Quoted" and more', '"Whole"', 'two "" marks', "five"],
        ["one", "two", "three", "four", '"Never closed'],
    ],
)
def test_a_bare_quotation_mark_in_a_tsv_is_text(tmp_path, prompts, url_first):
    rows = [("url", "prompt"), *zip(URLS, prompts, strict=True)]
    text = "".join("\t".join(row if url_first else row[::-1]) + "\n" for row in rows)
    assert [(item.source, item.prompt) for item in found(tmp_path / "m.tsv", text)] == rows[1:]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_its_writer_quoted_is_unquoted(tmp_path, quoting):
    rows = list(zip(URLS, ['"Whole"', "two\n\tlines", "a\ttab", '3"', "five"], strict=True))
    with (tmp_path / "m.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("url", "prompt"), *rows])
    assert [(item.source, item.prompt) for item in found(tmp_path / "m.tsv")] == rows


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("m.csv", "source,image_url\n", 'flickr,"{}"\n'),
        ("m.csv", "Image URL\n", '"{}"\n'),
        ("m.csv", "source\n", '"{}"\n'),
        ("m.csv", "url,image_url\n", '"{}",https://example.org/thumbnail.jpg\n'),
        ("m.tsv", "url\n", "{}\n"),
        ("m.tsv.gz", "video_url\tsize, in px, or cm\n", "{}\t1\n"),
        ("m.jsonl.gz", "", '{{"source": "flickr", "image_url": "{}"}}\n'),
        ("urls.txt", "", "{}\n"),
        ("URLS.TXT", "\ufeff# From the crawl\r\nurl\r\n", " {} \r\n\r\n"),
        ("urls.txt.gz", "", "{}\n"),
        ("urls.gz", "", "{}\n"),
    ],
)
def test_the_urls_are_found(tmp_path, name, head, line):
    items = found(tmp_path / name, head + "".join(map(line.format, URLS)))
    assert [(item.source, item.fault) for item in items] == [(url, None) for url in URLS]


def test_a_row_without_its_image_url_does_not_fall_back_on_source(tmp_path):
    [item] = found(tmp_path / "m.jsonl", json.dumps({"source": "flickr", "image_url": None}))
    assert item.fault == "the row has no path, URL or bytes."


def test_a_list_may_hold_paths_and_another_text_file_is_one_item(tmp_path):
    assert [item.name for item in found(tmp_path / "l.txt", "./a, b.jpg\nc/d.png")] == ["a, b.jpg", "c/d.png"]
    assert [item.name for item in found(tmp_path / "photo.txt", b"\x89PNG\r\n\x1a\n\0\0")] == ["photo.txt"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("m.csv", "Spring photos,,\n\nurl,prompt\nx,y\n", "title above its header: 'Spring photos'.* before line 3"),
        ("m.tsv", "Spring, 2026\nBy Ann\npath\tprompt\nx\ty\n", "title above its header.* before line 3"),
        ("m.csv", "link,kind\na.jpg,image\n", "needs a column named .* has: link, kind"),
        ("urls.txt", "", "has nothing to caption"),
        ("urls.txt", URLS[0].encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_manifest_that_cannot_be_read_says_why(tmp_path, name, data, cause):
    with pytest.raises(JobError, match=cause):
        found(tmp_path / name, data)


@pytest.mark.parametrize("name", ["urls.txt.gz", "m.csv.gz"])
def test_a_gzip_file_that_is_cut_off_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress("\n".join(["url", *URLS]).encode())[:-12])
    with pytest.raises(JobError, match="cannot read"):
        found(tmp_path / name)


def test_a_retry_drops_the_failed_row_of_a_column_that_was_misread(tmp_path):
    items = found(tmp_path / "m.tsv", f"source\timage_url\nflickr\t{URLS[0]}\n")
    row = {"source": str(tmp_path / "flickr"), "version": "missing", "name": "flickr", "origin": items[0].origin}
    JobFolder(str(tmp_path / "out"), CAPTION, {}, lambda: None).commit([row | {"status": "failed"}])
    for retry, failed in ((False, 1), (True, 0)):
        folder, listing = resumed(tmp_path / "out", items, retry=retry)
        assert [item.source for item in listing.remaining()] == URLS[:1]
        assert folder.counts["failed"] == failed
