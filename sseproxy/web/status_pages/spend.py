"""What was spent in any period, and by whom."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from sseproxy.accounting.reports import Groups, grouped, usage_as_csv
from sseproxy.core.errors import CallerError
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.totals import Totals, added
from sseproxy.storage.location import StoreError
from sseproxy.web.queries import FILTERS, days_in, groups_in
from sseproxy.web.status_pages.rendering import Site, render

CHOICES = ("key", "team", "user", "model", "provider")
ROWS = 100  # the CSV has them all
COLOURS = 5  # groups that the chart tells apart
MAX_SPLIT = 200  # with more groups, reading each one's days would take too long
MAX_BARS = 100
MAX_TAGS = 50

ONE_DAY = timedelta(days=1)


class Bar(NamedTuple):
    period: str  # a day or a month
    sums: Totals
    parts: list[float]  # the dollars of each group that has a colour, and then of the rest


def spend_page(site: Site, query: Mapping[str, str]) -> tuple[str, int]:
    today = datetime.now(UTC).date()
    form = {"by": "key", "since": query.get("since", ""), "until": query.get("until", ""), "choices": CHOICES}
    try:
        (by, *_), first, last = _asked(query)
        form |= {"by": by, "since": first.isoformat(), "until": last.isoformat()}
        with site.recorder.ledger.reader() as ledger:
            figures = _figures(ledger, by, first, last)
    except CallerError as error:
        return render("spend.html", site, None, periods=_periods(today), mistake=error.message, **form), 400
    except StoreError as error:
        return render("spend.html", site, str(error), periods=_periods(today), **form), 503
    return render("spend.html", site, None, periods=_periods(today), **form | figures), 200


def spend_csv(ledger: Ledger, query: Mapping[str, str]) -> tuple[str, str]:
    """Returns the text and a name for its file."""
    by, first, last = _asked(query)
    groups = grouped(ledger, by, first.isoformat(), last.isoformat())
    return usage_as_csv(by, groups), f"spend-{first}-{last}.csv"


def _asked(query: Mapping[str, str]) -> tuple[list[str], date, date]:
    """Reads the grouping and the days. The last day defaults to today, and the first to the start of that month."""
    by = groups_in([query.get("by") or "key"])
    _, last = days_in({"until": query.get("until", "")}, last=datetime.now(UTC).date())
    first, last = days_in(query, last.replace(day=1), last)
    return by, first, last


def _periods(today: date) -> dict[str, tuple[date, date]]:
    monday, last_months_end = today - today.weekday() * ONE_DAY, today.replace(day=1) - ONE_DAY
    return {
        "Today": (today, today),
        "Last week": (monday - 7 * ONE_DAY, monday - ONE_DAY),
        "This month": (today.replace(day=1), today),
        "Last month": (last_months_end.replace(day=1), last_months_end),
        "This year": (today.replace(month=1, day=1), today),
    }


def _figures(ledger: Ledger, by: str, first: date, last: date) -> dict[str, Any]:
    days = first.isoformat(), last.isoformat()
    groups, daily = _read(ledger, by, *days)
    ranked = sorted(groups.items(), key=lambda each: (-each[1].usd, -each[1].requests, each[0]))
    coloured = [name for (name,), sums in ranked[:COLOURS] if sums.usd] if len(groups) <= MAX_SPLIT else []
    day_after = last + ONE_DAY if last < date.max else last
    period = {"since": first, "until": day_after}  # the list of requests leaves out its `until`
    return {
        "choices": dict.fromkeys([*CHOICES, *_tags(ledger, *days), by]),
        "total": added(groups.values()),
        "groups": [(name, sums, _filter(by, name, period)) for (name,), sums in ranked[:ROWS]],
        "count": len(groups),
        "coloured": coloured,
        "bars": _bars(daily, coloured, first, last) if daily else [],
    }


def _read(ledger: Ledger, by: str, first: str, last: str) -> tuple[Groups, Groups]:
    """Returns the sums by group, and the sums by day and group. With very many groups, the second are by day alone."""
    if by in ("key", "user"):
        groups = grouped(ledger, [by], first, last)
        return groups, grouped(ledger, ["day", by] if len(groups) <= MAX_SPLIT else ["day"], first, last)
    daily, parts = grouped(ledger, ["day", by], first, last), defaultdict(list)
    for labels, sums in daily.items():
        parts[labels[1:]].append(sums)
    return {labels: added(each) for labels, each in parts.items()}, daily


def _tags(ledger: Ledger, first: str, last: str) -> list[str]:
    labels = [*ledger.totals("by_tag", ["tags"], first, last), *ledger.totals("attributed", ["tags"], first, last)]
    names = {name for (label,) in labels for name in msgspec.json.decode(label, type=dict[str, str])}
    return [f"tag:{name}" for name in sorted(names)[:MAX_TAGS]]


def _filter(by: str, name: str, period: Mapping[str, object]) -> dict[str, Any]:
    """Returns the query that lists a group's requests, or an empty one if no filter finds them."""
    if name and by.startswith("tag:"):
        return {"tag": f"{by.removeprefix('tag:')}={name}", **period}
    return {FILTERS[by]: name, **period} if name and by in FILTERS else {}


def _bars(daily: Groups, coloured: list[str], first: date, last: date) -> list[Bar]:
    """Each day has a bar. In a long period each month has one, from the first with a request to the last."""
    count = (last - first).days + 1
    if count <= MAX_BARS:
        periods = [(first + number * ONE_DAY).isoformat() for number in range(count)]
    else:
        periods = _months(date.fromisoformat(min(daily)[0]), date.fromisoformat(max(daily)[0]))
    sums: defaultdict[str, list[Totals]] = defaultdict(list)
    parts = {period: [0.0] * (len(coloured) + 1) for period in periods}
    for labels, each in daily.items():
        period = labels[0][: len(periods[0])]
        sums[period].append(each)
        group = labels[-1]
        part = coloured.index(group) if group in coloured else -1
        parts[period][part] += each.usd
    return [Bar(period, added(sums[period]), parts[period]) for period in periods]


def _months(first: date, last: date) -> list[str]:
    numbers = range(first.year * 12 + first.month - 1, last.year * 12 + last.month)
    return [f"{number // 12:04}-{number % 12 + 1:02}" for number in numbers]
