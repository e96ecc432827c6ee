"""Keys in the ledger's Redis, which several machines share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sseproxy.ops.ledger.interface import RedisAddress
from sseproxy.state.keys.store import TIMEOUT, VERSION, Change, KeyStoreError, StoredKey, check_version

# One hash holds all, so that Redis cannot lose or restore a part of it. No key's name begins with a colon.
HASH, VERSION_FIELD, REVISION_FIELD = "sseproxy:keys", ":version", ":revision"

_decode = msgspec.json.Decoder(StoredKey).decode


class RedisKeys:
    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._client: Any = redis.Redis.from_url(
            address.url,
            password=address.password,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),
            decode_responses=True,
        )

    def __str__(self) -> str:
        return self._address.url

    def revision(self) -> str | None:
        with self._failures():
            return self._field(self._client, REVISION_FIELD)

    def read(self) -> dict[str, StoredKey]:
        with self._failures():
            fields = self._client.hgetall(HASH)
            check_version(self, int(fields.get(VERSION_FIELD, VERSION)))
            return {name: _decode(text) for name, text in fields.items() if not name.startswith(":")}

    def update(self, name: str, change: Change) -> None:
        def attempt(pipeline: Any) -> None:
            found = self._field(pipeline, name)
            key = msgspec.json.encode(change(_decode(found) if found else None))
            pipeline.multi()
            pipeline.hset(HASH, mapping={name: key, VERSION_FIELD: VERSION, REVISION_FIELD: os.urandom(8).hex()})

        with self._failures():
            self._client.transaction(attempt, HASH)

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _field(self, server: Any, name: str) -> str | None:
        version, value = server.hmget(HASH, VERSION_FIELD, name)
        check_version(self, int(version or VERSION))
        return None if value is None else str(value)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError:
            raise KeyStoreError(f"{self} refused the login; check ledger_password_env") from None
        except (redis.RedisError, OSError, ValueError) as error:
            raise KeyStoreError(f"{self}: {error}") from None
