"""Every input row gives an output row, with its own columns and its number, and equal work is done once."""

import csv
import json
import shutil
from dataclasses import replace
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs import CAPTION, PARSE, finish, listed
from tests.released.folders import PLACEHOLDER, replace_paths, set_times
from triptych.documents.job_files import DocumentWriter
from triptych.errors import JobError
from triptych.jobs.exports import export
from triptych.jobs.folder import JobFolder
from triptych.jobs.templates import fill


@pytest.fixture
def root(tmp_path):
    for name in ("a.png", "b.png", "c.png"):
        (tmp_path / name).write_text(name)
    return tmp_path


def run(root, name, text=None, job=CAPTION):
    """Returns the items that had to be done. Each caption is its item's name and prompt."""
    if text is not None:
        (root / name).write_text(text)
    return finish(*listed(root / "out", root / name, job=job), lambda item: [{"caption": f"{item.name} {item.prompt}"}])


def table(root, *columns):
    rows = pq.read_table(root / "out/data").sort_by("row").select(columns).to_pylist()
    return [tuple(row.values()) for row in rows]


def test_each_row_keeps_its_cells_as_typed_and_equal_work_is_done_once(root):
    text = "SKU,path,Price,caption,,\n007,a.png,1.50,old,,\n008,b.png,=1+1,,,\n\n009,a.png,-2,,,\n010,,,,,\n"
    assert [item.name for item in run(root, "m.csv", text)] == ["a.png", "b.png", "m/3"]
    assert table(root, "row", "SKU", "path", "Price", "caption_input", "caption") == [
        (0, "007", "a.png", "1.50", "old", "a.png None"),
        (1, "008", "b.png", "=1+1", "", "b.png None"),
        (2, "009", "a.png", "-2", "", "a.png None"),
        (3, "010", "", "", "", None),
    ]
    assert pq.read_table(root / "out/data").column_names[-4:] == ["SKU", "path", "Price", "caption_input"]
    parts = {path: path.stat().st_mtime_ns for path in (root / "out/data").iterdir()}
    assert run(root, "m.csv") == []
    assert {path: path.stat().st_mtime_ns for path in (root / "out/data").iterdir()} == parts

    export(listed(root / "out", root / "m.csv")[0], "csv")
    assert [(row["row"], row["SKU"], row["Price"]) for row in csv.DictReader((root / "out/metadata.csv").open())] == [
        ("0", "007", "1.50"),
        ("2", "009", "-2"),
        ("1", "008", "'=1+1"),
    ]


def test_an_edited_manifest_gets_its_new_numbers_and_cells_with_no_work_redone(root):
    run(root, "m.csv", "id,path\n1,a.png\n2,b.png\n3,a.png\n4,c.png\n")
    assert run(root, "m.csv", "id,path,tag\n2,b.png,x\n5,b.png,y\n1,a.png,z\n") == []
    assert table(root, "row", "id", "tag", "caption") == [
        (0, "2", "x", "b.png None"),
        (1, "5", "y", "b.png None"),
        (2, "1", "z", "a.png None"),
        (None, "4", None, "c.png None"),
    ]
    assert json.loads((root / "out/job.json").read_text())["counts"] == {"rows": 4, "ok": 4, "failed": 0}
    assert run(root, "m.csv", "id,path\n9,c.png\n") == []
    assert table(root, "row", "id")[0] == (0, "9")


