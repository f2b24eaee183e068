"""What a job declares. The Ray Data pipeline and the output folder are built from this alone."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, ClassVar

import pyarrow as pa

from triptych.graph.kind import ModelKind, StageGroup, TaskContext
from triptych.jobs.items import Item
from triptych.jobs.names import with_suffix
from triptych.jobs.work import Work
from triptych.settings import Limits

Step = Callable[[TaskContext, Work], Awaitable[Work]]
Row = dict[str, Any]
# Opens a new file in the output folder, by its path there. It replaces the old one, whole, when its block ends.
CreateFile = Callable[[str], AbstractContextManager[BinaryIO]]
# A result's field with the bytes of a file, if `text_files` names it as its column. The driver writes the file just
# before it commits the row, and stores its path in the column `file_name`, in place of the bytes.
FILE_BYTES = "_file_bytes"


@dataclass(frozen=True)
class TextFiles:
    """Where the text in a result's `column`, or what is derived from it, is written, as one file for each input."""

    column: str
    folder: str
    suffix: str

    def path(self, name: str) -> str:
        return f"{self.folder}/{with_suffix(name, self.suffix)}"


@dataclass(frozen=True)
class Job(ABC):
    """A subclass is a kind of job, and an instance is one run of it, with its model and its options.

    A row goes through `preprocess` on a CPU worker, and then through one step for each of the model's stages. A step's
    context reaches only the stages of the actor that runs it. Each step replaces the row's payload, which is copied to
    the next actor, so it should keep only what later steps need.
    """

    # A verb. It is stored in job.json, and messages use it, as in "has nothing to caption".
    name: ClassVar[str]
    # The files that the job takes from a folder or a shard. With None, it takes files of any suffix.
    suffixes: ClassVar[Set[str] | None]
    # Those of `suffixes` that an earlier release did not take. Such a file gives way to another with the same name.
    later_suffixes: ClassVar[Set[str]] = frozenset()
    # The result's columns, after `status` and `error`, and the values that a failed row has in them.
    columns: ClassVar[Mapping[str, pa.DataType]]
    # Those of `columns` that an earlier release did not store. Its rows get null in them.
    later_columns: ClassVar[Set[str]] = frozenset()
    failed_values: ClassVar[Mapping[str, Any]] = {}
    text_files: ClassVar[TextFiles] = TextFiles("text", "txt", ".txt")
    # Further files for each input. One whose suffix ends in a slash is a folder of files.
    other_files: ClassVar[tuple[TextFiles, ...]] = ()
    # A manifest's `prompt` column is stored with the row, and a row whose prompt has changed is redone.
    takes_prompts: ClassVar[bool] = False
    # Each input is a document, and becomes a row for each page. `columns` must then have `page` and `pages`.
    has_pages: ClassVar[bool] = False
    # For each of `settings` that an earlier release did not store, the value that it ran with.
    former_settings: ClassVar[Mapping[str, Any]] = {}
    # The formats that `export` writes, as the command's --export names them.
    export_formats: ClassVar[Sequence[str]] = ()

    kind: ModelKind
    limits: Limits
    adapter: str | None

    @property
    def used_columns(self) -> Sequence[str]:
        """The manifest's columns that the work depends on, other than `file_columns`. They become `Item.columns`.

        Rows that agree in these and in their files are done once, and a row in which one has changed is redone. A
        header matches a name whatever its letter case, and with spaces for underscores.
        """
        return ()

    @property
    def file_columns(self) -> Sequence[str] | None:
        """The manifest's columns that name files, which become `Item.files`. A path is relative to the manifest.

        With None, a row has one file, in a column with one of the usual names, such as `path` or `url`. A job whose
        one file column is required also looks there, if the manifest lacks that column. An input that is itself a
        file, or is in a folder or a shard, goes to the first column. A row's first file is its `source`. A row is
        redone if any of its files has changed.
        """
        return None

    @property
    def required_columns(self) -> Sequence[str]:
        """Those of `used_columns` and `file_columns` without which an input is refused before the job starts."""
        return ()

    def check_item(self, item: Item) -> None:  # noqa: B027 (a job need not have a check)
        """Raises `JobError` for an input that shows the whole command to be a mistake, before the job starts."""

    def download(self) -> None:
        """Fetches the weights once, in the command's process, before any actor starts."""
        if self.kind.model.checkpoint.on_hub:
            self.kind.download()

    def export(self, file_format: str, rows: Iterator[Row], create: CreateFile) -> None:
        """Writes one of `export_formats`, after the job's last row, as in `with create("results.csv") as file:`.

        `rows` are all of the folder's rows, failed ones too, with every stored column, in their manifests' order. There
        may be millions, so write each as it comes.
        """
        raise NotImplementedError

    async def check(self, context: TaskContext) -> None:  # noqa: B027 (a job need not have a check)
        """Raises `BadRequest` for options that would fail every row. Each CPU worker calls it as it starts."""

    async def preprocess(self, context: TaskContext, work: Work, data: bytes) -> Work:
        """The step of the `media` stage. `work.payload` is the input's `Item`, and `data` is its content."""
        return replace(work, payload=data)

    @property
    @abstractmethod
    def steps(self) -> Mapping[str, Step]:
        """A step for each of the model's stages, by the stage's name. The last one returns `work.finished(...)`."""

    def calls_media(self, group: StageGroup) -> bool:
        """Whether this group's steps call the `media` stage too. Its actor then also loads the processor."""
        return False

    @property
    def mostly_media(self) -> bool:
        """Whether most rows are likely to be finished by `preprocess`. That step then gets more of the CPUs."""
        return False

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that the results depend on. An output folder that holds rows refuses other settings."""
        return model_settings(self.kind, self.adapter)

    def input_schema(self) -> pa.Schema:
        """The stored columns that are copied from the fields of a row's `Item`."""
        names = ["source", "version", "name", "origin"]
        if self.takes_prompts:
            names.append("prompt")
        return pa.schema(dict.fromkeys(names, pa.string()))

    def result_schema(self) -> pa.Schema:
        """A job whose columns depend on its options overrides this, and keeps `status` and `error`."""
        return pa.schema({"status": pa.string(), "error": pa.string(), **self.columns})


def model_settings(kind: ModelKind, adapter: str | None) -> dict[str, Any]:
    """What a model's answers depend on."""
    model = kind.model
    template = model.settings.chat_template
    return {
        "model": model.checkpoint.source,
        "revision": model.checkpoint.revision,
        "adapter": model.adapters[adapter].checkpoint.revision if adapter else None,
        "weights": model.settings.weights,
        "dtype": [model.settings.dtype_of(stage) for group in kind.groups for stage in group.stages],
        "quantization": model.settings.decoder.quantization,
        "encoder.quantization": model.settings.encoder.quantization,
        "kv_cache_dtype": "fp8" if model.settings.decoder.kv_cache_dtype == "fp8" else None,
        "chat_template": template and f"sha256:{hashlib.sha256(template.encode()).hexdigest()[:16]}",
        "min_pixels": model.settings.min_pixels,
        "max_pixels": model.settings.max_pixels,
        "jpeg_decoding": "reduced" if model.settings.jpeg_decoding == "reduced" else None,
    }
