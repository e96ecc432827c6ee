"""The limits of a client key and of its team, and what they have used of them. Days and months are UTC."""

import logging
import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from sseproxy.accounting.balances import EPSILON, Balances
from sseproxy.config.schema import ClientKey, Team
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.monitoring.alerts import Alert, Event
from sseproxy.storage.ledger.rows import Charge, Row
from sseproxy.storage.ledger.totals import (
    DAY,
    Meter,
    Meters,
    accounts_of,
    dollars,
    meters_of,
    on_meters,
    team_account,
    unpriced_part,
)

# Seconds between tries for a budget that is only reserved. A request that has just ended, perhaps in another
# worker, gives its reservation back within their sum.
PAUSES = (0.02, 0.1, 0.3)
NEAR = 0.8  # the part of a budget at which an alert warns
MAX_ALERTED = 10_000  # occasions that a process remembers; the ledger knows them all
RECENT_PAYERS = 10_000  # whose limits a process remembers, at least
MAX_WARNINGS = 1000  # clients choose model names

UNPRICED = "Models with no known price are charged at the high rates of `unpriced`; give them a price in [prices]."

log = logging.getLogger("sseproxy")


class Use(NamedTuple):
    """What a key's budgets have been charged, with estimates for what providers did not report."""

    usd_this_month: float
    usd_today: float
    tokens_today: int


class Payer(NamedTuple):
    """A key or a team, whose limits a request counts toward."""

    kind: Literal["key", "team"]
    name: str
    limits: ClientKey | Team

    @property
    def account(self) -> str:
        return team_account(self.name) if self.kind == "team" else self.name

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


class _Budget(NamedTuple):
    payer: Payer
    name: str
    limit: float

    def __str__(self) -> str:
        return f"{self.name} = {self.limit:.15g}"


