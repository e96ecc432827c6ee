"""A store's connection to Redis or Valkey."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from sseproxy.core.forks import PerProcess
from sseproxy.storage.location import RedisAddress, StoreError, UnusableStore

TIMEOUT = 2.0  # seconds to wait for a silent server
STORE_SHARE = 1 / 3  # of the memory that all else leaves free; a large write passes through the rest

log = logging.getLogger("sseproxy")


class RedisConnection:
    """Connects on first use, in each process. `check` gets each new client, and may refuse what the server holds.

    A pool serves many threads, and replaces a connection that went idle. Without one a command takes half the CPU.
    """

    def __init__(
        self,
        address: RedisAddress,
        check: Callable[[Any], None] | None = None,
        *,
        text: bool = True,
        pooled: bool = True,
    ) -> None:
        self._address = address
        self._check = check
        self._client = PerProcess(partial(_new_client, address, text=text, pooled=pooled))
        self._is_checked = False

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Lends a `redis.Redis`, whose failures become `StoreError`."""
        import redis

        try:
            client = self._client.get()
            if not self._is_checked:
                self._inspect(client)
                if self._check:
                    self._check(client)
                self._is_checked = True
            yield client
        except redis.AuthenticationError:
            raise UnusableStore(f"{self._address} refused the login; check ledger_password_env") from None
        except (redis.RedisError, OSError, ValueError) as error:
            if "cluster mode" in str(error):  # a cluster has no database but the first
                raise self._is_a_cluster() from None
            raise StoreError(f"{self._address}: {error}") from None

    def run(self, script: str, *arguments: object, keys: Sequence[str] = ()) -> Any:
        """Runs Lua, and sends its text only if the server does not have it."""
        from redis.exceptions import NoScriptError

        with self.opened() as server:
            try:
                return server.evalsha(_sha(script), len(keys), *keys, *arguments)
            except NoScriptError:
                return server.eval(script, len(keys), *keys, *arguments)

    def room_for_store(self, held: int, limit: int) -> int:
        """The most bytes that a store of responses or answers may hold: its `limit`, or less under `maxmemory`.

        `held` is what it holds now. The room shrinks as the ledger grows, so that rows always come first.
        """
        with self.opened() as server:
            facts = _info(server, "memory")
        if not facts.get("maxmemory"):
            return limit
        used_by_others = facts["used_memory"] - held
        return max(0, min(limit, int((facts["maxmemory"] - used_by_others) * STORE_SHARE)))

    def close(self) -> None:
        """The next use connects again."""
        self._is_checked = False
        if client := self._client.pop():
            client.connection_pool.disconnect()

    def _inspect(self, client: Any) -> None:
        facts = _info(client)
        if facts.get("cluster_enabled"):
            raise self._is_a_cluster()
        if facts.get("maxmemory") and (policy := facts.get("maxmemory_policy")) != "noeviction":
            _warn_of_eviction(self._address.url, policy)

    def _is_a_cluster(self) -> UnusableStore:
        return UnusableStore(f"{self._address} is a cluster, which cannot be used; name a single server")


def _info(client: Any, *sections: str) -> dict[str, Any]:
    import redis

    try:
        return dict(client.info(*sections))
    except redis.ResponseError:  # an ACL may forbid it
        return {}


@cache  # once is enough
def _warn_of_eviction(url: str, policy: str) -> None:
    log.warning("%s may evict rows and budgets (maxmemory-policy is %s); set it to noeviction", url, policy)


def _new_client(address: RedisAddress, *, text: bool, pooled: bool) -> Any:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    tls = {"ssl_ca_certs": address.ca_file, "ssl_check_hostname": True} if address.url.startswith("rediss:") else {}
    return redis.Redis.from_url(
        address.url,
        password=address.password,
        socket_timeout=TIMEOUT,
        socket_connect_timeout=TIMEOUT,
        retry=Retry(NoBackoff(), 0),  # the caller decides when to try again
        decode_responses=text,
        single_connection_client=not pooled,
        **tls,
    )


@cache
def _sha(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
