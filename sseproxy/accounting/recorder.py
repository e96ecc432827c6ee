"""What a gateway calls: before a request, after it, and when an operator looks."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sseproxy.config import Config
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ConfigError
from sseproxy.core.record import Attempt, Record, Tokens
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.storage.ledger.interface import LedgerError, WrongLedger, ledger_at, locate

if TYPE_CHECKING:
    from sseproxy.accounting.limits import Use
    from sseproxy.accounting.writer import Writer

log = logging.getLogger("sseproxy")


def has_budget(limits: ClientKey) -> bool:
    return not (limits.tokens_per_day is None and limits.usd_per_day is None and limits.usd_per_month is None)


class Recorder:
    """Nothing is imported, started or opened until it is needed, and a forked process starts its own."""

    def __init__(
        self, config: Config, cooldowns: Cooldowns, metrics_folder: Callable[[], Path | None] = lambda: None
    ) -> None:
        self._config = config
        self._cooldowns = cooldowns
        self._metrics_folder = metrics_folder
        self._location = locate(config.server, config.folder, config.secrets)
        self._recorders: dict[int, Writer] = {}  # by process id
        self._starting = threading.Lock()

    def check(self) -> None:
        """Refuse a ledger that can never be used. One that is only locked or unreachable may come back."""
        ledger = ledger_at(self._location)
        try:
            ledger.append([])
        except WrongLedger as error:
            raise ConfigError(f"server.ledger: {error}") from None
        except LedgerError:
            pass  # each worker reports it
        finally:
            ledger.close()

    def start(self) -> None:
        self.recorder()

    def admit(self, key: str, limits: ClientKey) -> None:
        """Before the body is read: counts the request, or raises a 429 if the key has reached one of its limits."""
        if limits.requests_per_minute or has_budget(limits):
            self.recorder().limits.admit(key, limits)

    def reserve(self, request_id: str, key: str, limits: ClientKey, provider: str, model: str, most: Tokens) -> None:
        """Once the body is known: sets aside what `most` would cost at this target, or raises a 429.

        The request's record gives the reservation back.
        """
        if has_budget(limits):
            expected = Attempt(provider=provider, model=model, tokens=most)
            self.recorder().limits.reserve(request_id, key, limits, expected)

    def use_of(self, keys: Sequence[str]) -> dict[str, "Use"]:
        return self.recorder().limits.use_of(keys)

    def add_streams(self, change: int) -> None:
        self.recorder().metrics.add_streams(change)

    def record(self, record: Record, *, wait_for_price: bool = False) -> Record:
        """Returns it with its costs. They stay unknown if a list price must be fetched and the caller will not wait."""
        try:
            return self.recorder().add(record, wait_for_price)
        except Exception:
            log.exception("Request %s could not be recorded", record.id)
            return record

    def exposition(self) -> tuple[bytes, str]:
        recorder = self.recorder()
        recorder.settle()
        return recorder.metrics.exposition()

    def reload(self, config: Config) -> None:
        if config.server.ledger != self._config.server.ledger:
            log.warning("server.ledger has changed; that takes effect at the next start")
        self._config = config
        if recorder := self._recorders.get(os.getpid()):
            recorder.configure(config)

    def close(self) -> None:
        if recorder := self._recorders.get(os.getpid()):
            recorder.close()

    def flush(self) -> None:
        self.recorder().flush()

    journal = property(lambda self: self.recorder().journal)
    metrics = property(lambda self: self.recorder().metrics)
    health = property(lambda self: self.recorder().health)
    limits = property(lambda self: self.recorder().limits)

    def recorder(self) -> "Writer":
        return self._recorders.get(os.getpid()) or self._start(os.getpid())

    def _start(self, pid: int) -> "Writer":
        from sseproxy.accounting.writer import Writer

        with self._starting:
            if pid not in self._recorders:
                folder = self._metrics_folder()
                self._recorders[pid] = Writer(self._config, self._location, self._cooldowns, folder)
                weakref.finalize(self, self._recorders[pid].close)  # also runs at exit
        return self._recorders[pid]