@pytest.mark.parametrize("writes_before_the_kill", range(5))
def test_a_kill_while_rows_are_renumbered_loses_and_repeats_nothing(root, monkeypatch, writes_before_the_kill):
    monkeypatch.setattr("triptych.jobs.folder._PART_ROWS", 2)
    run(root, "m.csv", "path\na.png\nb.png\nc.png\n")
    writes = iter(range(writes_before_the_kill))
    write = JobFolder.write

    def write_or_die(folder, *arguments):
        if next(writes, None) is None:
            raise KeyboardInterrupt
        write(folder, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(JobFolder, "write", write_or_die)
        run(root, "m.csv", "path,id\nc.png,0\nc.png,1\nb.png,2\na.png,3\n")
    assert run(root, "m.csv") == []
    assert table(root, "row", "id", "name") == [(n, str(n), f"{name}.png") for n, name in enumerate("ccba")]


def test_json_and_parquet_keep_their_types_and_a_column_of_mixed_types_is_text(root):
    first = {"path": "a.png", "id": 2**60, "mixed": 7, "tags": [], "size": 1, "odd": {}}
    last = {"path": "a.png", "id": 1, "mixed": "seven", "tags": ["x"], "size": 1.5, "late": True, "odd": {}}
    run(root, "m.jsonl", "\n".join(map(json.dumps, [first] * 1500 + [last])))
    assert table(root, "id", "mixed", "tags", "size", "late", "odd")[-2:] == [
        (2**60, "7", [], 1, None, "{}"),
        (1, "seven", ["x"], 1.5, True, "{}"),
    ]

    typed = {"day": [date(2026, 1, 2)], "price": [Decimal("1.50")], "small": pa.array([3], pa.int8())}
    pq.write_table(pa.table({"image": [{"bytes": b"x", "path": "x.png"}], "id": ["A-1"], **typed}), root / "m.parquet")
    run(root, "m.parquet")
    (schema,) = {pq.read_schema(part) for part in (root / "out/data").iterdir()}
    assert (schema.field("small").type, "image" in schema.names) == (pa.int8(), False)
    assert {("A-1", date(2026, 1, 2), Decimal("1.50")), (str(2**60), None, None)} < {*table(root, "id", "day", "price")}


def test_a_template_takes_only_columns_and_a_cell_stays_text(root):
    prompt = 'Is it {Colour}? Say {"is": {size}}, {{Colour}}, {other}, {} or {0!r}'
    job = replace(CAPTION, prompt=prompt)
    text = "id,path,colour,size,prompt\n1,a.png,{size},2,\n2,a.png,{size},2,\n3,a.png,red,,\n4,a.png,x,y,Own {size}\n"
    assert [item.prompt or fill(prompt, item.columns) for item in run(root, "m.csv", text, job)] == [
        'Is it {size}? Say {"is": 2}, {{Colour}}, {other}, {} or {0!r}',
        'Is it red? Say {"is": }, {{Colour}}, {other}, {} or {0!r}',
        "Own {size}",
    ]
    (redone,) = run(root, "m.csv", text.replace("red", "blue").replace("x,y", "z,z"), job)
    assert (redone.columns["Colour"], table(root, "row")) == ("blue", [(0,), (1,), (2,), (3,)])


def test_rows_may_have_only_text_but_a_misnamed_column_of_files_is_refused(root):
    done = run(root, "m.csv", "id,path,prompt\n1,,Hello\n2,a.png,Hello\n3,,Hello\n")
    assert [item.source for item in done] == ["", str(root / "a.png")]
    assert [item.prompt for item in run(root, "m.csv", "id,prompt\n0,First\n1,Hello\n")] == ["First"]
    assert table(root, "row", "id", "prompt") == [(0, "0", "First"), (1, "1", "Hello"), (None, "2", "Hello")]
    with pytest.raises(JobError, match="has files in the column link"):
        run(root, "other.csv", "link,prompt\na.png,What is it?\n")


def test_a_document_that_two_rows_name_has_its_pages_for_each_and_one_markdown(root):
    def pages(*numbers):
        return lambda item: [{"page": n, "pages": 2, "markdown": f"page {n}"} for n in numbers]

    (root / "m.csv").write_text("id,path\n1,a.png\n")
    finish(*listed(root / "out", root / "m.csv", job=PARSE), pages(1))
    (root / "m.csv").write_text("id,path\n1,a.png\n2,a.png\n")
    folder, listing = listed(root / "out", root / "m.csv", job=PARSE)
    assert [item.done_pages for item in finish(folder, listing, pages(0, 0))] == [{1}]
    assert sorted(table(root, "id", "page")) == [("1", 0), ("1", 1), ("2", 0), ("2", 1)]
    DocumentWriter(folder)
    assert [path.read_text() for path in (root / "out/markdown").iterdir()] == ["page 0\n\npage 1\n"]


def test_a_folder_of_format_1_gets_row_numbers_and_cells_and_keeps_its_results(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "released/0.1.0", tmp_path / "release")
    replace_paths(root, PLACEHOLDER, str(root))
    set_times(root)
    output = root / "jobs/caption"
    before = pq.read_table(output / "data")
    _, listing = listed(output, root / "inputs/list.csv")
    after = pq.read_table(output / "data")
    order = [("source", "ascending"), ("version", "ascending")]
    assert after.select(before.column_names).sort_by(order) == before.sort_by(order)
    assert (after["row"].drop_null().to_pylist(), after["path"].drop_null().to_pylist()) == ([0], ["photos/green.png"])
    assert [Path(item.source).name for item in listing.remaining()] == ["blue.png"]
    assert json.loads((output / "job.json").read_text())["format_version"] == 2
