"""The sums that are stored beside the rows, so that no report or limit has to read the rows."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from operator import sub
from typing import Any, Literal, NamedTuple

import msgspec

from sseproxy.storage.ledger.rows import Charge, Row, counts, printable

HOUR = 3600
DAY = 86400
RECENT = 32 * DAY  # no coarser series reaches further back

# days: requests by day, key, provider and model. hours: requests by hour. attempts: by hour and provider.
# resumed: those attempts that broke off and were taken over.
# answers, flawed: the attempts that gave an answer, and those whose answer had a flaw, by day, provider and model.
# by_all: like days, but also by user, tags and team, and only of the requests that have any of these.
# by_team, by_user, by_tag: parts of that with fewer labels, so that the usual reports read few sums.
# attributed: what format 2 wrote in place of those four. It has no team, and is only read.
# models, keys, months: the days again but coarser, and only the latest, so that the pages read few sums. They are
# by day, provider and model; by day and key; and by month and key. Format 2 kept only two days of keys.
Series = Literal[
    "days", "hours", "attempts", "resumed", "answers", "flawed", "models", "keys", "months",
    "by_all", "by_team", "by_user", "by_tag", "attributed",
]  # fmt: skip
LABELS = ("period", "key", "provider", "model")
ATTRIBUTED_LABELS = (*LABELS, "user", "tags")  # the tags as one JSON object
ALL_LABELS = (*ATTRIBUTED_LABELS, "team")
BREAKDOWNS: dict[Series, tuple[str, ...]] = {  # the labels that each one fills in; the smallest come first
    "by_team": ("period", "key", "team"),
    "by_user": ("period", "key", "user"),
    "by_tag": ("period", "tags"),  # a request counts once for each of its tags
    "by_all": ALL_LABELS,
}
Bucket = tuple[str, ...]  # a series and its labels, empty where there is none
Meter = tuple[str, str]  # a period and a key


class Meters(NamedTuple):
    """What a key has used. Each is named after the limit that it is held against."""

    usd_per_month: Meter
    usd_per_day: Meter
    tokens_per_day: Meter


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
# The first fields of `Totals`: for one request with this ending, and for none.
_ONE = {ending: (1, *(int(ending == each) for each in ENDINGS)) for ending in ENDINGS}
_NONE = (0,) * (1 + len(ENDINGS))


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


def added(parts: Collection[tuple[Any, ...]]) -> Totals:
    if len(parts) == 1:  # as most are when there are many keys
        return Totals(*next(iter(parts)))
    return Totals(*map(sum, zip(*parts, strict=True)))


def team_account(team: str) -> str:
    """What stands for a team where meters and rates name a key. The tab keeps it apart from a key's name."""
    return f"team\t{printable(team)}"


def meters_of(key: str, moment: float) -> Meters:
    day = day_of(moment)
    return Meters((day[:7], key), (f"{day}$", key), (day, key))


def on_meters(key: str, moment: float, charge: Charge) -> Iterator[tuple[Meter, float]]:
    return zip(meters_of(key, moment), (charge.usd, charge.usd, charge.tokens), strict=True)


def unpriced_part(meter: Meter) -> Meter:
    """The meter of what a meter of dollars was charged at the rates of `unpriced`."""
    period, key = meter
    return f"{period}?", key


def tally(rows: Iterable[Row]) -> dict[Bucket, Totals]:
    """What the rows add to each bucket."""
    parts: defaultdict[Bucket, list[tuple[float, ...]]] = defaultdict(list)
    for row in rows:
        hour = hour_of(row.started_at)
        for provider, model, part in _by_target(row):
            labels = (hour[:10], row.key or "", provider, model)
            parts["days", *labels].append(part)
            parts["hours", hour, "", "", ""].append(part)
            for bucket in _breakdowns(row, *labels):
                parts[bucket].append(part)
        for attempt in row.judged:
            parts["answers", hour[:10], "", attempt.provider, attempt.model].append(_ONE[attempt.ending])
            if attempt.flaw:
                parts["flawed", hour[:10], "", attempt.provider, attempt.model].append(_ONE[attempt.ending])
        for attempt in row.attempts:
            parts["attempts", hour, "", attempt.provider, ""].append(_ONE[attempt.ending])
            if attempt.resumed:
                parts["resumed", hour, "", attempt.provider, ""].append(_ONE[attempt.ending])
    sums = _added_up(parts)
    return sums | coarser(sums)


def _breakdowns(row: Row, day: str, key: str, provider: str, model: str) -> Iterator[Bucket]:
    user, team = row.user or "", row.team or ""
    if team:
        yield "by_team", day, key, "", "", "", "", team
    if user:
        yield "by_user", day, key, "", "", user, "", ""
    for name, value in row.tags.items():
        yield "by_tag", day, "", "", "", "", _as_label({name: value}), ""
    if team or user or row.tags:
        yield "by_all", day, key, provider, model, user, _as_label(row.tags), team


