"""Collections that grow with a job's inputs. They are kept in temporary files, so that its memory does not grow."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import TypeVar

V = TypeVar("V")


def scratch_database(owner: object, tables: str) -> sqlite3.Connection:
    """It lasts as long as `owner`. SQLite unlinks the file as it opens it, so even a kill leaves nothing behind."""
    database = sqlite3.connect("", check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -8192; {tables}")
    weakref.finalize(owner, database.close)
    return database


class ScratchMap(MutableMapping[str, V]):
    """It iterates in the order of its keys."""

    def __init__(self, entries: Iterable[tuple[str, V]] = ()) -> None:
        self._database = scratch_database(self, "CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB)")
        self.update(entries)

    def __getitem__(self, key: str) -> V:
        for (value,) in self._database.execute("SELECT value FROM entries WHERE key = ?", [_encoded(key)]):
            return pickle.loads(value)
        raise KeyError(key)

    def __setitem__(self, key: str, value: V) -> None:
        self._database.execute("REPLACE INTO entries VALUES (?, ?)", [_encoded(key), pickle.dumps(value)])

    def __delitem__(self, key: str) -> None:
        if not self._database.execute("DELETE FROM entries WHERE key = ?", [_encoded(key)]).rowcount:
            raise KeyError(key)

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM entries").fetchone()[0]

    def __iter__(self) -> Iterator[str]:
        return self.keys_with_prefix("")

    def keys_with_prefix(self, prefix: str) -> Iterator[str]:
        start = _encoded(prefix)
        # No character's UTF-8 has this byte.
        end = start + b"\xff"
        keys = self._database.execute("SELECT key FROM entries WHERE key >= ? AND key < ? ORDER BY key", [start, end])
        for (key,) in keys:
            yield key.decode(errors="surrogatepass")


def _encoded(key: str) -> bytes:
    """A file's name that is not UTF-8 has lone surrogates."""
    return key.encode(errors="surrogatepass")
