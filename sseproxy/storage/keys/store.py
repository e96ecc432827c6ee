"""What is stored about client keys and teams, in a SQLite file or in Redis."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sseproxy.config.keys import Change, Key
from sseproxy.config.schema import ClientKey, Team
from sseproxy.storage.location import MissingStore, RedisAddress, StoreError, check_version
from sseproxy.storage.redis import RedisConnection
from sseproxy.storage.sqlite import Schema, SqliteFile

VERSION = 2  # of the stored format. Version 1 had no teams and no rotated secrets
PREFIX = "ssep-"  # lets a secret scanner, or a person, tell what a key is for
TEAM = ":team:"  # begins the name of a team's entry. No key's name begins with a colon
READ_TIMEOUT, WRITE_TIMEOUT = 1.0, 10.0  # seconds to wait for a locked file

SCHEMA = Schema(
    name="key",
    foreign="is not a file of sseproxy's keys; move it away",
    application_id=b"ssek",
    version=VERSION,
    script="""
        CREATE TABLE IF NOT EXISTS keys (name TEXT PRIMARY KEY, json TEXT NOT NULL);
        CREATE TABLE IF NOT EXISTS revision (value TEXT);
        INSERT INTO revision SELECT NULL WHERE NOT EXISTS (SELECT 1 FROM revision)
    """,
    wal=False,  # so that the one file is a whole backup
)

# One hash holds all, so that Redis cannot lose or restore a part of it.
HASH, VERSION_FIELD, REVISION_FIELD = "sseproxy:client-keys", ":version", ":revision"

log = logging.getLogger("sseproxy")


class OldSecret(Struct, frozen=True):
    digest: str
    until: datetime


class StoredKey(Struct, kw_only=True, frozen=True):
    digest: str
    settings: ClientKey  # with an empty `key_env`
    created: datetime
    revoked: datetime | None = None
    old_secrets: tuple[OldSecret, ...] = ()  # those that rotations replaced
    last_change: Change | None = None

    def as_key(self, name: str) -> Key:
        overlap_ends = max((each.until for each in self.old_secrets), default=None)
        return Key(name, self.settings, self.created, self.revoked, overlap_ends, self.last_change)

    def by_digest(self, name: str) -> Iterator[tuple[str, Key]]:
        """To an old secret, the key is one that expires when the overlap ends."""
        key = self.as_key(name)
        yield self.digest, key
        for old in self.old_secrets:
            expires = min(old.until, self.settings.expires or old.until)
            yield old.digest, replace(key, settings=replace(self.settings, expires=expires))


class Contents(NamedTuple):
    keys: dict[str, StoredKey]
    teams: dict[str, Team]

    def entries(self) -> dict[str, StoredKey | Team]:
        return {**self.keys, **{TEAM + name: team for name, team in self.teams.items()}}


Edit = Callable[[Contents], None]


class KeyStore(Protocol):
    """Each method connects if it has to, and fails only with `StoreError`."""

    def revision(self) -> str | None:
        """A text that each change replaces. None if nothing was ever stored."""

    def read(self) -> Contents: ...

    def update(self, edit: Edit) -> Contents:
        """Stores and returns what `edit` makes of the contents, with no other change in between, unless it raises."""

    def close(self) -> None: ...


def open_key_store(ledger: Path | RedisAddress) -> KeyStore:
    if isinstance(ledger, RedisAddress):
        return RedisKeys(ledger)
    return SqliteKeys(ledger.with_name(f"{ledger.stem}.keys.db"))


class KeysMarker:
    """A file that says that the store has had keys. Without it, an emptied store would look like an unused one."""

    def __init__(self, ledger: Path | RedisAddress, config_folder: Path) -> None:
        if isinstance(ledger, Path):
            self._paths = [ledger.with_name(f"{ledger.stem}.keys.needed")]
            return
        # A configuration's folder is often read-only. STATE_DIRECTORY is the one that systemd keeps for a service.
        folders = [str(config_folder), *filter(None, os.environ.get("STATE_DIRECTORY", "").split(":"))]
        with suppress(OSError):
            folders.append(tempfile.gettempdir())
        self._paths = [Path(folder, f"sseproxy-{digest_of(ledger.url)[:12]}.keys.needed") for folder in folders]

    def find(self) -> Path | None:
        return next(filter(os.path.exists, self._paths), None)

    def set(self) -> None:
        if self.find():
            return
        for path in self._paths:
            with suppress(OSError):
                path.touch()
                return
        log.warning("%s cannot be made, so a new worker would not notice if the stored keys were lost", self._paths[0])


def digest_of(key: str) -> str:
    """A slow hash would add nothing: a key that is made here has 256 random bits."""
    return sha256(key.encode(errors="replace")).hexdigest()


class SqliteKeys:
    """Keys have a file of their own, so that a busy, full or deleted ledger does not touch them.

    The file is opened for each call, so it may be made or restored while a gateway runs.
    """

    def __init__(self, path: Path) -> None:
        self._reader = SqliteFile(path, SCHEMA, create=False, timeout=READ_TIMEOUT)
        self._writer = SqliteFile(path, SCHEMA, timeout=WRITE_TIMEOUT)

    def __str__(self) -> str:
        return str(self._reader.path)

    def revision(self) -> str | None:
        return next((value for (value,) in self._select("SELECT value FROM revision")), None)

    def read(self) -> Contents:
        return _decode(self, self._select("SELECT name, json FROM keys"))

    def update(self, edit: Edit) -> Contents:
        with closing(self._writer), self._writer.transaction() as db:
            contents = _decode(self, db.execute("SELECT name, json FROM keys").fetchall())
            written, removed = _apply(edit, contents)
            db.executemany("REPLACE INTO keys VALUES (?, ?)", written.items())
            db.executemany("DELETE FROM keys WHERE name = ?", [[name] for name in removed])
            db.execute("UPDATE revision SET value = ?", [os.urandom(8).hex()])
        return contents

    def close(self) -> None:
        """No file stays open between calls."""

    def _select(self, query: str) -> list[Any]:
        try:
            with closing(self._reader), self._reader.opened() as db:
                return db.execute(query).fetchall()
        except MissingStore:
            return []


class RedisKeys:
    """Keys in the ledger's Redis. Each call checks the version."""

    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._connection = RedisConnection(address)

    def __str__(self) -> str:
        return self._address.url

    def revision(self) -> str | None:
        with self._connection.opened() as server:
            version, revision = server.hmget(HASH, VERSION_FIELD, REVISION_FIELD)
        check_version(self._address, int(version or VERSION), VERSION)
        return None if revision is None else str(revision)

    def read(self) -> Contents:
        with self._connection.opened() as server:
            return self._contents(server)

    def update(self, edit: Edit) -> Contents:
        def attempt(pipeline: Any) -> Contents:
            contents = self._contents(pipeline)
            written, removed = _apply(edit, contents)
            pipeline.multi()
            pipeline.hset(HASH, mapping={**written, VERSION_FIELD: VERSION, REVISION_FIELD: os.urandom(8).hex()})
            if removed:
                pipeline.hdel(HASH, *removed)
            return contents

        with self._connection.opened() as server:
            contents: Contents = server.transaction(attempt, HASH, value_from_callable=True)
        return contents

    def close(self) -> None:
        self._connection.close()

    def _contents(self, server: Any) -> Contents:
        fields = server.hgetall(HASH)
        check_version(self._address, int(fields.get(VERSION_FIELD, VERSION)), VERSION)
        return _decode(self, fields.items())


def _decode(store: KeyStore, entries: Iterable[tuple[str, str]]) -> Contents:
    contents = Contents({}, {})
    try:
        for name, text in entries:
            if name.startswith(TEAM):
                contents.teams[name.removeprefix(TEAM)] = msgspec.json.decode(text, type=Team)
            elif not name.startswith(":"):
                contents.keys[name] = msgspec.json.decode(text, type=StoredKey)
    except msgspec.DecodeError as error:
        raise StoreError(f"{store}: {error}") from None
    return contents


def _apply(edit: Edit, contents: Contents) -> tuple[dict[str, str], set[str]]:
    """Returns the entries to write, as JSON, and the names of those to remove."""
    before = contents.entries()
    edit(contents)
    after = contents.entries()
    written = {name: msgspec.json.encode(each).decode() for name, each in after.items() if each != before.get(name)}
    return written, before.keys() - after.keys()
