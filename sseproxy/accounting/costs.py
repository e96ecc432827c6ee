"""Puts prices on a request's attempts, and adds them up."""

import logging
import threading

from msgspec.structs import replace

from sseproxy.accounting.prices import NotLookedUp, Prices
from sseproxy.config import Config
from sseproxy.core.record import Attempt, Record
from sseproxy.storage.ledger.rows import Row, bounded, row_of

MAX_USD = 1e12  # a provider can report any number, and one that is not finite would spoil every sum

log = logging.getLogger("sseproxy")


class Costs:
    """A list price that has to be fetched first raises `NotLookedUp`, unless the caller will wait."""

    def __init__(self, config: Config) -> None:
        self._prices = Prices(config)
        self._looking_up = threading.Lock()

    def configure(self, config: Config) -> None:
        self._prices = Prices(config)

    def priced(self, record: Record, *, wait: bool = False) -> Record:
        """With `usd` on it and on its attempts. One unknown cost makes the sum unknown."""
        is_free = record.operation == "count"
        costs = [0.0 if is_free else self.of(each, record.started_at, wait=wait) for each in record.attempts]
        attempts = [replace(each, usd=usd) for each, usd in zip(record.attempts, costs, strict=True)]
        return replace(record, attempts=attempts, usd=None if None in costs else sum(filter(None, costs), 0.0))

    def row(self, record: Record) -> Row:
        if record.usd is None:
            record = self.priced(record)
        charged = 0.0
        for attempt in record.attempts:
            usd = attempt.usd or 0.0
            if attempt.estimate and record.operation != "count":
                usd = max(usd, self.of(replace(attempt, tokens=attempt.estimate), record.started_at) or 0.0)
            charged += usd
        return row_of(record, charged)

    def of(self, attempt: Attempt, at: float, *, wait: bool = False) -> float | None:
        attempt = replace(attempt, tokens=bounded(attempt.tokens))
        while True:
            try:
                usd = self._prices.cost_of(attempt, at)
                return usd if usd is not None and 0 <= usd <= MAX_USD else None
            except NotLookedUp:
                if not wait:
                    raise
                self.look_up()
            except Exception:  # the row matters more than its cost
                log.exception("%r could not be priced", attempt.target)
                return None

    def look_up(self) -> bool:
        """Fetch what was lacking, or wait for the thread that is fetching it."""
        with self._looking_up:
            return self._prices.look_up()
