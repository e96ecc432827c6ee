"""The sums that are stored beside the rows, so that no report or limit has to read the rows."""

import time
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from sseproxy.ops.ledger.rows import Row

HOUR = 3600
DAY = 86400

# days: requests by day, key, provider and model. hours: requests by hour. attempts: by hour and provider.
Series = Literal["days", "hours", "attempts"]
LABELS = ("period", "key", "provider", "model")
Bucket = tuple[Series, str, str, str, str]  # a series and its LABELS, empty where there is none
Meter = tuple[str, str]  # a period and a key: a day's meter counts tokens, and a month's dollars


class Totals(NamedTuple):
    requests: int = 0
    clean: int = 0
    repaired: int = 0
    failed: int = 0
    abandoned: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    usd: float = 0.0  # the known part of the cost
    unpriced: int = 0  # requests whose cost is not known in full


class Cutoffs(NamedTuple):
    """What lies before these is removed."""

    requests: float
    periods: dict[Series, str]
    meters: str


ENDINGS = Totals._fields[1:5]
_ONE = {ending: (1, *(int(ending == each) for each in ENDINGS)) for ending in ENDINGS}


def hour_of(moment: float) -> str:
    """Periods are UTC and sort as text: 2026-03, 2026-03-14, 2026-03-14T09."""
    return _hour_name(int(moment // HOUR))


def day_of(moment: float) -> str:
    return hour_of(moment)[:10]


def month_of(moment: float) -> str:
    return hour_of(moment)[:7]


@lru_cache(maxsize=64)
def _hour_name(hour: int) -> str:
    return time.strftime("%Y-%m-%dT%H", time.gmtime(hour * HOUR))


def added(parts: Iterable[tuple[float, ...]]) -> Totals:
    return Totals(*map(sum, zip(*parts, strict=True)))


def tally(rows: Iterable[Row]) -> dict[Bucket, Totals]:
    """What the rows add to each bucket."""
    parts: defaultdict[Bucket, list[tuple[float, ...]]] = defaultdict(list)
    for row in rows:
        hour = hour_of(row.started_at)
        part = (*_ONE[row.ending], *row.tokens, row.usd or 0.0, row.unpriced)
        parts["days", hour[:10], row.key or "", row.provider or "", row.provider_model or ""].append(part)
        parts["hours", hour, "", "", ""].append(part)
        for attempt in row.attempts:
            parts["attempts", hour, "", attempt.provider, ""].append(_ONE[attempt.ending])
    return {bucket: added(each) for bucket, each in parts.items()}


def metered(rows: Iterable[Row]) -> dict[Meter, float]:
    """What the rows add to their keys' meters."""
    groups: defaultdict[tuple[float, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row.key is not None:
            groups[row.started_at // DAY * DAY, row.key].append(row)
    amounts: defaultdict[Meter, float] = defaultdict(float)
    for (midnight, key), group in groups.items():
        amounts[day_of(midnight), key] += sum((row.input_tokens or 0) + (row.output_tokens or 0) for row in group)
        amounts[month_of(midnight), key] += sum(row.usd or 0 for row in group)
    return amounts


def expired(now: float, retention_days: int | None) -> Cutoffs:
    """Whole days go at once, so rows and totals agree. This month's meters stay whatever the retention."""
    oldest = max(now // DAY - retention_days, 0) * DAY if retention_days else 0
    yesterday = day_of(now - DAY)
    return Cutoffs(oldest, {"days": day_of(oldest), "hours": yesterday, "attempts": yesterday}, month_of(now))


def dollars(usd: float | None, unpriced: int = 0) -> str:
    """An unknown cost is never shown as zero, nor a part as the whole."""
    if usd is None or (unpriced and not usd):
        return "unknown"
    digits = 2 if usd >= 1 or not usd else 4 if usd >= 0.001 else 6
    return f"{'>' if unpriced else ''}${usd:,.{digits}f}"
