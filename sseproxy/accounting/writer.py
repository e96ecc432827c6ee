"""The background thread that takes finished requests to the metrics and the ledger."""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from sseproxy.accounting.costs import Costs
from sseproxy.accounting.journal import Journal
from sseproxy.accounting.limits import Limits
from sseproxy.accounting.prices import NotLookedUp
from sseproxy.config import Config
from sseproxy.core.record import Record
from sseproxy.monitoring.health import Board
from sseproxy.monitoring.metrics import Metrics
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.storage.ledger.interface import Location

INTERVAL = 0.25  # seconds between writes: what `kill -9` can lose, and how late other workers learn of spend
CATCHING_UP = 0.02  # the same while many rows wait to be indexed or removed

log = logging.getLogger("sseproxy")


class Writer:
    def __init__(self, config: Config, location: Location, cooldowns: Cooldowns, folder: Path | None) -> None:
        self.journal = Journal(location)
        self.metrics = Metrics(folder, self.journal.health)
        self.health = Board(self.journal)
        self._costs = Costs(config)
        self._retention_days = config.server.retention_days
        self.limits = Limits(self.journal.counters, self._costs, self._settle_for)
        self._cooldowns = cooldowns
        self._cooled: deque[tuple[str, float]] = deque(maxlen=10_000)
        self._adopted: dict[str, float] = {}
        if self.journal.shares_cooldowns:
            cooldowns.on_cool = lambda name, due: self._cooled.append((name, due))
        self._queue: deque[Record] = deque()
        self._keys_queued: set[str | None] = set()
        self._settling = threading.Lock()
        self._flushing = threading.Lock()
        self._stop = threading.Event()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="sseproxy-recorder", daemon=True)
        self._thread.start()

    def configure(self, config: Config) -> None:
        self._costs.configure(config)
        self._retention_days = config.server.retention_days

    def add(self, record: Record, wait_for_price: bool) -> Record:
        try:
            self.health.add(record)
            record = self._costs.priced(record, wait=wait_for_price)
        except NotLookedUp:
            pass  # the thread prices it
        finally:
            self._enqueue(record)
            if self._stop.is_set():  # a request that outlived the thread
                self._finish()
        return record

    def settle(self) -> None:
        """Price and count what is queued. This waits for no file, server or price look-up."""
        with self._settling:
            rows = []
            self._keys_queued.clear()
            for _ in range(len(self._queue)):
                record = self._queue.popleft()
                try:
                    rows.append(self._costs.row(record))
                    self.limits.warn_of_unpriced(rows[-1])
                except NotLookedUp:
                    self._enqueue(record)
                except Exception:
                    log.exception("Request %s could not be recorded", record.id)
                    self.journal.counters.cancel(record.id)
            if rows:
                self.journal.add(rows)
                self.metrics.count(rows)

    def flush(self) -> None:
        with self._flushing:
            self.settle()
            self.journal.write()
            self.health.share()
            if self._costs.look_up():
                self.settle()
                self.journal.write()

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked process inherits the exit hook, but not the thread
            self._stop.set()
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _enqueue(self, record: Record) -> None:
        self._queue.append(record)
        self._keys_queued.add(record.key)

    def _settle_for(self, keys: Iterable[str]) -> None:
        """Other keys' requests are left to the thread, since one batch costs much less than each alone."""
        if not self._keys_queued.isdisjoint(keys) or self._settling.locked():
            self.settle()

    def _run(self) -> None:
        while True:
            behind = False
            try:
                self.flush()
                self._share_cooldowns()
                behind = self.journal.index()
                behind |= self.journal.prune(self._retention_days)
                self.metrics.publish()
            except Exception:
                log.exception("Recording failed")
            if self._stop.wait(CATCHING_UP if behind else INTERVAL):
                return self._finish()

    def _share_cooldowns(self) -> None:
        if not self.journal.shares_cooldowns:
            return
        ours = dict(self._cooled.popleft() for _ in range(len(self._cooled)))
        shared = self.journal.swap_cooldowns(ours)
        # Each is adopted once, or it would come back after a success here had ended it.
        for name, due in shared.items() - self._adopted.items() - ours.items():
            self._cooldowns.adopt(name, due)
        self._adopted = shared

    def _finish(self) -> None:
        self.settle()
        while self._queue:
            self._costs.look_up()
            self.settle()
        self.health.share()
        self.journal.close()
        self.metrics.publish()
