"""A caption job's output and exports load unchanged in Hugging Face's `datasets` and in `webdataset`."""

import tarfile

import pytest

from tests.clips import scenes, write
from tests.jobs import finish, listed
from tests.pictures import noise, saved
from triptych.jobs.exports import export

datasets = pytest.importorskip("datasets")
webdataset = pytest.importorskip("webdataset")

# The manifest is itself a Hugging Face metadata file, and its names suggest splits and clash with the exports' own.
MANIFEST = """file_name,id,text,prompt
test/a.1.png,007,old,
train/b.jpg,008,old,
test/a.1.png,009,old,
c.tiff,010,old,
clip.mp4,011,old,
,012,old,Hello
gone.png,013,old,
"""


@pytest.fixture
def folder(tmp_path):
    files = {"test/a.1.png": saved(noise(0)), "train/b.jpg": saved(noise(1), "JPEG"), "c.tiff": saved(noise(2), "TIFF")}
    for name, data in (files | {"clip.mp4": write(scenes(0, 4)), "m.csv": MANIFEST.encode()}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "d.png").write_bytes(saved(noise(3)))
    with tarfile.open(tmp_path / "in.tar", "w") as shard:
        shard.add(tmp_path / "d.png", "d.png")
    folder, listing = listed(tmp_path / "out", tmp_path / "m.csv")
    finish(folder, listing, captioned)
    return folder


def captioned(item):
    if item.version == "missing":
        return [{"status": "failed"}]
    return [{"caption": f"Of {item.name}", "finish_reason": "length" if item.name == "train/b.jpg" else "stop"}]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(*arguments, **options):
        (split,) = datasets.load_dataset(*arguments, cache_dir=str(tmp_path / "cache"), **options).values()
        return split

    return load


def test_the_rows_and_the_tables(folder, load):
    assert list(load("parquet", data_dir=f"{folder.uri}/data").sort("row")["id"]) == [f"{n:03}" for n in range(7, 14)]
    for file_format, builder in (("jsonl", "json"), ("csv", "csv")):
        export(folder, file_format)
        table = load(builder, data_files=f"{folder.uri}/metadata.{file_format}").sort("row")
        assert list(table["truncated"]) == [False, True, False, False, False, False]
        assert (table[0]["text"], table[0]["text_input"]) == ("Of test/a.1.png", "old")


def test_an_imagefolder(folder, load):
    assert [reason for _, reason in export(folder, "imagefolder")] == ["an imagefolder holds only images"] * 2
    rows = load("imagefolder", data_dir=f"{folder.uri}/imagefolder").sort("row")
    assert [(row["id"], row["truncated"]) for row in rows] == [(f"{n:03}", n == 8) for n in range(7, 11)]
    assert [rows[n]["image"].tobytes() for n in (0, 2, 3)] == [noise(n).tobytes() for n in (0, 0, 2)]


def test_shards(folder, load, tmp_path, monkeypatch):
    monkeypatch.setattr("triptych.jobs.training_sets._SHARD_SAMPLES", 3)
    shards = tmp_path / "out/webdataset"
    assert export(folder, "webdataset") == []
    names = ["images-000000.tar", "images-000001.tar", "texts-000000.tar", "videos-000000.tar"]
    assert sorted(path.name for path in shards.iterdir()) == names
    rows = load("webdataset", data_files=f"{shards}/images-*.tar")
    assert [(row["json"]["id"], row["json"]["truncated"]) for row in rows] == [
        (f"{n:03}", n == 8) for n in range(7, 11)
    ]
    assert {row["png"].size for row in rows} == {noise(0).size}

    folder, listing = listed(folder.uri, tmp_path / "in.tar")
    finish(folder, listing, captioned)
    (tmp_path / "c.tiff").unlink()
    assert export(folder, "webdataset", drop_truncated=True) == [(str(tmp_path / "c.tiff"), "there is no such file.")]
    files = sorted(map(str, shards.glob("images-*.tar")))
    samples = webdataset.WebDataset(files, shardshuffle=False).decode("pil").to_tuple("jpg;png;webp", "txt")
    expected = [(0, "Of test/a.1.png"), (0, "Of test/a.1.png"), (3, "Of d.png")]
    assert [(image.tobytes(), text) for image, text in samples] == [(noise(n).tobytes(), text) for n, text in expected]
    assert len(files) == 1
