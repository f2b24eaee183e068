"""Each item's own name for its output files: inside their folder, and apart from every other's."""

import hashlib
import posixpath
import re
import unicodedata

from triptych.jobs.items import Item

# File systems take 255 bytes for a name.
_MOST_BYTES, _MOST_DEPTH = 200, 12


class UniqueNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def reserve(self, name: str) -> None:
        self._taken.add(_folded(name))

    def assign(self, item: Item) -> str:
        """Its own name if that is free, and otherwise with a mark before the suffix."""
        parts = [_safe(part) for part in item.name.split("/") if part.strip(". ")][-_MOST_DEPTH:]
        # A folder must not take the name of another item's file.
        parts[:-1] = [re.sub(r"(?i)\.(md|txt)$", r"_\1", part) for part in parts[:-1]]
        name, salt = "/".join(parts) or "item", f"{item.source}{item.prompt}"
        stem, ending = posixpath.splitext(name)
        while _folded(name) in self._taken:
            salt = hashlib.sha256(salt.encode(errors="replace")).hexdigest()
            name = f"{stem}-{salt[:8]}{ending}"
        self.reserve(name)
        return name


def with_suffix(name: str, ending: str) -> str:
    return posixpath.splitext(name)[0] + ending


def _safe(part: str) -> str:
    return re.sub(r"[\x00-\x1f\\]|^\.", "_", part).encode(errors="replace")[-_MOST_BYTES:].decode(errors="ignore")


def _folded(name: str) -> str:
    """Some file systems ignore case and the form of accents."""
    return unicodedata.normalize("NFC", with_suffix(name, "")).casefold()
