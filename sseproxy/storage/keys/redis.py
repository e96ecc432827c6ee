"""Keys in the ledger's Redis, which several machines share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from sseproxy.storage.keys.store import VERSION, Change, KeyStoreError, StoredKey, check_version
from sseproxy.storage.ledger.interface import LedgerError, RedisAddress
from sseproxy.storage.ledger.redis_connection import RedisConnection

# One hash holds all, so that Redis cannot lose or restore a part of it. No key's name begins with a colon.
HASH, VERSION_FIELD, REVISION_FIELD = "sseproxy:client-keys", ":version", ":revision"

_decode = msgspec.json.Decoder(StoredKey).decode


class RedisKeys:
    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._connection = RedisConnection(address, check=lambda server: None)  # each call checks the version

    def __str__(self) -> str:
        return self._address.url

    def revision(self) -> str | None:
        with self._server() as server:
            return self._field(server, REVISION_FIELD)

    def read(self) -> dict[str, StoredKey]:
        with self._server() as server:
            fields = server.hgetall(HASH)
            check_version(self, int(fields.get(VERSION_FIELD, VERSION)))
            return {name: _decode(text) for name, text in fields.items() if not name.startswith(":")}

    def update(self, name: str, change: Change) -> None:
        def attempt(pipeline: Any) -> None:
            found = self._field(pipeline, name)
            key = msgspec.json.encode(change(_decode(found) if found else None))
            pipeline.multi()
            pipeline.hset(HASH, mapping={name: key, VERSION_FIELD: VERSION, REVISION_FIELD: os.urandom(8).hex()})

        with self._server() as server:
            server.transaction(attempt, HASH)

    def close(self) -> None:
        self._connection.close()

    def _field(self, server: Any, name: str) -> str | None:
        version, value = server.hmget(HASH, VERSION_FIELD, name)
        check_version(self, int(version or VERSION))
        return None if value is None else str(value)

    @contextmanager
    def _server(self) -> Iterator[Any]:
        try:
            with self._connection.opened() as server:
                yield server
        except LedgerError as error:
            raise KeyStoreError(str(error)) from None
