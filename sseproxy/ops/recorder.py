"""The background thread that takes finished requests to the metrics and the ledger."""

import logging
import os
import threading
from collections import deque
from pathlib import Path

from sseproxy.config import Config
from sseproxy.config.schema import ClientKey
from sseproxy.core.record import Record
from sseproxy.ops.journal import Journal
from sseproxy.ops.ledger.interface import Location
from sseproxy.ops.ledger.rows import row_of
from sseproxy.ops.limits import enforce, has_budget
from sseproxy.ops.metrics import Metrics
from sseproxy.ops.prices import NotLookedUp, Prices
from sseproxy.routing.cooldowns import Cooldowns

INTERVAL = 0.25  # seconds between writes: what `kill -9` can lose, and how late other workers learn of spend

log = logging.getLogger("sseproxy")


class Recorder:
    def __init__(self, config: Config, location: Location, cooldowns: Cooldowns, folder: Path | None) -> None:
        self.journal = Journal(location)
        self.metrics = Metrics(folder, self.journal.health)
        self.configure(config)
        self._cooldowns = cooldowns
        self._cooled: deque[tuple[str, float]] = deque(maxlen=10_000)
        self._adopted: dict[str, float] = {}
        if self.journal.shares_cooldowns:
            cooldowns.on_cool = lambda name, due: self._cooled.append((name, due))
        self._queue: deque[Record] = deque()
        self._settling = threading.Lock()
        self._flushing = threading.Lock()
        self._stop = threading.Event()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="sseproxy-recorder", daemon=True)
        self._thread.start()

    def configure(self, config: Config) -> None:
        self._prices = Prices(config)
        self._retention_days = config.server.retention_days

    def add(self, record: Record) -> None:
        self._queue.append(record)
        if self._stop.is_set():  # a request that outlived the thread
            self._finish()

    def admit(self, key: str, limits: ClientKey) -> None:
        if has_budget(limits):
            self.settle()  # so that a request which has just ended counts
        enforce(key, limits, self.journal)

    def settle(self) -> None:
        """Price and count what is queued. This waits for no file, server or price look-up."""
        with self._settling:
            rows = []
            for _ in range(len(self._queue)):
                record = self._queue.popleft()
                try:
                    row = row_of(record)
                    row.usd = self._prices.cost(row)
                    rows.append(row)
                except NotLookedUp:
                    self._queue.append(record)
                except Exception:
                    log.exception("Request %s could not be recorded", record.id)
            self.metrics.count(rows)
            self.journal.add(rows)

    def flush(self) -> None:
        with self._flushing:
            self.settle()
            self.journal.write()
            if self._prices.look_up():
                self.settle()
                self.journal.write()

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked process inherits the exit hook, but not the thread
            self._stop.set()
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                self.flush()
                self._share_cooldowns()
                self.journal.prune(self._retention_days)
                self.metrics.publish()
            except Exception:
                log.exception("Recording failed")
            if self._stop.wait(INTERVAL):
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
            self._prices.look_up()
            self.settle()
        self.journal.close()
        self.metrics.publish()
