"""The limits of a client key, and what it has used of them. Days and months are UTC."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.storage.ledger.interface import MINUTE, Claim, Ledger
from sseproxy.storage.ledger.rows import Charge, Row
from sseproxy.storage.ledger.store import LedgerConnection
from sseproxy.storage.ledger.totals import DAY, Meter, Meters, metered, meters_of, on_meters, unpriced_part
from sseproxy.storage.location import StoreError

Amounts = Mapping[Meter, float]
EPSILON = 1e-9  # less than this is rounding: ten dimes in floating point fall short of a dollar

# Far from a limit, a reservation needs no second call to the ledger, and the next write shares it. That is while
# this process owes at most this part of what was left when the key's last request was admitted, a moment ago.
SMALL_PART = 0.01
MOMENT = 1.0

# Seconds between tries for a budget that is only reserved. A request that has just ended, perhaps in another
# worker, gives its reservation back within their sum.
PAUSES = (0.02, 0.1, 0.3)
MAX_WARNINGS = 1000  # clients choose model names

UNPRICED = "Models with no known price are charged at the high rates of `unpriced`; give them a price in [prices]."

log = logging.getLogger("sseproxy")


class Use(NamedTuple):
    """What a key's budgets have been charged, with estimates for what providers did not report."""

    usd_this_month: float
    usd_today: float
    tokens_today: int


class _Budget(NamedTuple):
    name: str
    limit: float

    def __str__(self) -> str:
        return f"{self.name} = {self.limit:.15g}"


class Limits:
    """Admits a request, or refuses it with a 429."""

    def __init__(self, balances: Balances) -> None:
        self._balances = balances
        self._in_dollars: set[str] = set()  # the keys that have such a budget
        self._warned_of: set[str] = set()

    def admit(self, key: str, limits: ClientKey) -> None:
        """A request that a spent budget refuses does not count toward the rate."""
        budgets = _budgets(key, limits, time.time())
        if has_dollar_budget(limits):
            self._in_dollars.add(key)
        rate = limits.requests_per_minute
        used_up, wait = self._balances.admit(key, rate, {meter: each.limit for meter, each in budgets.items()})
        if used_up:
            raise self._out_of(used_up, budgets[used_up])
        if wait:
            raise _refusal(key, f"requests_per_minute = {rate}", "rate_limit_exceeded", wait)

    def reserve(self, request_id: str, key: str, limits: ClientKey, charge: Charge) -> None:
        """Lets a request in while what is spent and reserved is under each budget."""
        now = time.time()
        budgets = _budgets(key, limits, now)
        ceilings = {meter: each.limit for meter, each in budgets.items()}
        amounts = {meter: amount for meter, amount in on_meters(key, now, charge) if meter in ceilings}
        for pause in (*PAUSES, 0):
            if self._balances.reserve(request_id, ceilings, amounts):
                return
            if used_up := self._balances.used_up(ceilings):
                raise self._out_of(used_up, budgets[used_up])
            time.sleep(pause)
        named = " or ".join(map(str, budgets.values()))
        message = f"Requests in progress have reserved what the key {key!r} has left of {named}. Try again as they end."
        if charge.unpriced_usd:
            message += f" {UNPRICED}"
        raise CallerError(429, message, code="rate_limit_exceeded", retry_after=1)

    def use_of(self, keys: Sequence[str]) -> dict[str, Use]:
        now = time.time()
        meters = {key: meters_of(key, now) for key in keys}
        spent = self._balances.spent([meter for each in meters.values() for meter in each])
        return {
            key: Use(round(spent[month], 9), round(spent[day], 9), round(spent[tokens]))
            for key, (month, day, tokens) in meters.items()
        }

    def warn_of_unpriced(self, row: Row) -> None:
        if not (row.charged and row.charged.unpriced_usd and row.key in self._in_dollars):
            return
        for attempt in row.attempts:
            is_new = attempt.target not in self._warned_of and len(self._warned_of) < MAX_WARNINGS
            if is_new and attempt.usd is None and (attempt.tokens or attempt.estimate):
                self._warned_of.add(attempt.target)
                log.warning("%r has no price, so budgets pay `unpriced` for it; add it to [prices]", attempt.target)

    def _out_of(self, meter: Meter, budget: _Budget) -> ApiError:
        now, (_, key) = time.time(), meter
        wait = _next_month(now) - now if budget.name == "usd_per_month" else DAY - now % DAY
        unpriced = self._balances.spent([unpriced_part(meter)])[unpriced_part(meter)]
        note = f" {UNPRICED} They took ${unpriced:.4g} of this budget." if unpriced else ""
        error = _refusal(key, str(budget), "insufficient_quota", wait, note)
        error.should_retry = False
        return error


