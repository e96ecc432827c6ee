"""What is stored about a client key, in a SQLite file or in Redis."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from sseproxy.config.keys import Key
from sseproxy.config.schema import ClientKey
from sseproxy.storage.location import MissingStore, RedisAddress, StoreError, check_version
from sseproxy.storage.redis import RedisConnection
from sseproxy.storage.sqlite import Schema, SqliteFile

VERSION = 1  # of the stored format
PREFIX = "ssep-"  # lets a secret scanner, or a person, tell what a key is for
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

# One hash holds all, so that Redis cannot lose or restore a part of it. No key's name begins with a colon.
HASH, VERSION_FIELD, REVISION_FIELD = "sseproxy:client-keys", ":version", ":revision"

log = logging.getLogger("sseproxy")


class StoredKey(Struct, kw_only=True, frozen=True):
    digest: str
    settings: ClientKey  # with an empty `key_env`
    created: datetime
    revoked: datetime | None = None

    def as_key(self, name: str) -> Key:
        return Key(name, self.settings, self.created, self.revoked)


Change = Callable[[StoredKey | None], StoredKey]


class KeyStore(Protocol):
    """Each method connects if it has to, and fails only with `StoreError`."""

    def revision(self) -> str | None:
        """A text that each change replaces. None if no key was ever stored."""

    def read(self) -> dict[str, StoredKey]:
        """By name."""

    def update(self, name: str, change: Change) -> None:
        """Replace one key, with no other change in between. If `change` raises, nothing is stored."""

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

    def read(self) -> dict[str, StoredKey]:
        return {name: _decode(self, text) for name, text in self._select("SELECT name, json FROM keys")}

    def update(self, name: str, change: Change) -> None:
        with closing(self._writer), self._writer.transaction() as db:
            found = db.execute("SELECT json FROM keys WHERE name = ?", [name]).fetchone()
            key = change(_decode(self, found[0]) if found else None)
            db.execute("REPLACE INTO keys VALUES (?, ?)", [name, msgspec.json.encode(key).decode()])
            db.execute("UPDATE revision SET value = ?", [os.urandom(8).hex()])

    def close(self) -> None:
        """No file stays open between calls."""

    def _select(self, query: str) -> list[tuple[str, ...]]:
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
            return self._field(server, REVISION_FIELD)

    def read(self) -> dict[str, StoredKey]:
        with self._connection.opened() as server:
            fields = server.hgetall(HASH)
            check_version(self._address, int(fields.get(VERSION_FIELD, VERSION)), VERSION)
            return {name: _decode(self, text) for name, text in fields.items() if not name.startswith(":")}

    def update(self, name: str, change: Change) -> None:
        def attempt(pipeline: Any) -> None:
            found = self._field(pipeline, name)
            key = msgspec.json.encode(change(_decode(self, found) if found else None))
            pipeline.multi()
            pipeline.hset(HASH, mapping={name: key, VERSION_FIELD: VERSION, REVISION_FIELD: os.urandom(8).hex()})

        with self._connection.opened() as server:
            server.transaction(attempt, HASH)

    def close(self) -> None:
        self._connection.close()

    def _field(self, server: Any, name: str) -> str | None:
        version, value = server.hmget(HASH, VERSION_FIELD, name)
        check_version(self._address, int(version or VERSION), VERSION)
        return None if value is None else str(value)


def _decode(store: KeyStore, text: str) -> StoredKey:
    try:
        return msgspec.json.decode(text, type=StoredKey)
    except msgspec.DecodeError as error:
        raise StoreError(f"{store}: {error}") from None
