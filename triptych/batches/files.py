"""Uploaded files, and those that batches write. On disk a file has its id as its name."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from triptych.batches.database import Database, facts_of, listing, new_id
from triptych.errors import BadRequest, Unavailable


class Files:
    def __init__(self, database: Database, quota: int) -> None:
        self._database, self._quota = database, quota

    def path(self, name: str) -> Path:
        """Only for an id that the database has."""
        return self._database.home / "files" / name

    def upload(self, filename: str, chunks: Iterable[bytes]) -> dict[str, Any]:
        facts = self.write(new_id("file-"), filename, "batch", chunks)
        try:
            with self._database.transaction() as connection:
                self.check_room(connection, facts["bytes"])
                self.enter(connection, facts)
        except BaseException:
            self.path(facts["id"]).unlink()
            raise
        return facts

    def write(self, name: str, filename: str, purpose: str, chunks: Iterable[bytes]) -> dict[str, Any]:
        """No one sees the file until `enter`."""
        try:
            self._database.home.mkdir(0o700, parents=True, exist_ok=True)
            self.path(name).parent.mkdir(exist_ok=True)
            with self.path(name).open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
        except OSError as error:
            with suppress(OSError):
                self.path(name).unlink()
            raise Unavailable(f"TRIPTYCH_HOME cannot be used: {error}", "storage_failed") from error
        facts = {"id": name, "object": "file", "bytes": size, "created_at": int(time.time()), "filename": filename}
        return facts | {"purpose": purpose, "status": "processed", "expires_at": None}

    def enter(self, connection: sqlite3.Connection, facts: dict[str, Any]) -> None:
        connection.execute("INSERT INTO files VALUES (?, ?)", [facts["id"], json.dumps(facts)])

    def check_room(self, connection: sqlite3.Connection, size: int) -> None:
        ((used,),) = connection.execute("SELECT total(json_extract(facts, '$.bytes')) FROM files")
        if used + size > self._quota:
            raise BadRequest(
                f"Stored files take {used:,.0f} bytes of a quota of {self._quota:,}. Delete some first.",
                "quota_exceeded",
            )

    def sweep(self) -> None:
        """Removes what a killed server had written and not yet entered."""
        with self._database.transaction(writes=False) as connection:
            known = {name for (name,) in connection.execute("SELECT id FROM files")}
        for file in (self._database.home / "files").glob("file-*"):
            if file.name not in known and file.stat().st_mtime < time.time() - 3600:
                file.unlink()

    def get(self, name: str) -> dict[str, Any]:
        with self._database.transaction(writes=False) as connection:
            return facts_of(connection, "files", name)

    def page(self, after: str | None, limit: int, ascending: bool, purpose: str | None) -> dict[str, Any]:
        with self._database.transaction(writes=False) as connection:
            return listing(connection, "files", after, limit, ascending, purpose)

    def delete(self, name: str) -> None:
        with self._database.transaction() as connection:
            facts_of(connection, "files", name)
            readers = "SELECT id FROM batches WHERE active = 1 AND json_extract(facts, '$.input_file_id') = ?"
            if reader := connection.execute(readers, [name]).fetchone():
                raise BadRequest(f"The file is the input of {reader[0]}. Cancel that, or wait for it.", "file_in_use")
            connection.execute("DELETE FROM files WHERE id = ?", [name])
        self.path(name).unlink(missing_ok=True)
