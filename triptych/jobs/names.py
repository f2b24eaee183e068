"""Names for the items' output files, which are unique and cannot lead out of their folder."""

import hashlib
import posixpath
import re
import unicodedata

from triptych.jobs.items import Item
from triptych.jobs.scratch import ScratchMap

# File systems take 255 bytes for a name.
_MAX_BYTES = 200
_MAX_DEPTH = 12


class UniqueNames:
    def __init__(self) -> None:
        self._taken = ScratchMap[None]()

    def reserve(self, name: str) -> None:
        self._taken[_folded(name)] = None

    def assign(self, item: Item) -> str:
        """Returns the item's name, made safe. If that is taken, a digest is added before the suffix."""
        parts = [_safe(part) for part in item.name.split("/") if part.strip(". ")][-_MAX_DEPTH:]
        # A folder must not take the name of another item's file.
        parts[:-1] = [re.sub(r"(?i)\.(md|txt)$", r"_\1", part) for part in parts[:-1]]
        name = "/".join(parts) or "item"
        digest = f"{item.source}{item.prompt}{item.version if item.columns or item.files else ''}"
        stem, ending = posixpath.splitext(name)
        while _folded(name) in self._taken:
            digest = hashlib.sha256(digest.encode(errors="replace")).hexdigest()
            name = f"{stem}-{digest[:8]}{ending}"
        self.reserve(name)
        return name


def with_suffix(name: str, ending: str) -> str:
    return posixpath.splitext(name)[0] + ending


def _safe(part: str) -> str:
    return re.sub(r"[\x00-\x1f\\]|^\.", "_", part).encode(errors="replace")[-_MAX_BYTES:].decode(errors="ignore")


def _folded(name: str) -> str:
    """Some file systems ignore case and the form of accents."""
    return unicodedata.normalize("NFC", with_suffix(name, "")).casefold()
