"""Batches and their results. Each change is one transaction, so a killed server finds a whole state."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triptych.batches.database import Database, facts_of, listing, new_id
from triptych.batches.files import Files
from triptych.batches.input import Span, check_input, fault, read_request
from triptych.errors import BadRequest, NotFound, invalid

_ACTIVE = "validating", "in_progress", "finalizing", "cancelling"
_UNSET = (
    "errors", "output_file_id", "error_file_id", "in_progress_at", "finalizing_at", "completed_at", "failed_at",
    "expired_at", "cancelling_at", "cancelled_at",
)  # fmt: skip

Facts = dict[str, Any]


class Batches:
    def __init__(self, database: Database, files: Files) -> None:
        self.database, self.files = database, files

    def create(self, file: str, endpoint: str, hours: int, metadata: dict[str, str] | None) -> Facts:
        now = int(time.time())
        facts: Facts = {"id": new_id("batch_"), "object": "batch", "endpoint": endpoint, "input_file_id": file}
        facts |= {"completion_window": f"{hours}h", "status": "validating", **dict.fromkeys(_UNSET)}
        facts |= {"created_at": now, "expires_at": now + hours * 3600, "metadata": metadata}
        facts["request_counts"] = {"total": 0, "completed": 0, "failed": 0}
        with self.database.transaction() as connection:
            try:
                if facts_of(connection, "files", file)["purpose"] != "batch":
                    raise invalid("input_file_id", "the file's purpose must be 'batch'")
            except NotFound as error:
                raise error.at("input_file_id") from None
            self.files.check_room(connection, 0)
            connection.execute("INSERT INTO batches VALUES (?, ?, 1)", [facts["id"], json.dumps(facts)])
        return facts

    def get(self, name: str) -> Facts:
        with self.database.transaction(writes=False) as connection:
            return facts_of(connection, "batches", name)

    def page(self, after: str | None, limit: int) -> Facts:
        with self.database.transaction(writes=False) as connection:
            return listing(connection, "batches", after, limit, False, None)

    def active(self) -> list[Facts]:
        """The oldest first."""
        with self.database.transaction(writes=False) as connection:
            rows = connection.execute("SELECT facts FROM batches WHERE active = 1 ORDER BY id")
            return [json.loads(facts) for (facts,) in rows]

    def cancel(self, name: str) -> Facts:
        with self._changing(name) as (_, facts):
            if facts["status"] in ("validating", "in_progress"):
                _move(facts, "cancelling")
            elif facts["status"] not in ("cancelling", "cancelled"):
                raise BadRequest(f"The batch is {facts['status']}, and cannot be cancelled.", "batch_ended")
        return facts

    def validate(self, batch: Facts, most_bytes: int) -> None:
        spans, faults = check_input(self.files.path(batch["input_file_id"]), batch["endpoint"], most_bytes)
        with self._changing(batch["id"]) as (connection, facts):
            if facts["status"] != "validating":
                return
            _move(facts, "failed" if faults else "in_progress")
            facts["errors"] = {"object": "list", "data": faults} if faults else None
            if faults:
                return
            facts["request_counts"]["total"] = len(spans)
            rows = ((batch["id"], *span) for span in spans)
            connection.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, NULL, NULL)", rows)

    def abandon(self, batch: Facts) -> None:
        with self._changing(batch["id"]) as (_, facts):
            _move(facts, "failed")
            facts["errors"] = {"object": "list", "data": [fault("file_lost", "The input file has gone from the disk.")]}

    def set_errors(self, batch: Facts, faults: list[Facts]) -> None:
        """Shows what holds up a batch that has not ended. With no faults, nothing does any more."""
        with self._changing(batch["id"]) as (_, facts):
            if facts["status"] in _ACTIVE:
                facts["errors"] = {"object": "list", "data": faults} if faults else None

    def pending(self, batch: Facts) -> list[Span]:
        with self.database.transaction(writes=False) as connection:
            query = "SELECT line, start, size FROM requests WHERE batch = ? AND ok IS NULL ORDER BY line"
            return [Span(*row) for row in connection.execute(query, [batch["id"]])]

    def request(self, batch: Facts, span: Span) -> Facts:
        return read_request(self.files.path(batch["input_file_id"]), span)

    def pages(self, batch: Facts, line: int) -> list[Facts]:
        with self.database.transaction(writes=False) as connection:
            query = "SELECT content FROM pages WHERE batch = ? AND line = ? ORDER BY page"
            return [json.loads(content) for (content,) in connection.execute(query, [batch["id"], line])]

    def add_page(self, batch: Facts, line: int, page: Facts) -> None:
        with self._changing(batch["id"]) as (connection, facts):
            if facts["status"] == "in_progress":
                row = batch["id"], line, page["index"], json.dumps(page)
                connection.execute("INSERT OR IGNORE INTO pages VALUES (?, ?, ?, ?)", row)

    def add_result(self, batch: Facts, line: int, custom_id: str, status: int, body: Facts) -> None:
        """A request's first result stands."""
        response = {"status_code": status, "request_id": new_id("req_"), "body": body}
        row = status == 200, _line(custom_id, response, None), batch["id"], line
        with self._changing(batch["id"]) as (connection, facts):
            change = "UPDATE requests SET ok = ?, result = ? WHERE batch = ? AND line = ? AND ok IS NULL"
            facts["request_counts"]["completed" if status == 200 else "failed"] += connection.execute(
                change, row
            ).rowcount
            connection.execute("DELETE FROM pages WHERE batch = ? AND line = ?", row[2:])

    def finish(self, batch: Facts) -> None:
        """Writes the output and error files, in the input's order. What has not run goes to the second."""
        name = batch["id"]
        self.files.path(batch["input_file_id"]).stat()  # It has the ids of those requests.
        with self._changing(name) as (connection, facts):
            if facts["status"] == "in_progress":
                _move(facts, "finalizing")
            unfinished = "SELECT 1 FROM requests WHERE batch = ? AND result IS NULL"
            cut_short = connection.execute(unfinished, [name]).fetchone()
            if facts["status"] == "cancelling":
                end = "cancelled"
            elif cut_short:
                end = "expired" if time.time() > facts["expires_at"] else "failed"
            else:
                end = "completed"
                facts["errors"] = None
            # From here on, no late result can slip in between the two files.
            connection.execute("UPDATE requests SET ok = 0 WHERE batch = ? AND ok IS NULL", [name])
        written = {}
        for kind, ok in (("output", True), ("error", False)):
            # The same id each time, so that a file which a crash left half written is replaced.
            file = f"file-{name.removeprefix('batch_')}{kind[0]}"
            written[kind] = self.files.write(file, f"{name}_{kind}.jsonl", "batch_output", self._lines(facts, ok, end))
        with self._changing(name) as (connection, facts):
            for kind, file_facts in written.items():
                if file_facts["bytes"]:
                    self.files.enter(connection, file_facts)
                    facts[f"{kind}_file_id"] = file_facts["id"]
                else:
                    self.files.path(file_facts["id"]).unlink()
            for table in ("requests", "pages"):
                connection.execute(f"DELETE FROM {table} WHERE batch = ?", [name])
            _move(facts, end)

    def _lines(self, batch: Facts, ok: bool, end: str) -> Iterator[bytes]:
        """In short reads, which do not hold up other batches."""
        query = "SELECT line, start, size, result FROM requests WHERE batch = ? AND line > ? AND ok = ? ORDER BY line"
        happened = "was cancelled" if end == "cancelled" else end
        causes = [each["message"] for each in batch["errors"]["data"]] if batch["errors"] else []
        message = " ".join([f"The batch {happened} before this request had run.", *causes])
        error = {"code": f"batch_{end}", "message": message}
        last = 0
        while True:
            with self.database.transaction(writes=False) as connection:
                rows = connection.execute(f"{query} LIMIT 64", [batch["id"], last, ok]).fetchall()
            if not rows:
                return
            for last, start, size, result in rows:
                text = result or _line(self.request(batch, Span(last, start, size))["custom_id"], None, error)
                yield f"{text}\n".encode()

    @contextmanager
    def _changing(self, name: str) -> Iterator[tuple[sqlite3.Connection, Facts]]:
        with self.database.transaction() as connection:
            facts = facts_of(connection, "batches", name)
            yield connection, facts
            row = json.dumps(facts), facts["status"] in _ACTIVE, name
            connection.execute("UPDATE batches SET facts = ?, active = ? WHERE id = ?", row)


def _move(facts: Facts, status: str) -> None:
    facts["status"], facts[f"{status}_at"] = status, int(time.time())


def _line(custom_id: str, response: Facts | None, error: Facts | None) -> str:
    return json.dumps({"id": new_id("batch_req_"), "custom_id": custom_id, "response": response, "error": error})
