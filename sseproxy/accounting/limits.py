"""The limits of a client key. Days and months are UTC."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from sseproxy.accounting.costs import Costs
from sseproxy.accounting.counters import Counters
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.core.record import Attempt
from sseproxy.storage.ledger.rows import Charge, Row, bounded, counts
from sseproxy.storage.ledger.totals import DAY, Meter, Meters, meters_of, on_meters

# Seconds between tries for a budget that is only reserved. A request that has just ended, perhaps in another
# worker, gives its reservation back within their sum.
PAUSES = (0.02, 0.1, 0.3)
MAX_WARNINGS = 1000  # clients choose model names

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
    """`settle` brings the counters some keys' requests that have just ended, so that they count."""

    def __init__(self, counters: Counters, costs: Costs, settle: Callable[[Sequence[str]], None]) -> None:
        self._counters, self._costs, self._settle = counters, costs, settle
        self._in_dollars: set[str] = set()  # the keys that have such a budget
        self._warned_of: set[str] = set()

    def admit(self, key: str, limits: ClientKey) -> None:
        """A request that a spent budget refuses does not count toward the rate."""
        if budgets := _budgets(key, limits, time.time()):
            self._settle([key])
        if _in_dollars(limits):
            self._in_dollars.add(key)
        rate = limits.requests_per_minute
        used_up, wait = self._counters.admit(key, rate, {meter: each.limit for meter, each in budgets.items()})
        if used_up:
            raise _out_of(key, budgets[used_up])
        if wait:
            raise _refusal(key, f"requests_per_minute = {rate}", "rate_limit_exceeded", wait)

    def reserve(self, request_id: str, key: str, limits: ClientKey, expected: Attempt) -> None:
        """Lets a request in while what is spent and reserved is under each budget."""
        now = time.time()
        usd = self._costs.of(expected, now, wait=True) if _in_dollars(limits) else None
        charge = Charge(sum(counts(bounded(expected.tokens))[:2]), usd or 0.0)
        budgets = _budgets(key, limits, now)
        ceilings = {meter: each.limit for meter, each in budgets.items()}
        amounts = {meter: amount for meter, amount in on_meters(key, now, charge) if meter in ceilings}
        for pause in (*PAUSES, 0):
            if self._counters.reserve(request_id, ceilings, amounts):
                return
            if used_up := self._counters.used_up(ceilings):
                raise _out_of(key, budgets[used_up])
            time.sleep(pause)
            self._costs.look_up()  # a request that has ended keeps its reservation until it has a price
            self._settle([key])
        named = " or ".join(map(str, budgets.values()))
        message = f"Requests in progress have reserved what the key {key!r} has left of {named}. Try again as they end."
        raise CallerError(429, message, code="rate_limit_exceeded", retry_after=1)

    def use_of(self, keys: Sequence[str]) -> dict[str, Use]:
        self._settle(keys)
        now = time.time()
        meters = {key: meters_of(key, now) for key in keys}
        spent = self._counters.spent([meter for each in meters.values() for meter in each])
        return {
            key: Use(round(spent[month], 9), round(spent[day], 9), round(spent[tokens]))
            for key, (month, day, tokens) in meters.items()
        }

    def warn_of_unpriced(self, row: Row) -> None:
        for attempt in row.attempts if row.usd is None and row.key in self._in_dollars else ():
            is_new = attempt.target not in self._warned_of and len(self._warned_of) < MAX_WARNINGS
            estimate_was_free = attempt.estimate and row.charged and not row.charged.usd
            if is_new and attempt.usd is None and (attempt.tokens or estimate_was_free):
                self._warned_of.add(attempt.target)
                log.warning("%r has no price, so no budget in dollars counts it; add it to [prices]", attempt.target)


def _in_dollars(limits: ClientKey) -> bool:
    return limits.usd_per_day is not None or limits.usd_per_month is not None


def _budgets(key: str, limits: ClientKey, now: float) -> dict[Meter, _Budget]:
    """The one with the longest wait comes first."""
    named = zip(Meters._fields, meters_of(key, now), strict=True)
    return {meter: _Budget(name, limit) for name, meter in named if (limit := getattr(limits, name)) is not None}


def _out_of(key: str, budget: _Budget) -> ApiError:
    now = time.time()
    wait = _next_month(now) - now if budget.name == "usd_per_month" else DAY - now % DAY
    return _refusal(key, str(budget), "insufficient_quota", wait)


def _next_month(now: float) -> float:
    first = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=31)).replace(day=1).timestamp()


def _refusal(key: str, limit: str, code: str, wait: float) -> ApiError:
    seconds = math.ceil(wait)
    message = f"The key {key!r} has reached its limit, {limit}. Try again in {timedelta(seconds=seconds)}."
    return CallerError(429, message, code=code, retry_after=seconds)
