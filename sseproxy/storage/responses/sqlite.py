"""Stored responses in a SQLite file that the workers of one machine share."""

import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from sseproxy.core.jsontext import as_text, loads
from sseproxy.storage.ledger.interface import TIMEOUT, LedgerError, WrongLedger
from sseproxy.storage.ledger.sqlite_file import inode_of, insist
from sseproxy.storage.responses.nodes import Node
from sseproxy.storage.responses.shelf import PRUNE_NAMES, VERSION, check_version

APPLICATION_ID = int.from_bytes(b"sser")

# The triggers count each node's uses, and delete it with the last.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS nodes (digest TEXT PRIMARY KEY, uses INTEGER, children TEXT, data BLOB);
CREATE TABLE IF NOT EXISTS names (name TEXT PRIMARY KEY, digest TEXT, stored_at REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS names_by_time ON names (stored_at);
CREATE TRIGGER IF NOT EXISTS name_added AFTER INSERT ON names
    BEGIN UPDATE nodes SET uses = uses + 1 WHERE digest = new.digest; END;
CREATE TRIGGER IF NOT EXISTS name_removed AFTER DELETE ON names
    BEGIN UPDATE nodes SET uses = uses - 1 WHERE digest = old.digest; END;
CREATE TRIGGER IF NOT EXISTS node_added AFTER INSERT ON nodes WHEN new.children != '[]'
    BEGIN UPDATE nodes SET uses = uses + 1 WHERE digest IN (SELECT value FROM json_each(new.children)); END;
CREATE TRIGGER IF NOT EXISTS node_removed AFTER DELETE ON nodes WHEN old.children != '[]'
    BEGIN UPDATE nodes SET uses = uses - 1 WHERE digest IN (SELECT value FROM json_each(old.children)); END;
CREATE TRIGGER IF NOT EXISTS node_unused AFTER UPDATE ON nodes WHEN new.uses = 0
    BEGIN DELETE FROM nodes WHERE digest = new.digest; END;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""
_SETTINGS = "PRAGMA synchronous = NORMAL; PRAGMA recursive_triggers = ON; PRAGMA secure_delete = ON"

# Each statement takes all its rows at once. `executemany` would queue for the GIL after each, holding the file's lock.
_GIVEN = "(SELECT value FROM json_each(?))"
_ADD_NODES = """INSERT INTO nodes SELECT key, 0, json_extract(value, '$[0]'),
        substr(:data, json_extract(value, '$[1]'), json_extract(value, '$[2]'))
    FROM json_each(:places) WHERE NOT EXISTS (SELECT 1 FROM nodes WHERE digest = key) ORDER BY id"""
_OLDEST = "DELETE FROM names WHERE name IN (SELECT name FROM names WHERE stored_at < ? ORDER BY stored_at LIMIT ?)"
_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""


class SqliteShelf:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._inodes: dict[Path, int | None] = {}  # of the file and its two companions, when they were opened
        self._lock = threading.Lock()

    def put(self, names: Mapping[str, str], nodes: Mapping[str, Node], now: float) -> None:
        data = [node.data for node in nodes.values()]
        starts = accumulate(map(len, data), initial=1)
        places = {name: (node.children, next(starts), len(node.data)) for name, node in nodes.items()}
        values = {"places": as_text(places), "data": b"".join(data)}
        with self._database() as db, db:
            db.execute("BEGIN IMMEDIATE")
            db.execute(f"DELETE FROM names WHERE name IN {_GIVEN}", [as_text(list(names))])
            db.execute(_ADD_NODES, values)
            db.execute("INSERT INTO names SELECT key, value, ? FROM json_each(?)", [now, as_text(names)])

    def named(self, names: Sequence[str], since: float) -> dict[str, Node]:
        query = f"""SELECT name, data, children FROM names JOIN nodes USING (digest)
            WHERE name IN {_GIVEN} AND +stored_at >= ?"""  # the plus keeps SQLite from searching by time
        return self._read(query, as_text(names), since)

    def nodes(self, digests: Sequence[str]) -> dict[str, Node]:
        return self._read(f"SELECT digest, data, children FROM nodes WHERE digest IN {_GIVEN}", as_text(digests))

    def remove(self, names: Sequence[str]) -> None:
        with self._database() as db:
            db.execute(f"DELETE FROM names WHERE name IN {_GIVEN}", [as_text(names)])
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # the log still has the deleted text

    def prune(self, since: float, max_bytes: int) -> bool:
        with self._database() as db:
            expired = db.execute(_OLDEST, [since, PRUNE_NAMES]).rowcount
            count = 1
            while db.execute(_USED_BYTES).fetchall()[0][0] > max_bytes and db.execute(_OLDEST, [1e99, count]).rowcount:
                count += 1
        return expired < PRUNE_NAMES

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _read(self, query: str, *values: object) -> dict[str, Node]:
        with self._database() as db:
            rows = db.execute(query, values).fetchall()
        return {name: Node(data or b"", tuple(loads(children))) for name, data, children in rows}

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        if not self._lock.acquire(timeout=TIMEOUT):  # or each thread in the queue would wait for all before it
            raise LedgerError(f"{self._path} is busy")
        try:
            if self._connection and inode_of(self._path) != self._inodes[self._path]:
                self._start_afresh()
            yield self._connection or self._connect()
        except (sqlite3.Error, OSError, WrongLedger) as error:
            self._disconnect()
            raise self._explained(error) from None
        finally:
            self._lock.release()

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        db = self._connection = sqlite3.connect(self._path, TIMEOUT, isolation_level=None, check_same_thread=False)
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        [(application, version, used)] = db.execute(query).fetchall()
        if used and application != APPLICATION_ID:
            raise self._foreign()
        check_version(self._path, version)
        if self._path.stat().st_mode & 0o077:  # it was made or copied by hand
            self._path.chmod(0o600)
        if not used:
            db.executescript(_SCHEMA)
        insist(db, "PRAGMA journal_mode = WAL")
        db.executescript(_SETTINGS)
        db.execute(query).fetchall()  # the first read makes the companions
        real = self._path.resolve()
        self._inodes = {name: inode_of(name) for name in (self._path, Path(f"{real}-wal"), Path(f"{real}-shm"))}
        return db

    def _start_afresh(self) -> None:
        """Deleting the file erases everything, so its companions go too."""
        for name, opened in self._inodes.items():
            if inode_of(name) == opened:
                name.unlink(missing_ok=True)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _explained(self, error: Exception) -> LedgerError:
        if isinstance(error, WrongLedger):
            return error
        if getattr(error, "sqlite_errorname", None) == "SQLITE_NOTADB":
            return self._foreign()
        if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            return WrongLedger(f"{self._path} cannot be used ({error.strerror}); name another file")
        return LedgerError(f"{self._path}: {error}")

    def _foreign(self) -> WrongLedger:
        return WrongLedger(f"{self._path} holds something other than stored responses; name another file")
