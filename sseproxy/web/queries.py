"""What the pages and the admin API may ask of the ledger, read from a URL's query."""

import time
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from math import inf
from typing import NamedTuple, Self

from sseproxy.accounting.open_requests import OpenRequest
from sseproxy.accounting.recorder import Recorder
from sseproxy.accounting.reports import checked_group
from sseproxy.config.keys import moment
from sseproxy.core.errors import CallerError
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.rows import Row
from sseproxy.storage.ledger.store import Filter, Page, search

# A filter's name in the query. Google's clients send their secret as `key`.
FILTERS = {field: field for field in Filter._fields} | {"key": "key_name"}
PARAMETERS = (*FILTERS.values(), "since", "until", "open")
PAGE = 50
SEARCH_SECONDS = 0.1  # after which a page that is still short is shown, with a link that searches on

# Rows are stored nearly in the order in which they ended. A few come late, such as those of a lost worker.
DISORDER = 60.0  # seconds
SAMPLE = 20  # neighbouring rows that tell the time at a position


class RequestQuery(NamedTuple):
    parameters: dict[str, str]  # those that were given, without `before`
    wanted: Filter
    since: float  # these two are about a request's end, or an open one's start
    until: float
    only_open: bool
    before: int | None

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        given = {name: text for name in PARAMETERS if (text := query.get(name, "").strip())}
        if given.get("open", "false") not in ("true", "false"):
            raise CallerError(400, "open: write true or false", param="open")
        since, until = _time_in(given, "since", -inf), _time_in(given, "until", inf)
        if since > until:
            raise _reversed_period()
        wanted = Filter(**{field: given.get(name) for field, name in FILTERS.items()})
        return cls(given, wanted, since, until, given.get("open") == "true", number_in(query, "before"))

    def matching(self, running: Iterable[OpenRequest]) -> list[OpenRequest]:
        wanted = self.wanted
        if wanted.ending or wanted.flaw or wanted.tag:
            raise CallerError(400, "Open requests cannot be filtered by ending, flaw or tag.")
        return [
            each
            for each in running
            if self.since <= each.started_at < self.until
            and wanted.key in (None, each.key)
            and wanted.team in (None, each.team)
            and wanted.user in (None, each.user)
            and wanted.provider in (None, (each.target or "").partition("/")[0])
        ]

    def page(self, ledger: Ledger) -> Page:
        from statistics import median  # an idle worker is smaller without it

        deadline = time.monotonic() + SEARCH_SECONDS
        floor, older = 0, self.before
        if self.since > -inf:
            floor = _position_at(ledger, self.since - DISORDER, max)
        if self.until < inf and not older:
            older = _position_at(ledger, self.until + DISORDER, median)
        rows: list[Row] = []
        while True:
            more, older = search(ledger, self.wanted, PAGE - len(rows), older)
            rows += [row for row in more if self.since <= _end(row) < self.until]
            if not older or older < floor:
                return Page(rows, None)
            if len(rows) == PAGE or time.monotonic() > deadline:
                return Page(rows, older)


def days_in(query: Mapping[str, str], first: date = date.min, last: date = date.max) -> tuple[date, date]:
    """Reads the days `since` and `until`, which are both included. `first` and `last` are their defaults."""

    def day(name: str, default: date) -> date:
        try:
            return date.fromisoformat(query[name]) if query.get(name) else default
        except ValueError:
            raise CallerError(400, f"{name}: write a day such as 2030-01-31", param=name) from None

    first, last = day("since", first), day("until", last)
    if first > last:
        raise _reversed_period()
    return first, last


def groups_in(names: Iterable[str]) -> list[str]:
    try:
        return list(dict.fromkeys(checked_group(name) for each in names for name in each.split(",")))
    except ValueError as error:
        raise CallerError(400, f"by: {error}", param="by") from None


def number_in(query: Mapping[str, str], name: str) -> int | None:
    text = query.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def catch_up(recorder: Recorder) -> None:
    """Writes the rows that are waiting, and creates the ledger if no request has done so yet."""
    recorder.flush()
    recorder.ledger.ask(lambda ledger: ledger.indexed_to())


def _time_in(query: Mapping[str, str], name: str, default: float) -> float:
    try:
        return moment(query[name]).timestamp() if name in query else default
    except ValueError as error:
        raise CallerError(400, f"{name}: {error}", param=name) from None


def _reversed_period() -> CallerError:
    return CallerError(400, "`since` is later than `until`.", param="since")


def _position_at(ledger: Ledger, when: float, pick: Callable[[list[float]], float]) -> int:
    """Finds the first position that is later than `when`. `pick` makes its time of the ends of the rows up to it."""
    oldest, newest = ledger.entries(1, oldest_first=True), ledger.entries(1)
    if not (oldest and newest):
        return 0

    def time_at(position: int) -> float:
        return pick([_end(row) for _, row in ledger.entries(SAMPLE, before=position + 1)] or [-inf])

    positions = range(oldest[0][0], newest[0][0] + 1)
    return positions.start + bisect(positions, when, key=time_at)


def _end(row: Row) -> float:
    return row.started_at + row.seconds
