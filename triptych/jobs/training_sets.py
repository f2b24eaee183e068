"""Exports that hold the media too: a folder for Hugging Face's `datasets`, and WebDataset shards."""

import asyncio
import hashlib
import io
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, groupby, islice

from triptych.errors import BadRequest
from triptych.jobs import storage
from triptych.jobs.folder import JobFolder
from triptych.jobs.inputs import with_contents
from triptych.jobs.items import VIDEO_SUFFIXES, Item, is_embedded_in, read_item, suffix
from triptych.jobs.job import Row
from triptych.jobs.samples import Samples, json_line
from triptych.jobs.scratch import ScratchMap
from triptych.media.images import decode_image, open_image
from triptych.settings import Limits

Problems = list[tuple[str, str]]

# Pillow reads these without a plugin. Any other image is converted to PNG.
_PLAIN_FORMATS = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png", "WEBP": ".webp"}
_SHARD_SAMPLES = 10_000
_SHARD_BYTES = 2**30
_ROWS_PER_PASS = 16_384
_CONCURRENT_READS = 8


@dataclass(frozen=True)
class _Sample:
    """`suffix` and `data` are the media file's, and are empty for a row that has none."""

    row: Row
    suffix: str
    data: bytes

    @property
    def series(self) -> str:
        if not self.suffix:
            return "texts"
        return "videos" if self.suffix in VIDEO_SUFFIXES else "images"


def write_imagefolder(folder: JobFolder, samples: Samples) -> Problems:
    """Files are named by a digest, because `datasets` would take a word such as "test" in a name for a split."""
    problems: Problems = []
    written = ScratchMap[None]([("imagefolder/metadata.jsonl", None)])
    with folder.create("imagefolder/metadata.jsonl") as metadata:

        def images() -> Iterator[tuple[str, bytes]]:
            for sample in _read(folder, samples, problems):
                if sample.series != "images":
                    problems.append((sample.row["source"] or sample.row["name"], "an imagefolder holds only images"))
                    continue
                digest = hashlib.sha256(sample.data).hexdigest()
                name = f"{digest[:2]}/{digest[:24]}{sample.suffix}"
                metadata.write(json_line({"file_name": name} | samples.fields(sample.row)))
                if f"imagefolder/{name}" not in written:
                    written[f"imagefolder/{name}"] = None
                    yield f"imagefolder/{name}", sample.data

        folder.write_many(images(), durable=False)
    _delete_others(folder, "imagefolder", written)
    return problems


def write_webdataset(folder: JobFolder, samples: Samples) -> Problems:
    """`datasets` wants the same fields in every sample. So each series has its own shards, and one suffix."""
    problems: Problems = []
    written = ScratchMap[None]()
    keys = count()
    numbers = {"images": count(), "videos": count(), "texts": count()}
    suffixes: dict[str, str] = {}
    for series, group in groupby(_read(folder, samples, problems), lambda sample: sample.series):
        for first in group:
            name = f"webdataset/{series}-{next(numbers[series]):06}.tar"
            written[name] = None
            media_suffix = suffixes.setdefault(series, first.suffix)
            with folder.create(name) as file, tarfile.open(fileobj=file, mode="w") as shard:
                for sample in islice(chain([first], group), _SHARD_SAMPLES):
                    fields = samples.fields(sample.row)
                    members = {media_suffix: sample.data} if media_suffix else {}
                    members[".txt"] = fields.pop("text").encode()
                    members[".json"] = json_line({"source": sample.row["source"]} | fields)
                    _add_members(shard, f"{next(keys):09}", members)
                    if file.tell() > _SHARD_BYTES:
                        break
    _delete_others(folder, "webdataset", written)
    return problems


WRITERS = {"imagefolder": write_imagefolder, "webdataset": write_webdataset}


def _add_members(shard: tarfile.TarFile, key: str, members: dict[str, bytes]) -> None:
    for ending, data in members.items():
        member = tarfile.TarInfo(key + ending)
        member.size = len(data)
        shard.addfile(member, io.BytesIO(data))


def _delete_others(folder: JobFolder, subfolder: str, written: ScratchMap[None]) -> None:
    for name in storage.files_under(f"{folder.uri}/{subfolder}"):
        if f"{subfolder}/{name}" not in written:
            folder.delete(f"{subfolder}/{name}")


def _read(folder: JobFolder, samples: Samples, problems: Problems) -> Iterator[_Sample]:
    """Reads each row's file again. A file that cannot be read is added to `problems`."""
    limits = folder.job.limits

    def container(row: Row) -> str:
        return row["origin"] if is_embedded_in(row["source"], row["origin"]) else ""

    def order(row: Row) -> str:
        """It keeps the rows of a series together, as far as their names tell, and then those of a container."""
        return f"{not row['source']:d}{suffix(row['name']) in VIDEO_SUFFIXES:d}{container(row)}"

    async def read_all(items: list[Item]) -> list[bytes | BaseException]:
        return await asyncio.gather(*(read_item(item, limits) for item in items), return_exceptions=True)

    for origin, group in groupby(samples.sorted_by(order), container):
        while rows := list(islice(group, _ROWS_PER_PASS)):
            listed = [Item(row["source"], origin=origin, is_embedded=bool(origin), row=n) for n, row in enumerate(rows)]
            items = with_contents(listed)
            while chunk := list(islice(items, _CONCURRENT_READS)):
                folder.renew_lock()
                for item, data in zip(chunk, asyncio.run(read_all(chunk)), strict=True):
                    try:
                        if isinstance(data, BaseException):
                            raise data
                        yield _as_sample(rows[item.row or 0], data, limits)
                    except BadRequest as error:
                        problems.append((item.source, error.message))


def _as_sample(row: Row, data: bytes, limits: Limits) -> _Sample:
    """The row succeeded, so a file that is no image is a video."""
    if not row["source"]:
        return _Sample(row, "", b"")
    try:
        image_format = open_image(data, limits.max_pixels).format
    except BadRequest:
        return _Sample(row, suffix(row["name"]) if suffix(row["name"]) in VIDEO_SUFFIXES else ".mp4", data)
    if image_format in _PLAIN_FORMATS:
        return _Sample(row, _PLAIN_FORMATS[image_format], data)
    converted = io.BytesIO()
    decode_image(data, limits.max_pixels).save(converted, "PNG")
    return _Sample(row, ".png", converted.getvalue())
