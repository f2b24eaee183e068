"""Resolves a model's `source` to a pinned revision and a local folder."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    FileMetadataError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from triptych.errors import HubUnavailable, LoadError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "*.ttf"]
WEIGHT_FILES = [
    "model.safetensors",
    "model-*.safetensors",
    "model.safetensors-*.safetensors",
    "adapter_model.safetensors",
]
# A checkpoint's own code, and the vocabularies that it may read.
_CODE_FILES = ["*.py", "*.model", "*.tiktoken", "*.txt"]
_UNREACHABLE = "cannot be reached. Check the network and HF_HUB_OFFLINE, or copy the model here and give its folder"


@dataclass(frozen=True)
class Checkpoint:
    """`revision` is a hub commit, or a digest of a folder's listing. `config` is the content of `config_file`."""

    source: str
    on_hub: bool
    revision: str
    config: dict[str, Any]
    config_file: str = "config.json"
    # Whether its code is fetched too, which only `trust_remote_code` asks for.
    with_code: bool = False
    # Further small files that its kind reads.
    extra_files: tuple[str, ...] = ()

    def folder(self, *, weights: bool = False) -> Path:
        """The files on this machine, downloaded if they are missing."""
        if not self.on_hub:
            return Path(self.source)
        patterns = SMALL_FILES + (WEIGHT_FILES if weights else []) + (_CODE_FILES if self.with_code else [])
        patterns += self.extra_files
        download = partial(
            snapshot_download, self.source, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
        return self.snapshot(download, partial(self._looks_complete, weights=weights))

    def snapshot(self, download: Callable[[], Any], looks_complete: Callable[[Path], bool]) -> Path:
        """The folder that `download` returns, unless the hub has left it incomplete.

        When the hub fails to list a repository, its client checks the cached snapshot against a cached listing. If it
        has no listing, it returns the snapshot unchecked. That may hold only the config, or it may be a whole model
        that transformers fetched file by file, which `looks_complete` tells apart.
        """
        with _detecting_outage(self.source):
            folder = Path(download())
            if is_offline_mode() or self._cached_listing() is not None or looks_complete(folder):
                return folder
            # This raises the error that the client hid, unless the hub has come back.
            HfApi().list_repo_files(self.source, revision=self.revision)
            folder = Path(download())
        if self._cached_listing() is None and not looks_complete(folder):
            raise HubUnavailable(f"the Hugging Face Hub has supplied only a part of '{self.source}'")
        return folder

    def file(self, name: str) -> Path:
        """One file, which may be in a subfolder."""
        if not self.on_hub:
            return Path(self.source, name)
        listing = self._cached_listing()
        if listing is not None and name not in listing:
            raise FileNotFoundError(f"'{self.source}' has no {name}")
        with _detecting_outage(self.source):
            return Path(hf_hub_download(self.source, name, revision=self.revision))

    def file_sizes(self) -> dict[str, int]:
        """The size of each file in the top folder. It is empty if the hub has never listed them to this machine."""
        folder = self.folder()
        if not self.on_hub:
            return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        try:
            files = get_cached_repo_tree(self.source, revision=self.revision)
        except CachedRepoTreeNotFoundError:
            return {}
        return {file.path: file.size for file in files if "/" not in file.path}

    def _cached_listing(self) -> set[str] | None:
        try:
            return {file.path for file in get_cached_repo_tree(self.source, revision=self.revision)}
        except CachedRepoTreeNotFoundError:
            return None

    def _looks_complete(self, folder: Path, weights: bool) -> bool:
        names = {file.name for file in folder.iterdir()}
        if "peft_type" in self.config:
            return "adapter_model.safetensors" in names
        if "tokenizer_config.json" not in names or not names & {"tokenizer.json", "tokenizer.model", "merges.txt"}:
            return False
        if "vision_config" in self.config and not names & {"preprocessor_config.json", "processor_config.json"}:
            return False
        if not weights or "model.safetensors" in names:
            return True
        index = folder / "model.safetensors.index.json"
        return index.exists() and names.issuperset(read_json(index)["weight_map"].values())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error


def resolve(
    source: str, revision: str | None = None, config_file: str = "config.json", patient: bool = True
) -> Checkpoint:
    """Pin `source`, so that replicas which start days apart load the same files.

    The hub's client tries an unreachable hub again for half a minute. Without `patient`, the cache is read at once.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / config_file).exists():
            raise LoadError(f"{folder} has no {config_file}. Give the folder that holds it, beside the safetensors")
        listing = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in folder.iterdir() if f.is_file())
        digest = hashlib.sha256(repr(listing).encode()).hexdigest()
        return Checkpoint(str(folder.resolve()), False, digest, read_json(folder / config_file), config_file)
    try:
        with _detecting_outage(source):
            config = _download_config(source, config_file, revision, patient)
    except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise LoadError(f"'{source}' is not a folder, and the Hugging Face Hub {_why_not(error)}") from error
    return Checkpoint(source, True, config.parent.name, read_json(config), config_file)


def is_hub_outage(error: BaseException) -> bool:
    """Whether the hub is behind this error, which callers may have wrapped in errors of their own."""
    return any(isinstance(cause, HubUnavailable) for cause in _causes(error))


def _download_config(source: str, name: str, revision: str | None, patient: bool) -> Path:
    try:
        if not patient:
            get_hf_file_metadata(hf_hub_url(source, name, revision=revision))
    except (RemoteEntryNotFoundError, RevisionNotFoundError):
        raise
    except (HTTPError, OfflineModeIsEnabled) as error:
        if isinstance(cached := try_to_load_from_cache(source, name, revision=revision), str):
            return Path(cached)
        raise LocalEntryNotFoundError(f"{name} is not in the cache") from error
    return Path(hf_hub_download(source, name, revision=revision))


@contextmanager
def _detecting_outage(source: str) -> Iterator[None]:
    """Turns the errors that waiting can cure into `HubUnavailable`. With HF_HUB_OFFLINE there are none."""
    try:
        yield
    except (HTTPError, OSError) as error:
        cause = next((cause for cause in _causes(error) if isinstance(cause, HTTPError | FileMetadataError)), None)
        if cause is None:
            raise
        if not isinstance(cause, HfHubHTTPError):
            raise HubUnavailable(f"'{source}' is not fully cached, and the Hugging Face Hub {_UNREACHABLE}") from error
        status = cause.response.status_code
        if status not in (408, 429) and status < 500:
            raise
        reason = "is rate limiting this client (429)" if status == 429 else f"is unavailable ({status})"
        raise HubUnavailable(f"'{source}' is not fully cached, and the Hugging Face Hub {reason}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _why_not(error: Exception) -> str:
    refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(error, HFValidationError):
        return "has no such names. Give a folder that exists, or an id such as owner/model"
    if isinstance(refusal, HfHubHTTPError):
        return (
            f"did not supply it ({refusal.response.status_code}, {type(refusal).__name__}). Check the name and the "
            "revision. For a private or gated model, accept its terms and set HF_TOKEN"
        )
    return _UNREACHABLE