def has_budget(limits: ClientKey) -> bool:
    return limits.tokens_per_day is not None or has_dollar_budget(limits)


def has_dollar_budget(limits: ClientKey) -> bool:
    return limits.usd_per_day is not None or limits.usd_per_month is not None


def _budgets(key: str, limits: ClientKey, now: float) -> dict[Meter, _Budget]:
    """The one with the longest wait comes first."""
    named = zip(Meters._fields, meters_of(key, now), strict=True)
    return {meter: _Budget(name, limit) for name, meter in named if (limit := getattr(limits, name)) is not None}


def _next_month(now: float) -> float:
    first = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=31)).replace(day=1).timestamp()


def _refusal(key: str, limit: str, code: str, wait: float, note: str = "") -> ApiError:
    seconds = math.ceil(wait)
    message = f"The key {key!r} has reached its limit, {limit}. Try again in {timedelta(seconds=seconds)}.{note}"
    return CallerError(429, message, code=code, retry_after=seconds)


class Balances:
    """What the keys have used, as one process knows it: the ledger's meters, and its own requests that they lack.

    Other workers see those requests as this one's holds. While the ledger fails, the process counts alone.
    """

    def __init__(self, connection: LedgerConnection) -> None:
        self.held: set[Meter] = set()  # those on which this process has a hold
        self.has_unshared = False  # reservations that no hold covers yet
        self._connection = connection
        self._lock = threading.Lock()  # never held while waiting for the ledger
        self._stored: dict[Meter, float] = {}
        self._taken: dict[Meter, tuple[float, float]] = {}  # spent or held by others, and when that was read
        self._unwritten: dict[Meter, float] = {}
        self._reserved: dict[Meter, float] = {}
        self._reservations: dict[str, Amounts] = {}  # by request id
        self._admitted: defaultdict[str, deque[float]] = defaultdict(deque)

    def admit(self, key: str, per_minute: int | None, ceilings: Amounts) -> tuple[Meter | None, float]:
        """Counts a request, or returns the first meter that is used up, or the seconds until the minute has room."""

        def ask(ledger: Ledger) -> tuple[Meter | None, float]:
            rooms = {meter: n - self._unwritten.get(meter, 0) - EPSILON for meter, n in ceilings.items()}
            wait, standing = ledger.admit(key, per_minute, list(rooms.items()))
            now = time.monotonic()
            for meter, (spent, held) in zip(rooms, standing, strict=True):
                self._stored[meter], self._taken[meter] = spent, (spent + held, now)
            return next((meter for meter, room in rooms.items() if self._stored[meter] >= room), None), wait

        used_up, wait = self._connection.ask(ask) or (self.used_up(ceilings), None)
        if used_up or not per_minute:
            return used_up, 0
        with self._lock:
            now, admitted = time.monotonic(), self._admitted[key]
            while admitted and admitted[0] <= now - MINUTE:
                admitted.popleft()
            if wait is None:
                wait = admitted[-per_minute] + MINUTE - now if len(admitted) >= per_minute else 0
            if not wait:
                admitted.append(now)
        return None, wait

    def used_up(self, ceilings: Amounts) -> Meter | None:
        return next((meter for meter, n in self.spent(list(ceilings)).items() if n >= ceilings[meter] - EPSILON), None)

    def spent(self, meters: Sequence[Meter]) -> dict[Meter, float]:
        """What the ledger holds, or last held, and what this process has still to write."""
        if self._must_read(meters):
            with suppress(StoreError), self._connection.use() as ledger:
                if self._must_read(meters):  # the ledger may have failed while this thread waited
                    for meter in meters:
                        self._stored.setdefault(meter, 0)
                    self._stored.update(ledger.balances(meters))
        with self._lock:
            return {meter: self._stored.get(meter, 0) + self._unwritten.get(meter, 0) for meter in meters}

    def reserve(self, request_id: str, ceilings: Amounts, amounts: Amounts) -> bool:
        """Reserve these amounts until the request's row comes, if every meter is still under its ceiling."""

        def claim(ledger: Ledger) -> bool:
            with self._lock:
                owed = {meter: self._owed(meter) for meter in ceilings}
            if not ledger.reserve(
                [Claim(each, ceilings[each] - n - EPSILON, n + amounts[each]) for each, n in owed.items()]
            ):
                return False
            self.held.update(amounts)
            with self._lock:
                self._note(request_id, amounts)
            return True

        with self._lock:
            if all(
                self._owed(each) + amounts[each] <= SMALL_PART * self._left(each, n) for each, n in ceilings.items()
            ):
                self._note(request_id, amounts)
                self.has_unshared = True
                return True
        if (granted := self._connection.ask(claim)) is not None:
            return granted
        with self._lock:
            if any(self._stored.get(each, 0) + self._owed(each) >= n - EPSILON for each, n in ceilings.items()):
                return False
            self._note(request_id, amounts)
            return True

    def settle(self, row: Row) -> None:
        """What a request used takes the place of what it reserved."""
        used = metered([row])
        with self._lock:
            _add(self._unwritten, used)
            self._release(row.id)

    def cancel(self, request_id: str) -> None:
        with self._lock:
            self._release(request_id)

    @contextmanager
    def writing(self, rows: Sequence[Row]) -> Iterator[list[tuple[Meter, float]]]:
        """Goes around the write of these rows, and gives the holds to write with them."""
        used = metered(rows)
        with self._lock:
            holds = {meter: self._owed(meter) - used.get(meter, 0) for meter in self.held | self._reserved.keys()}
            self.has_unshared = False
        held = {meter for meter, amount in holds.items() if amount >= EPSILON}
        yield [(meter, amount if meter in held else 0) for meter, amount in holds.items()]
        self.held = held
        with self._lock:
            _add(self._unwritten, used, -1)
            for meter in used.keys() & self._stored.keys():
                self._stored[meter] += used[meter]
                self._taken.pop(meter, None)

    def forget(self, before: str) -> None:
        """Drops the meters of periods that are over."""
        with self._lock:
            for known in self._stored, self._taken, self._unwritten:
                for meter in [meter for meter in list(known) if meter[0] < before]:
                    del known[meter]

    def _must_read(self, meters: Sequence[Meter]) -> bool:
        """A file that takes no writes may still be read, so while the ledger fails each meter gets one try."""
        return not self._connection.problem or any(meter not in self._stored for meter in meters)

    def _left(self, meter: Meter, ceiling: float) -> float:
        taken, read_at = self._taken.get(meter, (math.inf, 0))
        return ceiling - taken - EPSILON if time.monotonic() - read_at < MOMENT else -math.inf

    def _owed(self, meter: Meter) -> float:
        return self._reserved.get(meter, 0) + self._unwritten.get(meter, 0)

    def _note(self, request_id: str, amounts: Amounts) -> None:
        self._release(request_id)
        self._reservations[request_id] = amounts
        _add(self._reserved, amounts)

    def _release(self, request_id: str) -> None:
        _add(self._reserved, self._reservations.pop(request_id, {}), -1)


def _add(sums: dict[Meter, float], amounts: Amounts, sign: int = 1) -> None:
    for meter, amount in amounts.items():
        sums[meter] = sums.get(meter, 0) + sign * amount
        if sums[meter] < EPSILON:
            del sums[meter]
