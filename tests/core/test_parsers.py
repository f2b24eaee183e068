"""Properties of our smaller parsers. Those of answers, pages and streamed text are beside their other tests."""

import base64
import csv
import json
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath
from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from deployments.api.body import validated
from deployments.api.image_schema import ImageRequest
from deployments.api.ocr_schema import OcrRequest
from triptych.batches.input import check_input, read_request
from triptych.errors import BadRequest, JobError
from triptych.jobs import tables
from triptych.jobs.items import Item
from triptych.jobs.names import UniqueNames
from triptych.media.fetch import decode_data_url
from triptych.models.nemotron_parse.tabular import read_tabular

SOURCE = {"model": "m", "document": {"document_url": "x"}}
WORDS = st.text("ab&%#_ é", min_size=1).map(str.strip).filter(bool)
CELLS = st.text(st.sampled_from('ab,;\t"\n é')).map(lambda text: f"x{text}")
LATEX = ["&", r"\\", "{", "}", "a", "$", r"\multicolumn{2}{c}", r"\multirow{3}{*}", r"\begin{tabular}{c}", r"\textbf"]


@given(st.lists(st.lists(st.tuples(WORDS, st.integers(1, 3)), min_size=1, max_size=4), min_size=1, max_size=4))
def test_a_table_that_is_written_in_latex_is_read_back(rows):
    def written(text, span):
        text = "".join(f"\\{letter}" if letter in "&%#_" else letter for letter in text)
        return rf"\multicolumn{{{span}}}{{|c|}}{{{text}}}" if span > 1 else text

    body = r" \\ \hline ".join(" & ".join(written(*cell) for cell in row) for row in rows)
    cells = read_tabular(rf"\begin{{tabular}}{{cc}} {body} \end{{tabular}}")
    assert [[(c.text, c.columns) for c in cells if c.row == n] for n in range(len(rows))] == rows
    assert all(b.column == (a.column + a.columns) * (a.row == b.row) for a, b in pairwise(cells))


@given(st.lists(st.sampled_from(LATEX), max_size=25))
def test_any_latex_gives_cells_that_begin_in_different_places(pieces):
    cells = read_tabular("".join(pieces))
    assert len({(cell.row, cell.column) for cell in cells}) == len(cells)
    assert all(cell.rows > 0 < cell.columns for cell in cells)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5)), min_size=1), st.sampled_from(["-", " - ", "\u2013"]))
def test_pages_are_read_as_they_are_typed(spans, dash):
    text = ", ".join(f"{first}{dash}{first + more}" if more else str(first) for first, more in spans)
    request = validated(OcrRequest, json.dumps(SOURCE | {"pages": text}))
    assert request.wanted() == [range(first, first + more + 1) for first, more in spans]


@given(st.text("0123456789-,x \u00d7\u0663\u00b2", max_size=12))
def test_any_pages_or_size_are_positive_or_refused_by_name(text):
    try:
        assert all(len(pages) for pages in validated(OcrRequest, json.dumps(SOURCE | {"pages": text})).wanted())
    except BadRequest as error:
        assert error.param == "pages"
    try:
        assert min(validated(ImageRequest, json.dumps({"prompt": "a", "size": text})).size) > 0
    except BadRequest as error:
        assert error.param == "size"


@given(st.binary(max_size=200), st.text(max_size=20))
def test_a_data_url_gives_back_its_bytes(data, rubbish):
    for payload in (base64.b64encode(data).decode(), base64.encodebytes(data).decode(), quote(base64.b64encode(data))):
        assert decode_data_url(f"data:image/png;base64,{payload}") == data
    with suppress(BadRequest):
        assert isinstance(decode_data_url(f"data:{rubbish}"), bytes)


@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_manifest_is_read_as_it_was_saved(tmp_path_factory, rows, delimiter, encoding, quoting):
    path = tmp_path_factory.getbasetemp() / "manifest.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("Path", "Prompt"), *rows])
    assert [tuple(row.values()) for row in tables.rows(str(path))] == rows


@given(
    st.binary(max_size=60),
    st.sampled_from([b"path,prompt\n", b'{"path": "a"}\n', b""]),
    st.sampled_from(["csv", "jsonl"]),
)
def test_any_manifest_gives_rows_or_a_reason(tmp_path_factory, data, start, ending):
    (path := tmp_path_factory.getbasetemp() / f"any.{ending}").write_bytes(start + data)
    try:
        assert all(isinstance(row, dict | str) for row in tables.rows(str(path)))
    except JobError as error:
        assert path.name in str(error)


@given(
    st.lists(st.text(min_size=1), min_size=1, unique=True),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.binary(max_size=9),
)
def test_a_batchs_requests_are_found_again_and_a_faulty_line_is_named(tmp_path_factory, names, ending, rubbish):
    text = "".join(json.dumps({"custom_id": name, "body": {}}, ensure_ascii=False) + ending for name in names)
    (path := tmp_path_factory.getbasetemp() / "batch.jsonl").write_bytes(text.encode("utf-8-sig"))
    spans, faults = check_input(path, "/v1/ocr", 10_000)
    assert ([read_request(path, span)["custom_id"] for span in spans], faults) == (names, [])
    path.write_bytes(text.encode() + b"?" + rubbish)
    assert check_input(path, "/v1/ocr", 10_000)[1][0]["line"] == text.count("\n") + 1


@given(st.lists(st.text("aA./\\\0é", max_size=12)))
def test_output_names_stay_inside_their_folder_and_apart(wanted):
    names = UniqueNames()
    given_names = [names.assign(Item(str(n), name=name)) for n, name in enumerate(wanted)]
    assert len({name.casefold() for name in given_names}) == len(wanted)
    assert not any({"..", "/"} & set(PurePosixPath(name).parts) or "\0" in name for name in given_names)
