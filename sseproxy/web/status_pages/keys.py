"""Where each client key and team stands: whether it works, and what it has used."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sseproxy.accounting.balances import EPSILON
from sseproxy.accounting.limits import Use
from sseproxy.config.keys import Key
from sseproxy.config.schema import ClientKey, Team
from sseproxy.storage.ledger.interface import MINUTE, Ledger
from sseproxy.storage.ledger.rows import Row
from sseproxy.storage.ledger.totals import DAY, Totals, month_of
from sseproxy.storage.location import StoreError
from sseproxy.web.queries import number_in
from sseproxy.web.status_pages.rendering import Site, render

PAGE = 100
MAX_ROWS = 5000  # of the last minute, in which refusals are looked for
BATCH = 250  # rows that are read at once
JUST_NOW = 5.0  # seconds
REFUSED = ("blocked", "rate limited", "reserved", "no such team")

_NAMED_LIMIT = re.compile(r"(\w+_per_\w+) = (\d+(?:\.\d+)?(?:e[+-]\d+)?)")


class Budget(NamedTuple):
    used: float
    limit: float
    period: str
    in_dollars: bool

    @property
    def spent(self) -> bool:
        return self.used >= self.limit - EPSILON


class TeamStanding(NamedTuple):
    name: str
    limits: Team
    budgets: list[Budget]
    use: Use

    @property
    def state(self) -> str:
        return "blocked" if any(each.spent for each in self.budgets) else "active"


class Standing(NamedTuple):
    name: str
    key: Key | None  # None for requests that had no key, a user's, or those of a key that is gone
    state: str
    budgets: list[Budget]
    month: Totals
    cause: str = ""  # why it is refused, where its own budgets do not show that
    usd_without_rows: float = 0  # budgets outlive a ledger's file, and its retention


def keys_page(site: Site, query: Mapping[str, str], status: int = 200, **more: Any) -> tuple[str, int]:
    filters = {name: query.get(name, "").strip() for name in ("name", "state", "team")}
    try:
        found = [each for each in standings(site, time.time()) if _matches(each, filters["name"], filters["team"])]
    except StoreError as error:
        return render("keys.html", site, str(error), filters=filters, **more), 503
    first = number_in(query, "first") or 0
    figures = {
        "keys": [each for each in found if filters["state"] in ("", each.state)],
        "states": Counter(each.state for each in found),
        "teams": _team_standings(site).values(),
        "members": Counter(key.settings.team for key in site.keys if not key.revoked),
    }
    return render("keys.html", site, None, filters=filters, first=first, end=first + PAGE, **figures, **more), status


def key_page(site: Site, key: Key, status: int = 200, **more: Any) -> tuple[str, int]:
    """A new secret is shown even while the ledger fails, since there is no second chance."""
    found, problem = [], None
    try:
        found = [each for each in standings(site, time.time()) if each.name == key.name]
    except StoreError as error:
        problem = str(error)
    return render("key.html", site, problem, key=key, standings=found, **more), status


def standings(site: Site, now: float) -> list[Standing]:
    """Keys that are being refused or were just revoked come first, and then those that cost most."""
    use, teams = site.recorder.use_of([key.name for key in site.keys]), _team_standings(site)
    with site.recorder.ledger.reader() as ledger:
        month = ledger.totals("months", ["key"], month_of(now), month_of(now))
        refusals = {row.key: row for row in reversed(list(_refusals(ledger, now)))}
    found = []
    for key in site.keys:
        sums = month.pop((key.name,), Totals())
        budgets = _budgets(key.settings, use[key.name])
        state, cause = _state(key, budgets, teams)
        if state == "active" and (row := refusals.get(key.name)):
            state, cause = _state_after(row, key, site, now)
        without_rows = 0 if sums.unpriced else round(use[key.name].usd_this_month - sums.usd, 6)
        found.append(Standing(key.name, key, state, budgets, sums, cause, max(without_rows, 0)))
    for (name,), sums in month.items():
        was_key = name and not name.startswith(("user:", "(program)"))
        found.append(Standing(name, None, "removed" if was_key else "", [], sums))
    return sorted(found, key=lambda each: (not _needs_attention(each, now), -each.month.usd, -each.month.requests))


def _team_standings(site: Site) -> dict[str, TeamStanding]:
    use, teams = site.recorder.use_of_teams(list(site.teams)), sorted(site.teams.items())
    return {name: TeamStanding(name, team, _budgets(team, use[name]), use[name]) for name, team in teams}


def _matches(standing: Standing, name: str, team: str) -> bool:
    is_member = standing.key is not None and standing.key.settings.team == team
    return name.casefold() in standing.name.casefold() and (is_member or not team)


def _budgets(limits: ClientKey | Team, use: Use) -> list[Budget]:
    budgets = []
    if limits.usd_per_month is not None:
        budgets.append(Budget(use.usd_this_month, limits.usd_per_month, "this month", True))
    if limits.usd_per_day is not None:
        budgets.append(Budget(use.usd_today, limits.usd_per_day, "today", True))
    if limits.tokens_per_day is not None:
        budgets.append(Budget(use.tokens_today, limits.tokens_per_day, "today", False))
    return budgets


def _state(key: Key, budgets: list[Budget], teams: Mapping[str, TeamStanding]) -> tuple[str, str]:
    team = key.settings.team
    if key.state != "active":
        return key.state, ""
    if any(each.spent for each in budgets):
        return "blocked", ""
    if team is not None and team not in teams:
        return "no such team", ""
    if team is not None and teams[team].state == "blocked":
        return "blocked", "Its team's budget is spent."
    return "active", ""


def _refusals(ledger: Ledger, now: float) -> Iterator[Row]:
    """Yields the rows of the last minute's requests that a limit refused, newest first."""
    entries = ledger.entries(BATCH)
    for _ in range(MAX_ROWS // BATCH):
        yield from (
            row for _, row in entries if row.status == 429 and not row.attempts and row.started_at > now - MINUTE
        )
        if len(entries) < BATCH or all(row.started_at + row.seconds < now - MINUTE for _, row in entries):
            return
        entries = ledger.entries(BATCH, before=entries[-1][0])


def _state_after(refusal: Row, key: Key, site: Site, now: float) -> tuple[str, str]:
    """A refusal names the limits that caused it. It says nothing about the present once they have been changed."""
    error = refusal.error or ""
    named = _NAMED_LIMIT.findall(error)
    team = site.teams.get(key.settings.team or "")

    def still_holds(limit: str, value: str) -> bool:
        return float(value) in (getattr(key.settings, limit, None), getattr(team, limit, None))

    if not named or not all(still_holds(limit, value) for limit, value in named):
        return "active", ""
    if named[0][0] == "requests_per_minute":
        return "rate limited", ""
    if "have reserved" in error and (refusal.started_at > now - JUST_NOW or _is_still_reserved(refusal, site)):
        return "reserved", "Requests under way hold what is left of the budget."
    return "active", ""


def _is_still_reserved(refusal: Row, site: Site) -> bool:
    earlier = (each for each in site.recorder.open_requests() if each.started_at < refusal.started_at)
    return any(each.key == refusal.key or (each.team and each.team == refusal.team) for each in earlier)


def _needs_attention(standing: Standing, now: float) -> bool:
    if standing.key and standing.key.revoked:
        return standing.key.revoked.timestamp() > now - DAY
    return standing.state in REFUSED or (standing.state == "expired" and standing.month.requests > 0)
