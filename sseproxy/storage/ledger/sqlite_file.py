"""The ledger's SQLite file: making it, upgrading it, and following a move."""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sseproxy.storage.ledger.interface import TIMEOUT, VERSION, LedgerError, WrongLedger, check_version
from sseproxy.storage.ledger.rows import TOKEN_KINDS, Row
from sseproxy.storage.ledger.totals import ATTRIBUTED_LABELS, LABELS, Totals

APPLICATION_ID = int.from_bytes(b"ssep")

log = logging.getLogger("sseproxy")


def _view(name: str, fields: tuple[str, ...]) -> str:
    columns = ", ".join(f"json_extract(json, '$[{Row.__struct_fields__.index(field)}]')" for field in fields)
    return f"CREATE VIEW IF NOT EXISTS {name} ({', '.join(fields)}) AS SELECT {columns} FROM entries"


def _sums(name: str, labels: tuple[str, ...]) -> str:
    key = ", ".join(("series", *labels))
    return f"CREATE TABLE IF NOT EXISTS {name} ({key}, {', '.join(Totals._fields)}, PRIMARY KEY ({key})) WITHOUT ROWID"


_ATTEMPT_COLUMNS = {
    **{name: name for name in ("provider", "model", "status", "ending", "error", "seconds", "request_id", "usd")},
    **{f"{kind}_tokens": f"tokens.{kind}" for kind in TOKEN_KINDS},
}

# A row is written as one value, at a third of the cost of a value per column. The views name its parts.
# Format 2 only adds tables and views, so this also upgrades a file of format 1, in one short transaction.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (started_at, json);
CREATE INDEX IF NOT EXISTS entries_by_time ON entries (started_at);
{_view("requests", Row.__struct_fields__[: Row.__struct_fields__.index("tags")])};
{_view("attribution", ("id", "started_at", "key", "tags", "user", "caller_request_id", "usd"))};
CREATE VIEW IF NOT EXISTS attempts (id, number, {", ".join(_ATTEMPT_COLUMNS)}) AS SELECT requests.id, each.key + 1,
    {", ".join(f"json_extract(each.value, '$.{path}')" for path in _ATTEMPT_COLUMNS.values())}
    FROM requests, json_each(requests.attempts) AS each;
{_sums("totals", LABELS)};
{_sums("attributed", ATTRIBUTED_LABELS)};
CREATE TABLE IF NOT EXISTS meters (period, key, amount, PRIMARY KEY (period, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS holds (period, key, writer, amount, until, PRIMARY KEY (key, period, writer)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS admissions (key, number, at, PRIMARY KEY (key, number)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS marks (mark INTEGER, position INTEGER, PRIMARY KEY (mark, position)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notes (name PRIMARY KEY, text);
CREATE TABLE IF NOT EXISTS indexed AS SELECT 0 AS position;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""
_CARRY = """INSERT INTO meters VALUES (?, ?, ?)
    ON CONFLICT (period, key) DO UPDATE SET amount = max(amount, excluded.amount)"""


class LedgerFile:
    """With no path, the database is in memory. Without `create` it is left in the format that it has."""

    def __init__(self, path: Path | None, *, create: bool) -> None:
        self.version = VERSION
        self._path = path
        self._create = create
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None  # of the file, while it is open for writing
        self._companions: dict[Path, int | None] = {}
        self._carried: list[tuple[str, str, float]] = []  # the meters of a file that was moved away

    @contextmanager
    def opened(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._moved():
                self.close()
            if not self._connection:
                self._connection = self._connect()
                self._prepare(self._connection)
            yield self._connection
        except WrongLedger:
            self.close()
            raise
        except (sqlite3.Error, OSError) as error:
            self.close()
            if getattr(error, "sqlite_errorname", None) == "SQLITE_NOTADB":
                raise self._not_a_ledger() from None
            if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
                raise WrongLedger(f"{self._path} cannot be created ({error.strerror}); name another") from None
            raise LedgerError(f"{self._path}: {error}") from None

    def close(self) -> None:
        if not (self._connection and self._path):  # a database in memory would be lost
            return
        if self._moved():
            try:
                self._leave(self._connection)
            except (sqlite3.Error, OSError) as error:
                log.error("%s was moved, and its latest rows could not be written to it yet: %s", self._path, error)
                return  # only this connection still reaches them, so it stays in use until that works
        self._connection.close()
        self._connection, self._inode, self._companions = None, None, {}

    def _moved(self) -> bool:
        return bool(self._path and self._inode and inode_of(self._path) != self._inode)

    def _leave(self, db: sqlite3.Connection) -> None:
        """The latest rows are in the -wal file, which kept the old name. A new ledger must not take that over."""
        insist(db, "PRAGMA wal_checkpoint(FULL)")
        with db:
            db.execute("BEGIN IMMEDIATE")  # so that no other worker is between its look and its removal
            self._carried = db.execute("SELECT * FROM meters").fetchall()
            _remove(self._companions)
        log.warning("%s was moved or removed. New rows go to a file of that name, and budgets carry on", self._path)

    def _connect(self) -> sqlite3.Connection:
        if self._path and self._create:
            companions = _companions(self._path)
            if not self._path.exists():
                _remove(companions)  # those of a file that was moved, whose workers have yet to notice
                with suppress(FileExistsError):
                    self._path.touch(mode=0o600, exist_ok=False)
            self._inode = inode_of(self._path)
        if self._path and not self._path.is_file():
            raise WrongLedger(f"there is no ledger file at {self._path}")
        address = f"{self._path.absolute().as_uri()}?mode=rw" if self._path else ":memory:"
        return sqlite3.connect(address, TIMEOUT, uri=True, isolation_level=None, check_same_thread=False)

    def _prepare(self, db: sqlite3.Connection) -> None:
        tables = "SELECT count(*) FROM sqlite_master"
        query = f"SELECT *, ({tables}) FROM pragma_application_id, pragma_user_version"
        [(application, self.version, used)] = db.execute(query).fetchall()
        if application != APPLICATION_ID and (used or not self._create):
            raise self._not_a_ledger()
        check_version(self._path, self.version)
        if not self._create:
            return
        db.execute("PRAGMA synchronous = NORMAL")  # with WAL, a power cut can lose commits but not the file
        db.execute("PRAGMA temp_store = MEMORY")
        if not used or self.version < VERSION:
            db.executescript(_SCHEMA)
            self.version = VERSION
        insist(db, "PRAGMA journal_mode = WAL")
        if self._carried:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany(_CARRY, self._carried)
            self._carried = []
        if self._path:
            db.execute(tables).fetchall()  # the first read makes the companions
            self._companions = _companions(self._path)

    def _not_a_ledger(self) -> WrongLedger:
        return WrongLedger(f"{self._path} is not an sseproxy ledger; name another file")


def inode_of(name: Path) -> int | None:
    try:
        return name.stat().st_ino
    except OSError:
        return None


def _companions(path: Path) -> dict[Path, int | None]:
    """The -wal and -shm files, with their inodes."""
    names = (Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "shm"))
    return {name: inode_of(name) for name in names}


def _remove(files: dict[Path, int | None]) -> None:
    """Leaves a name alone that another file has taken since."""
    for name, inode in files.items():
        if inode and inode_of(name) == inode:
            name.unlink(missing_ok=True)


def insist(db: sqlite3.Connection, pragma: str) -> None:
    """SQLite does not wait for the lock that these need, and workers ask for it together."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            if db.execute(pragma).fetchall()[0][0] == 1:  # how a checkpoint says so
                raise sqlite3.OperationalError("database is locked")
            return
        except sqlite3.OperationalError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.02)
