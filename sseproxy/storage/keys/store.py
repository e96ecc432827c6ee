"""What is stored about a key, and the choice between a SQLite file and Redis."""

from collections.abc import Callable
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from sseproxy.config.keys import Key
from sseproxy.config.schema import ClientKey
from sseproxy.storage.ledger.interface import RedisAddress

VERSION = 1  # of the stored format
PREFIX = "ssep-"  # lets a secret scanner, or a person, tell what a key is for


class KeyStoreError(Exception):
    """The store cannot be used at the moment. The message says where it is and why."""


class StoredKey(Struct, kw_only=True, frozen=True):
    digest: str
    settings: ClientKey  # with an empty `key_env`
    created: datetime
    revoked: datetime | None = None

    def as_key(self, name: str) -> Key:
        return Key(name, self.settings, self.created, self.revoked)


Change = Callable[[StoredKey | None], StoredKey]


class KeyStore(Protocol):
    """Each method connects if it has to, and fails only with `KeyStoreError`."""

    def revision(self) -> str | None:
        """A text that each change replaces. None if no key was ever stored."""

    def read(self) -> dict[str, StoredKey]:
        """By name."""

    def update(self, name: str, change: Change) -> None:
        """Replace one key, with no other change in between. If `change` raises, nothing is stored."""

    def close(self) -> None: ...


def store_beside(ledger: Path | RedisAddress) -> KeyStore:
    if isinstance(ledger, RedisAddress):
        from sseproxy.storage.keys.redis import RedisKeys

        return RedisKeys(ledger)
    from sseproxy.storage.keys.sqlite import SqliteKeys

    return SqliteKeys(ledger.with_name(f"{ledger.stem}.keys.db"))


def digest_of(key: str) -> str:
    """A slow hash would add nothing: a key that is made here has 256 random bits."""
    return sha256(key.encode(errors="replace")).hexdigest()


def check_version(store: KeyStore, found: int) -> None:
    if found > VERSION:
        raise KeyStoreError(f"{store} has keys in format {found}, and this release reads {VERSION}; upgrade sseproxy")
