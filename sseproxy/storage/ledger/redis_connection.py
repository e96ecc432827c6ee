"""A connection to Redis or Valkey, for the ledger and the stores beside it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sseproxy.storage.ledger.interface import TIMEOUT, LedgerError, RedisAddress, WrongLedger

log = logging.getLogger("sseproxy")


class RedisConnection:
    """`check` gets each new client before it is used, and may refuse what the server holds.

    A pool serves many threads, and replaces a connection that went idle. Without one a command takes half the CPU.
    """

    def __init__(
        self, address: RedisAddress, check: Callable[[Any], None], *, text: bool = True, pooled: bool = True
    ) -> None:
        self._address = address
        self._check = check
        self._text = text
        self._pooled = pooled
        self._client: Any = None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """A `redis.Redis`, whose failures become `LedgerError`."""
        try:
            yield self._client or self._connect()
        except redis.AuthenticationError:
            raise WrongLedger(f"{self._address} refused the login; check ledger_password_env") from None
        except (redis.RedisError, OSError, ValueError) as error:
            if "cluster mode" in str(error):  # it has no database but the first
                raise self._is_a_cluster() from None
            raise LedgerError(f"{self._address}: {error}") from None

    def close(self) -> None:
        if self._client:
            self._client.connection_pool.disconnect()
            self._client = None

    def _connect(self) -> Any:
        client: Any = redis.Redis.from_url(
            self._address.url,
            password=self._address.password,
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),  # the caller decides when to try again
            decode_responses=self._text,
            single_connection_client=not self._pooled,
        )
        try:
            self._inspect(client)
            self._check(client)
        except Exception:
            client.connection_pool.disconnect()
            raise
        self._client = client
        return client

    def _inspect(self, client: Any) -> None:
        try:
            facts = client.info()
        except redis.ResponseError:  # an ACL may forbid it
            return
        if facts.get("cluster_enabled"):
            raise self._is_a_cluster()
        if facts.get("maxmemory") and (policy := facts.get("maxmemory_policy")) != "noeviction":
            _warn_of_eviction(self._address.url, policy)

    def _is_a_cluster(self) -> WrongLedger:
        return WrongLedger(f"{self._address} is a cluster, which cannot be used; name a single server")


@cache  # once is enough
def _warn_of_eviction(url: str, policy: str) -> None:
    log.warning("%s may evict rows and budgets (maxmemory-policy is %s); set it to noeviction", url, policy)
