"""A store's SQLite file: making and checking it, following a move, and surviving a fork."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sseproxy.storage.location import MissingStore, StoreError, UnusableStore, check_version

if TYPE_CHECKING:
    from sqlite3 import Connection

TIMEOUT = 2.0  # seconds to wait for a locked file
GIVEN_VALUES = "(SELECT value FROM json_each(?))"  # for `IN`: any number of values, bound as one JSON list
_IDENTITY = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"

log = logging.getLogger("sseproxy")


class Schema(NamedTuple):
    name: str
    foreign: str  # what the error says about a file that holds something else
    application_id: bytes  # four letters
    version: int
    script: str  # makes the tables or upgrades them, and changes nothing when it runs again
    pragmas: str = ""  # for each connection that writes
    wal: bool = True
    holds_prompts: bool = False  # then even a file that someone else made is closed to other users


class SqliteFile:
    """One connection, which opens on first use. Any thread may use it, and so may a forked process.

    With no path, the database is in memory. Without `create`, the file is neither made nor upgraded.
    """

    def __init__(self, path: Path | None, schema: Schema, *, create: bool = True, timeout: float | None = None) -> None:
        self.path = path
        self.version = schema.version  # the file's, once it is open
        self._schema = schema
        self._create = create
        self._timeout = timeout or TIMEOUT
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._inode: int | None = None  # of the file, while it is open for writing
        self._companions: dict[Path, int | None] = {}
        if path:
            _FORK_GUARD.add(self)

    @contextmanager
    def opened(self) -> Iterator[Connection]:
        """Lends the connection to one thread at a time. Its failures become `StoreError`."""
        import sqlite3

        if not self._lock.acquire(timeout=self._timeout):  # or each thread in the queue would wait for all before it
            raise StoreError(f"{self.path} is busy")
        try:
            if self._was_moved():
                self._disconnect()
            if not self._connection:
                self._connection = self._connect()
                self._prepare(self._connection)
            yield self._connection
        except UnusableStore:
            self._disconnect()
            raise
        except (sqlite3.Error, OSError) as error:
            self._disconnect()
            raise self._explain(error) from None
        finally:
            self._lock.release()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Holds the file's write lock, and commits at the end unless the block raises."""
        with self.opened() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def close(self) -> None:
        """The next use opens the file again."""
        with self._lock:
            self._disconnect()

    def on_open(self, db: Connection) -> None:
        """A subclass can write to a file here, before its first use."""

    def on_move(self, db: Connection) -> None:
        """A subclass can read here from a file that was moved or deleted, before it is left."""

    def _connect(self) -> Connection:
        import sqlite3

        if self.path and self._create:
            companions = _companions(self.path)
            if not self.path.exists():
                _remove(companions)  # they belong to a file that was moved, whose workers have yet to notice
                with suppress(FileExistsError):
                    self.path.touch(mode=0o600, exist_ok=False)
            self._inode = _inode_of(self.path)
        if self.path and not self.path.is_file():
            missing = self._missing()
            raise UnusableStore(str(missing)) if self.path.exists() else missing  # a folder is not an empty store
        address = f"{self.path.absolute().as_uri()}?mode=rw" if self.path else ":memory:"
        return sqlite3.connect(address, self._timeout, uri=True, isolation_level=None, check_same_thread=False)

    def _prepare(self, db: Connection) -> None:
        schema, application_id = self._schema, int.from_bytes(self._schema.application_id)
        [(found_id, self.version, tables)] = db.execute(_IDENTITY).fetchall()
        if tables and found_id != application_id:
            raise UnusableStore(f"{self.path} {schema.foreign}")
        check_version(self.path, self.version, schema.version)
        if not self._create:
            if not tables:
                raise MissingStore(f"{self.path} {schema.foreign}")
            return
        if self.path and schema.holds_prompts and self.path.stat().st_mode & 0o077:
            self.path.chmod(0o600)
        if not tables or self.version < schema.version:
            stamp = f"PRAGMA application_id = {application_id}; PRAGMA user_version = {schema.version}"
            db.executescript(f"BEGIN IMMEDIATE; {schema.script}; {stamp}; COMMIT")
            self.version = schema.version
        db.executescript(schema.pragmas)
        if schema.wal:
            self._retry_while_locked(db, "PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")  # with WAL, a power cut can lose commits but not the file
        if self.path:
            db.execute(_IDENTITY).fetchall()  # the first read makes the companions
            self._companions = _companions(self.path)
        self.on_open(db)

    def _disconnect(self) -> None:
        if not (self._connection and self.path):  # a database in memory would be lost
            return
        if self._was_moved() and not self._leave_moved_file(self._connection):
            return  # only this connection still reaches the latest rows, so it stays in use until that works
        self._connection.close()
        self._connection, self._inode, self._companions = None, None, {}

    def _was_moved(self) -> bool:
        return bool(self.path and self._inode and _inode_of(self.path) != self._inode)

    def _leave_moved_file(self, db: Connection) -> bool:
        """The latest rows are in the -wal file, which kept the old name. A new file must not take that over."""
        try:
            self._retry_while_locked(db, "PRAGMA wal_checkpoint(FULL)")
            with db:
                db.execute("BEGIN IMMEDIATE")  # so that no other worker is between its look and its removal
                self.on_move(db)
                _remove(self._companions)
        except (db.Error, OSError) as error:
            log.error("%s was moved, and its latest rows could not be written to it yet: %s", self.path, error)
            return False
        return True

    def _retry_while_locked(self, db: Connection, pragma: str) -> None:
        """SQLite does not wait for the lock that these pragmas need, and workers ask for it together."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                if db.execute(pragma).fetchall()[0][0] == 1:  # a checkpoint reports a lock in this way
                    raise db.OperationalError("database is locked")
                return
            except db.OperationalError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.02)

    def _missing(self) -> MissingStore:
        return MissingStore(f"there is no {self._schema.name} file at {self.path}")

    def _explain(self, error: Exception) -> StoreError:
        import sqlite3

        if self.path and not self._create and isinstance(error, sqlite3.Error) and not self.path.exists():
            return self._missing()  # it was deleted just now
        if getattr(error, "sqlite_errorname", None) == "SQLITE_NOTADB":
            return UnusableStore(f"{self.path} {self._schema.foreign}")
        if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            return UnusableStore(f"{self.path} cannot be created or opened ({error.strerror}); name another")
        return StoreError(f"{self.path}: {error}")


class _ForkGuard:
    """Closes every file before a fork, because SQLite's locks break if a child inherits a connection."""

    def __init__(self) -> None:
        self._files: weakref.WeakSet[SqliteFile] = weakref.WeakSet()
        self._paused: list[SqliteFile] = []  # only during a fork
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._resume)

    def add(self, file: SqliteFile) -> None:
        with self._lock:
            self._files.add(file)

    def _pause(self) -> None:
        self._lock.acquire()
        for file in list(self._files):
            file._lock.acquire()
            self._paused.append(file)
            file._disconnect()

    def _resume(self) -> None:
        while self._paused:
            self._paused.pop()._lock.release()
        self._lock.release()


_FORK_GUARD = _ForkGuard()


def _inode_of(name: Path) -> int | None:
    try:
        return name.stat().st_ino
    except OSError:
        return None


def _companions(path: Path) -> dict[Path, int | None]:
    """The -wal and -shm files, with their inodes."""
    names = (Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "shm"))
    return {name: _inode_of(name) for name in names}


def _remove(files: dict[Path, int | None]) -> None:
    """Leaves a name alone that another file has taken since."""
    for name, inode in files.items():
        if inode and _inode_of(name) == inode:
            name.unlink(missing_ok=True)
