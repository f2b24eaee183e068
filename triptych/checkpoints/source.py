"""From a `source` to a pinned revision and a local folder. No code from a checkpoint is fetched or run."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from triptych.errors import LoadError

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "*.ttf"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "adapter_model.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    """`revision` is a hub commit, or a digest of a folder's listing. `config` is its config file."""

    source: str
    on_hub: bool
    revision: str
    config: dict[str, Any]

    def folder(self, *, weights: bool = False) -> Path:
        """The files on this machine, downloaded if they are missing."""
        if not self.on_hub:
            return Path(self.source)
        patterns = SMALL_FILES + (WEIGHT_FILES if weights else [])
        return Path(
            snapshot_download(self.source, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*")
        )

    def file(self, name: str) -> Path:
        """One file, which may be in a subfolder."""
        if not self.on_hub:
            return Path(self.source, name)
        return Path(hf_hub_download(self.source, name, revision=self.revision))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"cannot read {path}: {error}") from error


def resolve(
    source: str, revision: str | None = None, config_file: str = "config.json", patient: bool = True
) -> Checkpoint:
    """Pin `source`, so that replicas which start days apart load the same files.

    The hub's client tries an unreachable hub again for half a minute. Unless `patient`, only the cache is read then.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        if not (folder / config_file).exists():
            raise LoadError(f"{folder} has no {config_file}. Give the folder that holds it, beside the safetensors")
        listing = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in folder.iterdir() if f.is_file())
        digest = hashlib.sha256(repr(listing).encode()).hexdigest()
        return Checkpoint(str(folder.resolve()), False, digest, read_json(folder / config_file))
    offline = not (patient or _hub_answers(source, config_file, revision))
    try:
        config = Path(hf_hub_download(source, config_file, revision=revision, local_files_only=offline))
    except (HFValidationError, HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise LoadError(f"'{source}' is not a folder, and the Hugging Face Hub {_why_not(error)}") from error
    return Checkpoint(source, True, config.parent.name, read_json(config))


def _why_not(error: Exception) -> str:
    refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(error, HFValidationError):
        return "has no such names. Give a folder that exists, or an id such as owner/model"
    if isinstance(refusal, HfHubHTTPError):
        return (
            f"did not supply it ({refusal.response.status_code}, {type(refusal).__name__}). Check the name and the "
            "revision. For a private or gated model, accept its terms and set HF_TOKEN"
        )
    return "cannot be reached. Check the network and HF_HUB_OFFLINE, or copy the model here and give its folder"


def _hub_answers(source: str, name: str, revision: str | None) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(source, name, revision=revision))
    except Exception as error:  # The kinds for a lost connection are those of the client's HTTP library.
        return isinstance(error, HFValidationError | HfHubHTTPError)
    return True
