"""Where each client key stands: whether it works, and what it has used."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from sseproxy.accounting.limits import EPSILON, Use
from sseproxy.config.keys import Key
from sseproxy.storage.ledger.interface import MINUTE
from sseproxy.storage.ledger.store import Filter, search
from sseproxy.storage.ledger.totals import Totals, month_of
from sseproxy.storage.location import StoreError
from sseproxy.web.status_pages.rendering import Site, number_in, render

PAGE = 100
REFUSALS = 50  # the latest failed requests, in which a key that is at its rate would be


class Budget(NamedTuple):
    used: float
    limit: float
    period: str
    in_dollars: bool

    @property
    def spent(self) -> bool:
        return self.used >= self.limit - EPSILON


class Standing(NamedTuple):
    name: str
    key: Key | None  # None for requests that had no key, or one that is gone
    state: str
    budgets: list[Budget]
    month: Totals


def keys_page(site: Site, query: Mapping[str, str]) -> tuple[str, int]:
    name = query.get("name", "").strip()
    try:
        keys = [each for each in standings(site, time.time()) if name.casefold() in each.name.casefold()]
    except StoreError as error:
        return render("keys.html", site, str(error), name=name), 503
    first = number_in(query, "first") or 0
    return render("keys.html", site, None, keys=keys, name=name, first=first, end=first + PAGE), 200


def standings(site: Site, now: float) -> list[Standing]:
    """Keys that are being refused come first, and then those that cost most."""
    this_month = month_of(now)
    with site.recorder.ledger.reader() as ledger:
        month = ledger.totals("months", ["key"], this_month, this_month)
        has_rates = any(key.settings.requests_per_minute for key in site.keys)
        failed = search(ledger, Filter(ending="failed"), REFUSALS).rows if has_rates else []
    refused = {row.key for row in failed if row.status == 429 and not row.attempts and row.started_at > now - MINUTE}
    use = site.recorder.use_of([key.name for key in site.keys])
    found = []
    for key in site.keys:
        sums = month.pop((key.name,), Totals())
        budgets = _budgets(key, use[key.name])
        found.append(Standing(key.name, key, _state(key, budgets, key.name in refused), budgets, sums))
    found += [Standing(name, None, "removed" if name else "", [], sums) for (name,), sums in month.items()]
    return sorted(found, key=_rank)


def _budgets(key: Key, use: Use) -> list[Budget]:
    limits, budgets = key.settings, []
    if limits.usd_per_month is not None:
        budgets.append(Budget(use.usd_this_month, limits.usd_per_month, "this month", True))
    if limits.usd_per_day is not None:
        budgets.append(Budget(use.usd_today, limits.usd_per_day, "today", True))
    if limits.tokens_per_day is not None:
        budgets.append(Budget(use.tokens_today, limits.tokens_per_day, "today", False))
    return budgets


def _state(key: Key, budgets: list[Budget], refused_lately: bool) -> str:
    if key.state != "active":
        return key.state
    if any(each.spent for each in budgets):
        return "blocked"
    return "rate limited" if refused_lately and key.settings.requests_per_minute else "active"


def _rank(standing: Standing) -> tuple[bool, float, int]:
    in_use = standing.month.requests > 0
    is_refused = standing.state in ("blocked", "rate limited") or (standing.state == "expired" and in_use)
    return not is_refused, -standing.month.usd, -standing.month.requests