def coarser(sums: dict[Bucket, Totals]) -> dict[Bucket, Totals]:
    """The series that follow from the days."""
    parts: defaultdict[Bucket, list[tuple[float, ...]]] = defaultdict(list)
    for (series, day, key, provider, model, *_), part in sums.items():
        if series == "days":
            parts["models", day, "", provider, model].append(part)
            parts["keys", day, key, "", ""].append(part)
            parts["months", day[:7], key, "", ""].append(part)
    return _added_up(parts)


def _added_up(parts: dict[Bucket, list[tuple[float, ...]]]) -> dict[Bucket, Totals]:
    return {bucket: added(each) for bucket, each in parts.items()}


def _by_target(row: Row) -> Iterator[tuple[str, str, tuple[float, ...]]]:
    """A request counts for its last target, but each attempt's tokens and cost go to the target that billed them."""
    rest: tuple[float, ...] = (*row.tokens, row.known_usd)
    unpriced = row.unpriced  # counted once, for the first target that is to blame
    for attempt in row.attempts[:-1]:
        if attempt.tokens or attempt.usd or attempt.estimate:
            used = (*counts(attempt.tokens), attempt.usd or 0.0)
            to_blame = unpriced and (attempt.usd is None or attempt.estimate is not None)
            yield attempt.provider, attempt.model, (*_NONE, *used, int(to_blame))
            rest, unpriced = tuple(map(sub, rest, used)), unpriced and not to_blame
    yield row.provider or "", row.provider_model or "", (*_ONE[row.ending], *rest, int(unpriced))


def _as_label(tags: dict[str, str]) -> str:
    return msgspec.json.encode(tags, order="sorted").decode()


def metered(rows: Iterable[Row]) -> dict[Meter, float]:
    """What the rows add to the meters of their keys and teams."""
    amounts: defaultdict[Meter, float] = defaultdict(float)
    for row in rows:
        if not row.charged:
            continue
        for account in accounts_of(row):
            for meter, amount in on_meters(account, row.started_at, row.charged):
                amounts[meter] += amount
            if row.charged.unpriced_usd:
                meters = meters_of(account, row.started_at)
                for meter in meters.usd_per_month, meters.usd_per_day:
                    amounts[unpriced_part(meter)] += row.charged.unpriced_usd
    return amounts


def without_lost(rows: Sequence[Row], lost: Sequence[Row]) -> tuple[list[Row], dict[Meter, float]]:
    """The rows to store, and what to add to the meters, when some of the requests were written as lost already.

    Their worker was only paused. They get no second row, and are charged what they used beyond the estimate.
    """
    ids, paid = {row.id for row in lost}, metered(lost)
    others = [row for row in rows if row.id not in ids]
    amounts = metered(others)
    for meter, amount in metered(row for row in rows if row.id in ids).items():
        amounts[meter] = amounts.get(meter, 0) + max(amount - paid.get(meter, 0), 0)
    return others, amounts


def accounts_of(row: Row) -> list[str]:
    return [each for each in (row.key, row.team and team_account(row.team)) if each]


def expired(now: float, retention_days: int | None) -> Cutoffs:
    """Whole days go at once, so rows and totals agree. This month's meters stay whatever the retention.

    Last month's stay for two more days, in case the clock is a little ahead.
    """
    oldest = max(now // DAY - retention_days, 0) * DAY if retention_days else 0
    first_day, yesterday, month = day_of(oldest), day_of(now - DAY), month_of(now - 2 * DAY)
    recent_day = max(first_day, day_of(now - RECENT))
    periods: dict[Series, str] = {
        "days": first_day,
        "attributed": first_day,
        **dict.fromkeys(BREAKDOWNS, first_day),
        "models": recent_day,
        "keys": recent_day,
        "answers": recent_day,
        "flawed": recent_day,
        "months": month,
        "hours": yesterday,
        "attempts": yesterday,
        "resumed": yesterday,
    }
    return Cutoffs(oldest, periods, month)


def dollars(usd: float | None, unpriced: int = 0) -> str:
    """An unknown cost is never shown as zero, nor a part as the whole."""
    if usd is None or (unpriced and not usd):
        return "unknown"
    amount = f"{usd:,.2f}"
    if 0 < usd < 0.1:  # cents would hide most of it, so it gets two significant digits
        rounded = float(f"{usd:.2g}")
        amount = f"{rounded:.9f}".rstrip("0").ljust(len(amount), "0")
    return f"{'>' if unpriced else ''}${amount}"
