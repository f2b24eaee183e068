"""A job whose work depends on a manifest's columns, and on any number of files in each row."""

import json
from collections import Counter
from dataclasses import dataclass

import pytest

from cluster.pools import Pool
from deployments.topology import DeploymentSpec
from graphs.jobs.budget import actors_within_budget
from triptych.documents.no_model import NoModel
from triptych.errors import JobError
from triptych.jobs.inputs import Inputs
from triptych.jobs.items import read_file
from triptych.jobs.job import Job
from triptych.settings import Limits


@dataclass(frozen=True)
class Compare(Job):
    name = "compare"
    suffixes = None
    columns = {}
    steps = None
    used_columns = ("max_words",)
    required_columns = ("left",)

    files: tuple = ("left", "right")

    @property
    def file_columns(self):
        return self.files


def found(path, text=None, **options):
    if text is not None:
        path.write_text(text)
    return list(Inputs(Compare(NoModel(), Limits(), None, **options), "/out", 1000).items([str(path)]))


async def test_work_is_equal_if_its_used_columns_and_files_are(tmp_path):
    for name in ("a.wav", "b"):
        (tmp_path / name).write_text(name)
    text = "ID,Left,right,Max Words\n007,a.wav,b,5\n008,a.wav,b,5\n009,a.wav,b,6\n010,a.wav,,5\n011,,,5\n"
    items = found(tmp_path / "m.csv", text)
    assert list(Counter((item.source, item.version) for item in items).values()) == [2, 1, 1, 1]
    first = items[0]
    assert first.cells == {"ID": "007", "Left": "a.wav", "right": "b", "Max Words": "5"}
    assert first.columns == {"max_words": "5"}
    assert [await read_file(first, location, Limits()) for location in first.files.values()] == [b"a.wav", b"b"]
    assert (items[4].source, items[4].files, items[4].fault) == ("", {}, None)

    (tmp_path / "b").write_text("changed")
    changed = [old.version != new.version for old, new in zip(items, found(tmp_path / "m.csv"), strict=True)]
    assert changed == [True, True, True, False, False]


def test_json_keeps_its_types_and_may_leave_a_column_out_of_the_first_rows(tmp_path):
    rows = [{"left": ["a", "https://example.org/b"]}, {"left": "data:,hi", "max_words": 3}, {"left": 7}]
    listed, held, wrong = found(tmp_path / "m.jsonl", "\n".join(map(json.dumps, rows)))
    assert (listed.files, listed.columns) == ({"left": [f"{tmp_path}/a", rows[0]["left"][1]]}, {"max_words": None})
    assert (held.files, held.columns, held.cells) == ({"left": "data:,hi"}, {"max_words": 3}, {"max_words": 3})
    assert wrong.fault == "'7' is not a path or a URL."


def test_plain_files_and_the_usual_columns_go_to_the_first_file_column(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.xyz").touch()
    expected = [{"left": f"{tmp_path}/in/a.xyz"}]
    assert [item.files for item in found(tmp_path / "in")] == expected
    assert [item.files for item in found(tmp_path / "m.csv", "path\nin/a.xyz\n", files=("left",))] == expected
    with pytest.raises(JobError, match="needs a column named left, and has: right"):
        found(tmp_path / "m.csv", "right\nin/a.xyz\n")
    with pytest.raises(JobError, match="takes no files"):
        found(tmp_path / "in", files=())


def test_a_pools_actors_fit_its_budget_together():
    specs = [
        DeploymentSpec("encoder", 0, 8, "m", ("encoder",), "big", 0.5),
        DeploymentSpec("decoder", 1, 8, "m", ("decoder",), "big", 1),
        DeploymentSpec("on-cpu", 1, 5, "m", ("layout",), None, 0),
    ]
    assert actors_within_budget(specs, {"big": Pool(gpus=4)}) == {"encoder": 2, "decoder": 3, "on-cpu": 5}
    with pytest.raises(JobError, match="do not fit the 1 of 'big'"):
        actors_within_budget(specs, {"big": Pool(gpus=1)})