class Limits:
    """Admits a request, or refuses it with a 429. A request that one payer refuses counts toward none."""

    def __init__(self, balances: Balances) -> None:
        self.to_review: set[str] = set()  # accounts that may have come to an alert
        self._balances = balances
        self._budgeted = ChainMap[str, Payer]()  # by account, with the limits of its latest request
        self._warned_of: set[str] = set()
        self._alerted: set[Meter] = set()

    def admit(self, payers: Sequence[Payer]) -> None:
        """A request that a spent budget refuses does not count toward a rate."""
        budgets = self._noted_budgets(payers, time.time())
        rates = {each.account: rate for each in payers if (rate := each.limits.requests_per_minute)}
        used_up, waits = self._balances.admit(rates, {meter: each.limit for meter, each in budgets.items()})
        if used_up:
            raise self._out_of(used_up, budgets[used_up])
        if waits:
            payer = max(payers, key=lambda each: waits.get(each.account, 0))
            limit = f"requests_per_minute = {rates[payer.account]}"
            raise _refusal(payer, limit, "rate_limit_exceeded", waits[payer.account])

    def reserve(self, request_id: str, payers: Sequence[Payer], charge: Charge) -> None:
        """Lets a request in while what is spent and reserved is under each budget."""
        now = time.time()
        budgets = self._noted_budgets(payers, now)
        ceilings = {meter: each.limit for meter, each in budgets.items()}
        amounts = {meter: n for each in payers for meter, n in on_meters(each.account, now, charge) if meter in budgets}
        for pause in (*PAUSES, 0):
            if self._balances.reserve(request_id, ceilings, amounts):
                return
            if used_up := self._balances.used_up(ceilings):
                raise self._out_of(used_up, budgets[used_up])
            time.sleep(pause)
        budget = budgets[self._balances.fullest(ceilings)]
        reserved = f"what the {budget.payer} has left of {budget}"
        message = f"Requests in progress have reserved {reserved}. Try again as they end."
        if charge.unpriced_usd:
            message += f" {UNPRICED}"
        raise CallerError(429, message, code="rate_limit_exceeded", retry_after=1)

    def alerts(self, accounts: Iterable[str], is_first: Callable[[Meter], bool | None]) -> Iterator[Alert]:
        """Those that no worker has sent yet. `is_first` marks an occasion, and gives None if the ledger failed."""
        budgets = _budgets(self._payers(accounts), time.time())
        for (period, account), spent in self._balances.spent(list(budgets)).items() if budgets else ():
            budget = budgets[period, account]
            event: Event = "budget_spent" if spent >= budget.limit - EPSILON else "budget_near"
            occasion = f"{period}!", f"{event} {budget} {account}"
            if spent < NEAR * budget.limit - EPSILON or occasion in self._alerted:
                continue
            if (first := is_first(occasion)) is None:
                self.to_review.add(account)
                continue
            if len(self._alerted) >= MAX_ALERTED:
                self._alerted.clear()
            self._alerted.add(occasion)
            if first:
                used = f"{spent:,.0f} tokens" if budget.name == "tokens_per_day" else dollars(spent)
                sequel = f"That is {spent / budget.limit:.0%}." if event == "budget_near" else "It is now refused."
                yield Alert(event, f"The {budget.payer} has used {used} of its budget, {budget}. {sequel}")

    def use_of(self, keys: Sequence[str]) -> dict[str, Use]:
        now = time.time()
        meters = {key: meters_of(key, now) for key in keys}
        spent = self._balances.spent([meter for each in meters.values() for meter in each])
        return {
            key: Use(round(spent[month], 9), round(spent[day], 9), round(spent[tokens]))
            for key, (month, day, tokens) in meters.items()
        }

    def warn_of_unpriced(self, row: Row) -> None:
        if not (row.charged and row.charged.unpriced_usd):
            return
        if not any(has_dollar_budget(each.limits) for each in self._payers(accounts_of(row))):
            return
        for attempt in row.attempts:
            is_new = attempt.target not in self._warned_of and len(self._warned_of) < MAX_WARNINGS
            if is_new and attempt.usd is None and (attempt.tokens or attempt.estimate):
                self._warned_of.add(attempt.target)
                log.warning("%r has no price, so budgets pay `unpriced` for it; add it to [prices]", attempt.target)

    def _payers(self, accounts: Iterable[str]) -> list[Payer]:
        budgeted = self._budgeted  # a request's thread may replace it meanwhile
        return [budgeted[each] for each in accounts if each in budgeted]

    def _noted_budgets(self, payers: Sequence[Payer], now: float) -> dict[Meter, _Budget]:
        """Remembers the payers, since a row names them but not the limits that its alerts need."""
        budgets = _budgets(payers, now)
        if len(recent := self._budgeted.maps[0]) >= RECENT_PAYERS:
            self._budgeted = ChainMap({}, recent)
        self._budgeted.update((account, budget.payer) for (_, account), budget in budgets.items())
        return budgets

    def _out_of(self, meter: Meter, budget: _Budget) -> ApiError:
        self.to_review.add(budget.payer.account)  # a budget that was lowered is spent without any row
        now = time.time()
        wait = _next_month(now) - now if budget.name == "usd_per_month" else DAY - now % DAY
        unpriced = self._balances.spent([unpriced_part(meter)])[unpriced_part(meter)]
        note = f" {UNPRICED} They took ${unpriced:.4g} of this budget." if unpriced else ""
        error = _refusal(budget.payer, str(budget), "insufficient_quota", wait, note)
        error.should_retry = False
        return error


def has_budget(limits: ClientKey | Team) -> bool:
    return limits.tokens_per_day is not None or has_dollar_budget(limits)


def has_dollar_budget(limits: ClientKey | Team) -> bool:
    return limits.usd_per_day is not None or limits.usd_per_month is not None


def _budgets(payers: Sequence[Payer], now: float) -> dict[Meter, _Budget]:
    """Those with the longest wait come first."""
    meters = [(payer, meters_of(payer.account, now)) for payer in payers]
    return {
        own[place]: _Budget(payer, name, limit)
        for place, name in enumerate(Meters._fields)
        for payer, own in meters
        if (limit := getattr(payer.limits, name)) is not None
    }


def _next_month(now: float) -> float:
    first = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (first + timedelta(days=31)).replace(day=1).timestamp()


def _refusal(payer: Payer, limit: str, code: str, wait: float, note: str = "") -> ApiError:
    seconds = math.ceil(wait)
    message = f"The {payer} has reached its limit, {limit}. Try again in {timedelta(seconds=seconds)}.{note}"
    return CallerError(429, message, code=code, retry_after=seconds)
