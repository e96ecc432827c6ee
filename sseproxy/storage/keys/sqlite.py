"""Keys in a SQLite file of their own, so that a busy, full or deleted ledger does not touch them."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from sseproxy.storage.keys.store import VERSION, Change, KeyStoreError, StoredKey, check_version

APPLICATION_ID = int.from_bytes(b"ssek")
READ_TIMEOUT, WRITE_TIMEOUT = 1.0, 10.0  # seconds to wait for a locked file

_SCHEMA = (
    "CREATE TABLE keys (name TEXT PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE revision (value TEXT)",
    "INSERT INTO revision VALUES (NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_decode = msgspec.json.Decoder(StoredKey).decode


class SqliteKeys:
    """The file is opened for each call, so it may be made or restored while a gateway runs."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def revision(self) -> str | None:
        with self._failures():
            return next((value for (value,) in self._select("SELECT value FROM revision")), None)

    def read(self) -> dict[str, StoredKey]:
        with self._failures():
            return {name: _decode(text) for name, text in self._select("SELECT name, json FROM keys")}

    def update(self, name: str, change: Change) -> None:
        with self._failures():
            with suppress(FileExistsError):
                self._path.touch(mode=0o600, exist_ok=False)
            with self._connect(WRITE_TIMEOUT) as db, db:
                db.execute("BEGIN IMMEDIATE")
                if self._is_blank(db):
                    for statement in _SCHEMA:
                        db.execute(statement)
                found = db.execute("SELECT json FROM keys WHERE name = ?", [name]).fetchone()
                key = change(_decode(found[0]) if found else None)
                db.execute("REPLACE INTO keys VALUES (?, ?)", [name, msgspec.json.encode(key).decode()])
                db.execute("UPDATE revision SET value = ?", [os.urandom(8).hex()])

    def close(self) -> None:
        pass

    def _select(self, query: str) -> list[tuple[str, ...]]:
        if not self._path.exists():
            return []
        with self._connect(READ_TIMEOUT) as db:
            return [] if self._is_blank(db) else db.execute(query).fetchall()

    def _connect(self, timeout: float) -> closing[sqlite3.Connection]:
        address = f"{self._path.absolute().as_uri()}?mode=rw"
        return closing(sqlite3.connect(address, timeout, uri=True, isolation_level=None))

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        [(application, version, tables)] = db.execute(query).fetchall()
        if tables and application != APPLICATION_ID:
            raise KeyStoreError(f"{self} is not a file of sseproxy's keys; move it away")
        check_version(self, version)
        return not tables

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise KeyStoreError(f"{self}: {getattr(error, 'strerror', None) or error}") from None
