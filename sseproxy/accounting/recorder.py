"""What a gateway calls: before a request, after it, and when an operator looks."""

import logging
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from sseproxy.accounting.limits import Payer, Use, has_budget, has_dollar_budget
from sseproxy.accounting.open_requests import OpenRequest
from sseproxy.accounting.prices import Bill, Prices
from sseproxy.accounting.writer import RowWriter
from sseproxy.config import Config
from sseproxy.core.errors import ConfigError
from sseproxy.core.forks import PerProcess
from sseproxy.core.record import Attempt, Record
from sseproxy.monitoring.health_tracker import HealthTracker
from sseproxy.monitoring.metrics import Metrics
from sseproxy.operations.tariffs import Estimate
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.storage.ledger.rows import Charge, bounded, row_of
from sseproxy.storage.ledger.store import LedgerConnection, open_ledger
from sseproxy.storage.ledger.totals import team_account
from sseproxy.storage.location import StoreError, UnusableStore, locate

log = logging.getLogger("sseproxy")


class Recorder:
    """Holds requests to their limits, prices them, and gives their rows to this process's `RowWriter`.

    Nothing is started or opened until it is needed.
    """

    def __init__(
        self, config: Config, cooldowns: Cooldowns, metrics_folder: Callable[[], Path | None] = lambda: None
    ) -> None:
        self._config = config
        self._cooldowns = cooldowns
        self._metrics_folder = metrics_folder
        self._location = locate(config.server, config.folder, config.secrets)
        self._prices = Prices(config)
        self._writer = PerProcess(self._start_writer)
        self._close_writer: Callable[[], None] = lambda: None
        self._is_closed = False

    @property
    def ledger(self) -> LedgerConnection:
        return self._writer.get().connection

    @property
    def metrics(self) -> Metrics:
        return self._writer.get().metrics

    @property
    def health(self) -> HealthTracker:
        return self._writer.get().health

    def check(self) -> None:
        """Refuses a ledger that can never be used. One that is only locked or unreachable may come back."""
        try:
            with closing(open_ledger(self._location)) as ledger:
                ledger.append([])
        except UnusableStore as error:
            raise ConfigError(f"server.ledger: {error}") from None
        except StoreError:
            pass  # each worker reports it

    def start(self) -> None:
        self._writer.get()

    def admit(self, payers: Sequence[Payer]) -> None:
        """Before the body is read: counts the request, or raises a 429 if a payer has reached one of its limits."""
        if any(each.limits.requests_per_minute or has_budget(each.limits) for each in payers):
            self._writer.get().limits.admit(payers)

    def reserve(
        self,
        request_id: str,
        payers: Sequence[Payer],
        estimate: Estimate,
        targets: Iterable[tuple[str, str]],
        prices: Prices | None = None,
    ) -> None:
        """Once the body is known: sets aside what the estimate would cost at the dearest target, or raises a 429.

        The request's record gives the reservation back.
        """
        if any(has_budget(each.limits) for each in payers) and (tokens := bounded(estimate.tokens)):
            bill = Bill(0)
            if any(has_dollar_budget(each.limits) for each in payers):
                most = Attempt(provider="", model="", estimate=tokens, units=estimate.units)
                bill = (prices or self._prices).dearest(frozenset(targets), most, time.time())
            self._writer.get().limits.reserve(request_id, payers, Charge(tokens.input + tokens.output, *bill))

    def watch(self, request_id: str, so_far: Callable[[], Record], prices: Prices | None = None) -> None:
        """The request is open until its record comes. If it lasts, another thread calls `so_far` now and then."""
        self._writer.get().open_requests.add(request_id, so_far, prices or self._prices)

    def use_of(self, keys: Sequence[str]) -> dict[str, Use]:
        return self._writer.get().limits.use_of(keys)

    def use_of_teams(self, names: Sequence[str]) -> dict[str, Use]:
        use = self.use_of([team_account(name) for name in names])
        return {name: use[team_account(name)] for name in names}

    def open_requests(self) -> list[OpenRequest]:
        """Those of every worker, oldest first."""
        return self._writer.get().open_requests.everywhere()

    def add_streams(self, change: int) -> None:
        self.metrics.add_streams(change)

    def record(self, record: Record, prices: Prices | None = None) -> Record:
        """Returns the record with its costs, and never raises. Outside gunicorn, its row is written by then.

        `prices` are those that the request began with, since a reload may have renamed its provider.
        """
        try:
            writer = self._writer.get()
            writer.open_requests.remove(record.id)
            record, unpriced_usd = (prices or self._prices).priced(record)
            row = row_of(record, unpriced_usd)
            writer.limits.warn_of_unpriced(row)
            writer.health.add(record)
            writer.add(row)
        except Exception:
            log.exception("Request %s could not be recorded", record.id)
            if started := self._writer.peek():
                started.balances.cancel(record.id)
        return record

    def exposition(self) -> tuple[bytes, str]:
        return self.metrics.exposition()

    def reload(self, config: Config) -> None:
        if locate(config.server, config.folder, config.secrets) != self._location:
            log.warning("server.ledger or its login has changed; that takes effect at the next start")
        self._config, self._prices = config, Prices(config)
        if writer := self._writer.peek():
            writer.configure(config)

    def flush(self) -> None:
        self._writer.get().flush()

    def close(self) -> None:
        """Writes what is waiting, and ends the thread. A request that ends later still gets its row."""
        self._is_closed = True
        self._close_writer()
        if writer := self._writer.peek():  # another thread may still be closing it
            writer.close()

    def _start_writer(self) -> RowWriter:
        writer = RowWriter(self._location, self._config, self._cooldowns, self._metrics_folder())
        # This runs once: at `close`, when the recorder is dropped, or at exit. It then lets go of the writer.
        self._close_writer = weakref.finalize(self, writer.close)
        if self._is_closed:
            self._close_writer()
        return writer
