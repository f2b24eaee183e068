"""What a job finds in files, folders, globs, manifests and shards, as people save them."""

import base64
import io
import json
import tarfile
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs import CAPTION
from triptych.errors import JobError
from triptych.jobs.inputs import Inputs, with_contents

NAMES = ["a.jpg", "café photo.PNG", "deep/b, c.webp"]
PROMPTS = [None, None, 'Say "hi"; twice,\nplease']
CLEAN = 'path,prompt\na.jpg,\ncafé photo.PNG,\n"deep/b, c.webp","Say ""hi""; twice,\nplease"\n'
LINES = [json.dumps({"path": n} | ({"prompt": p} if p else {})) for n, p in zip(NAMES, PROMPTS, strict=True)]


@pytest.fixture
def folder(tmp_path):
    for name in [*NAMES, "notes.txt", "._a.jpg", ".cache/x.jpg", "out/y.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name.encode())
    return tmp_path


def found(folder, *places):
    return list(Inputs(CAPTION, str(folder / "out"), 1000).items([str(folder / place) for place in places]))


@pytest.mark.parametrize(
    ("place", "names"),
    [("", NAMES), ("*", NAMES[:2]), ("**/*.webp", NAMES[2:]), ("[!c]*.???", NAMES[:1]), ("notes.txt", ["notes.txt"])],
)
def test_files_folders_and_globs(folder, place, names):
    assert [(item.source, item.name) for item in found(folder, place)] == [(str(folder / n), n) for n in names]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", CLEAN),
        ("M.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("m.csv", "\n,\n" + CLEAN.replace("path,prompt", " Path , PROMPT ").replace("a.jpg,", " a.jpg ,\n\n,")),
        ("m.csv", "sep=;\n" + CLEAN.replace("path,", "File Name;").replace(",\n", ";\n", 2).replace('","', '";"')),
        ("m.tsv", CLEAN.replace("path,", "path\t").replace(",\n", "\n", 2).replace('","', '"\t"')),
        ("m.csv", unicodedata.normalize("NFD", CLEAN).replace("deep/", "deep\\").replace("a.jpg", "./a.jpg")),
        ("m.jsonl", "\n".join(LINES)),
        ("m.jsonl", "\ufeff" + "\r\n\r\n".join(LINES).replace("path", "Image") + "\r\n"),
        ("m.parquet", ""),
    ],
)
def test_a_manifest_saved_another_way_gives_the_same_items(folder, name, text):
    (folder / name).write_bytes(text.encode())
    if not text:
        pq.write_table(pa.table({"other": [1, 2, 3], "Path": NAMES, "prompt": PROMPTS}), folder / name)
    items = found(folder, name)
    assert [(item.source, item.name, item.prompt) for item in items] == [
        (str(folder / name), name, prompt) for name, prompt in zip(NAMES, PROMPTS, strict=True)
    ]
    assert not any(item.fault or item.version == "missing" for item in items)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("m.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("m.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("m.csv", b"My photos\n" + CLEAN.encode(), "title above its header: .My photos."),
        ("m.csv", b"path,Path\na,b", "two columns named path"),
        ("m.csv", b'path\n"a.jpg\nb.jpg\n', "unclosed quote"),
        ("m.csv", b"path\n", "has nothing to caption"),
        ("m.jsonl", b'[\n{"path": "a.jpg"}\n]', "line 1 is not a JSON object"),
        ("m.parquet", b"PAR1", "cannot read"),
    ],
)
def test_a_manifest_that_cannot_be_read_names_the_cause(folder, name, data, cause):
    (folder / name).write_bytes(data)
    with pytest.raises(JobError, match=cause):
        found(folder, name)


def test_a_bad_row_costs_only_itself(folder):
    (folder / "m.csv").write_text(
        "path,prompt,id\na.jpg,one, two, three\n,,lost\nnone.jpg\nhttps://example.org/x/y%20z.jpg\n"
    )
    extra, empty, absent, url = found(folder, "m.csv")
    assert ("line 2 has more cells" in extra.fault, "no path" in empty.fault) == (True, True)
    assert (absent.version, url.source, url.name) == ("missing", "https://example.org/x/y%20z.jpg", "y z.jpg")


def test_bytes_in_manifests_and_shards_are_read_only_when_wanted(folder):
    pq.write_table(
        pa.table({"image": [{"bytes": b"one", "path": None}, {"bytes": b"two", "path": "x"}]}), folder / "m.parquet"
    )
    rows = {"bytes": base64.b64encode(b"one").decode()}, {"url": "data:;base64,dHdv"}
    (folder / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with tarfile.open(folder / "s.tar.gz", "w:gz") as shard:
        for name, data in (("1.jpg", b"one"), ("1.txt", b"a label"), ("._2.png", b""), ("../2.png", b"two")):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            shard.addfile(member, io.BytesIO(data))
    for name in ("m.parquet", "m.jsonl", "s.tar.gz"):
        items = found(folder, name)
        assert [item.data for item in items] == [None, None]
        assert [item.data for item in with_contents(items)] == [b"one", b"two"]
        assert [item.source for item in with_contents(items[1:])] == [items[1].source]
    (folder / "s.tar").write_bytes(b"no tar")
    assert "damaged" in found(folder, "s.tar")[0].fault
    with pytest.raises(JobError, match="does not exist"):
        found(folder, "typo")


def test_odd_entries_cost_only_themselves(folder):
    (folder / "loop").symlink_to(".")
    (folder / "dangling.jpg").symlink_to("nowhere")
    (folder / "caf\udce9.jpg").touch()
    (folder / "m.jsonl").write_text('{"path": "a.jpg", "prompt": "\\ud83d"}')
    items = found(folder, "", "m.jsonl")
    assert [item.fault or item.version == "missing" for item in items].count(False) == len(NAMES) == len(items) - 3
    assert len(pa.array([item.source + (item.prompt or "") for item in items])) == 6
    for place, cause in (
        ("scan [2024-01].jpg", "cannot read"),
        ("out", "would mix"),
        ("out/metadata.csv", "would mix"),
    ):
        with pytest.raises(JobError, match=cause):
            found(folder, place)


@pytest.mark.parametrize(("length", "members"), [(10240, 4), (3072, 3), (3100, 3)])
def test_a_shard_that_is_cut_off_says_so(folder, length, members):
    with tarfile.open(folder / "s.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for name in ("1.jpg", "2.jpg", "1.jpg", "4.jpg"):
            shard.add(folder / "a.jpg", name)
    (folder / "s.tar").write_bytes((folder / "s.tar").read_bytes()[:length])
    items = found(folder, "s.tar")
    assert len({item.source for item in items if not item.fault}) == members
    assert ["cut off" in item.fault for item in items if item.fault] == [True] * (members < 4)
