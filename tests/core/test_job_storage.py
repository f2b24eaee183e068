"""Whose fault a storage error is, and what a job's output costs on S3."""

import errno
import io
import tarfile
import threading

import pyarrow
import pytest

from tests.jobs import CAPTION, PARSE
from tests.servers import s3_server
from triptych.documents.job_files import DocumentWriter
from triptych.errors import JobError
from triptych.jobs import storage
from triptych.jobs.exports import export
from triptych.jobs.folder import JobFolder
from triptych.jobs.inputs import Inputs, with_contents
from triptych.jobs.items import Item, read_item
from triptych.jobs.work import Work, run_step
from triptych.settings import Limits

DATA = bytes(range(250)) * 4


@pytest.fixture
def s3(monkeypatch):
    monkeypatch.setattr(storage, "_BACKOFF_SECONDS", (0, 0, 0), raising=False)
    with s3_server(monkeypatch) as server:
        server.put("a.jpg", DATA)
        yield server


async def outcome(uri):
    async def read(work):
        return work.finished(data=await read_item(work.payload, Limits()))

    fields = (await run_step("media", Work(uri, Item(uri)), read)).fields
    return fields.get("error") or fields["data"]


def listed(place):
    return list(Inputs(CAPTION, "/no/output", 10**6).items([place]))


async def test_a_503_that_passes_costs_nothing(s3):
    # The error's body is longer than this object, and then pyarrow's own retries do not happen.
    s3.put("small.jpg", b"abc")
    s3.fault = lambda *request: request[0] == "GET" and s3.requests.count(request) < 3 and (503, "SlowDown")
    assert await outcome(f"{s3.uri}/small.jpg") == b"abc"


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("HEAD", (403, "AccessDenied"), "ACCESS_DENIED.* Check the AWS credentials"),
        ("GET", (403, "AccessDenied"), "ACCESS_DENIED.* Check the AWS credentials"),
        ("HEAD", (400, "ExpiredToken"), "HTTP status 400"),
    ],
)
async def test_a_fault_of_s3_or_of_the_credentials_stops_the_job(s3, method, fault, cause):
    s3.fault = lambda *request: request == (method, "a.jpg") and fault
    with pytest.raises(JobError, match=f"^cannot read {s3.uri}/a.jpg: .*{cause}"):
        await outcome(f"{s3.uri}/a.jpg")


async def test_a_503_that_lasts_stops_the_job(s3):
    s3.put("small.jpg", b"abc")
    s3.fault = lambda *request: request == ("GET", "small.jpg") and (503, "SlowDown")
    with pytest.raises(JobError, match="cannot read"):
        await outcome(f"{s3.uri}/small.jpg")


async def test_a_fault_of_one_object_fails_its_row(s3):
    archived = 403, "InvalidObjectState", "The operation is not valid for the object's storage class"
    s3.fault = lambda *request: request == ("GET", "a.jpg") and archived
    for _ in range(20):
        # pyarrow's pool hands this memory out again, as it is.
        used = [pyarrow.allocate_buffer(len(DATA)) for _ in range(50)]
        for buffer in used:
            memoryview(buffer).cast("B")[:] = b"<" * len(DATA)
        del used, buffer
        assert "storage class" in await outcome(f"{s3.uri}/a.jpg")
    assert await outcome(f"{s3.uri}/none.jpg") == "media: there is no such file."
    assert "not a valid S3 bucket and key" in await outcome(f"{s3.uri}/{'x' * 1025}")


def test_a_denied_object_in_a_manifest_is_not_taken_for_a_missing_one(s3):
    s3.put("m.csv", b"path\na.jpg\n")
    assert listed(f"{s3.uri}/m.csv")[0].version.startswith(f"{len(DATA)}-")
    s3.fault = lambda method, key: key == "a.jpg" and (403, "AccessDenied")
    with pytest.raises(JobError, match="ACCESS_DENIED"):
        listed(f"{s3.uri}/m.csv")


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_a_shard_that_s3_withholds_is_not_taken_for_a_damaged_one(s3, suffix):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:" + suffix[4:]) as shard:
        member = tarfile.TarInfo("1.jpg")
        member.size = len(DATA)
        shard.addfile(member, io.BytesIO(DATA))
    s3.put(f"s.{suffix}", file.getvalue())
    s3.put(f"cut.{suffix}", file.getvalue()[: len(file.getvalue()) // 10])
    assert "cut off" in listed(f"{s3.uri}/cut.{suffix}")[-1].fault
    items = listed(f"{s3.uri}/s.{suffix}")
    assert [item.data for item in with_contents(items)] == [DATA]
    s3.fault = lambda method, key: method == "GET" and (403, "AccessDenied")
    with pytest.raises(JobError, match="cannot read"):
        list(with_contents(items))


async def test_a_disk_that_fails_stops_the_job(tmp_path, monkeypatch):
    class StaleMount:
        def get_file_info(self, path):
            raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(storage, "LocalFileSystem", StaleMount)
    with pytest.raises(JobError, match="Stale file handle"):
        await outcome(str(tmp_path / "a.jpg"))


@pytest.mark.parametrize(("task", "pattern"), [(CAPTION, "out/txt/{}.txt"), (PARSE, "out/markdown/{}.md")])
def test_output_files_are_written_concurrently_with_one_request_each(s3, task, pattern):
    keys = [pattern.format(n) for n in range(12)]
    rows = [
        {"source": f"/{n}.png", "name": f"{n}.png", "status": "ok", "page": 0, "pages": 1}
        | {"caption": f"text {n}", "markdown": f"text {n}"}
        for n in range(12)
    ]
    folder = JobFolder(f"{s3.uri}/out", task, {}, lambda: None)
    folder.commit(rows)
    together = threading.Barrier(len(keys), timeout=30)

    def wait_for_the_others(method, key):
        if key in keys and not together.broken:
            together.wait()

    s3.fault = wait_for_the_others
    if task is PARSE:
        DocumentWriter(folder)
    else:
        export(folder, "txt")
    assert not together.broken
    assert sorted(request for request in s3.requests if request[1] in keys) == sorted(("PUT", key) for key in keys)
    s3.fault = lambda method, key: None
    assert storage.read(f"{s3.uri}/{keys[7]}") == b"text 7\n"
