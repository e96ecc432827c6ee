"""What `sseproxy usage` and `sseproxy show` print: the ledger's totals, and single requests."""

import csv
import io
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from sseproxy.core.record import Attempt
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.rows import TOKEN_KINDS, Row, counts, lacks_usage
from sseproxy.storage.ledger.store import Story
from sseproxy.storage.ledger.totals import (
    ATTRIBUTED_LABELS,
    BREAKDOWNS,
    LABELS,
    RECENT,
    Series,
    Totals,
    added,
    day_of,
    dollars,
)

Groups = dict[tuple[str, ...], Totals]
Facts = dict[str, str | None]  # those without a value are left out

ESTIMATE = "~"
GROUPS = ("day", "key", "model", "provider", "team", "user")

_HEADINGS = [name.removesuffix("_tokens") for name in Totals._fields[:-2]]


def checked_group(name: str) -> str:
    if name in GROUPS or (name.startswith("tag:") and name != "tag:" and name.isprintable()):
        return name
    raise ValueError(f"{name!r} is not one of {', '.join(GROUPS)} and tag:NAME.")


def grouped(ledger: Ledger, by: Sequence[str], first_day: str, last_day: str) -> Groups:
    """By some of day, key, provider, model, team, user and tag:NAME. A request that lacks one has an empty label."""
    labels = [_stored_label(name) for name in by]
    plain = [label for label in labels if label in LABELS]
    daily = _smallest_series(ledger, plain, first_day, last_day)
    if plain == labels:
        return ledger.totals(daily, labels, first_day, last_day)

    # Only requests with a team, a user or tags are in a breakdown. The others are what is left of the days'
    # totals, which are read last so that they hold every request that the other reads saw.
    series = _smallest_breakdown(labels)
    attributed = [
        *ledger.totals(series, labels, first_day, last_day).items(),
        *_of_format_2(ledger, labels, first_day, last_day),
    ]
    parts: defaultdict[tuple[str, ...], list[tuple[float, ...]]] = defaultdict(list)
    for values, sums in ledger.totals(daily, plain or ["period"], first_day, last_day).items():
        known = dict(zip(plain, values, strict=False))
        parts[tuple(known.get(label, "") for label in labels)].append(sums)
    for values, sums in attributed:
        unattributed = tuple(value if label in LABELS else "" for label, value in zip(labels, values, strict=True))
        parts[unattributed].append(tuple(-amount for amount in sums))
        parts[tuple(map(_shown_value, by, values))].append(sums)
    groups = {values: added(each) for values, each in parts.items()}
    # The subtraction leaves rounding errors, and groups with nothing in them.
    rounded = {values: sums._replace(usd=abs(round(sums.usd, 9))) for values, sums in groups.items()}
    return {values: sums for values, sums in rounded.items() if any(sums)}


def _stored_label(name: str) -> str:
    if name.startswith("tag:"):
        return "tags"
    return "period" if name == "day" else name


def _smallest_breakdown(labels: list[str]) -> Series:
    """Labels are counted, since a report by two tags needs each request's tags together."""
    for series, filled in BREAKDOWNS.items():
        if Counter(labels) <= Counter(filled):
            return series
    return "by_all"


def _smallest_series(ledger: Ledger, labels: list[str], first_day: str, last_day: str) -> Series:
    """The smallest that has these labels and every request of these days."""
    if not _is_in_models(ledger, first_day):
        return "days"
    if "key" not in labels:
        return "models"
    return "keys" if set(labels) <= {"period", "key"} and _is_in_keys(ledger, first_day, last_day) else "days"


def _is_in_keys(ledger: Ledger, first_day: str, last_day: str) -> bool:
    """That series lacks the days that format 2 removed. It is read last, so new requests can only add to it."""
    expected = ledger.totals("models", ["period"], first_day, last_day)
    found = ledger.totals("keys", ["period"], first_day, last_day)
    return all(found.get(day, Totals()).requests >= sums.requests for day, sums in expected.items())


def _is_in_models(ledger: Ledger, first_day: str) -> bool:
    """That series is far smaller. It has only the latest days, and rows of format 1 only once they are indexed."""
    if first_day <= day_of(time.time() - RECENT):
        return False
    return all(row.charged for _, row in ledger.entries(1, ledger.indexed_to(), oldest_first=True))


def _of_format_2(
    ledger: Ledger, labels: list[str], first_day: str, last_day: str
) -> Iterator[tuple[tuple[str, ...], Totals]]:
    """Its requests had no team."""
    if {"user", "tags"} & set(labels):
        stored = [label for label in labels if label in ATTRIBUTED_LABELS]
        for values, sums in ledger.totals("attributed", stored, first_day, last_day).items():
            known = dict(zip(stored, values, strict=True))
            yield tuple(known.get(label, "") for label in labels), sums


def _shown_value(name: str, value: str) -> str:
    """All of a request's tags are stored as one value."""
    if not name.startswith("tag:"):
        return value
    return msgspec.json.decode(value, type=dict[str, str]).get(name.removeprefix("tag:"), "")


def usage_as_table(by: Sequence[str], groups: Groups) -> str:
    if not groups:
        return "No requests in this period.\n"
    total = added(groups.values())
    lines = [[*by, *_HEADINGS, "cost"]]
    for labels, sums in sorted(groups.items()):
        lines.append([label or "-" for label in labels] + _figures(sums))
    lines.append(["total"] + [""] * (len(by) - 1) + _figures(total))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ""
    for line in lines:
        names = map(str.ljust, line[: len(by)], widths)
        figures = map(str.rjust, line[len(by) :], widths[len(by) :])
        text += "  ".join([*names, *figures]) + "\n"
    if total.unpriced:
        text += f"\nRequests that lack a price or their full usage: {total.unpriced:,}\n"
    return text


def _figures(sums: Totals) -> list[str]:
    return [*(f"{count:,}" for count in sums[: len(_HEADINGS)]), dollars(sums.usd, sums.unpriced)]


def usage_as_json(by: Sequence[str], groups: Groups) -> str:
    return json.dumps(_entries(by, groups), indent=2) + "\n"


def usage_as_csv(by: Sequence[str], groups: Groups) -> str:
    text = io.StringIO()
    # Quoting all text keeps it whole in a spreadsheet that splits cells at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*by, *Totals._fields])
    writer.writerows(map(_cell, entry.values()) for entry in _entries(by, groups))
    return text.getvalue()


def _entries(by: Sequence[str], groups: Groups) -> list[dict[str, Any]]:
    return [
        {name: label or None for name, label in zip(by, labels, strict=True)}
        | sums._asdict()
        | {"usd": None if sums.unpriced and not sums.usd else round(sums.usd, 9)}
        for labels, sums in sorted(groups.items())
    ]


def _cell(value: Any) -> Any:
    """A spreadsheet may run text that starts with a sign such as =, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and not value[:1].isalnum() else value


def request_as_text(row: Row, story: Story | None = None) -> str:
    sections = [_section(f"Request {row.id}", _of_request(row))]
    for number, attempt in enumerate(row.attempts, 1):
        sections.append(_section(f"Attempt {number}: {attempt.target}", _of_attempt(attempt, row)))
    if story:
        sections.append(_of_story(story))
    return "\n".join(sections)


def requests_as_json(found: Sequence[tuple[Row, Story | None]]) -> str:
    return msgspec.json.format(msgspec.json.encode([request_entry(*each) for each in found])).decode()


def request_entry(row: Row, story: Story | None) -> dict[str, Any]:
    return request_fields(row) | {"kept_answer": story and _story_fields(story)}


def request_fields(row: Row) -> dict[str, Any]:
    return asdict(row) | {"charged": row.charged and asdict(row.charged), "charged_usd": row.charged_usd}


def _story_fields(story: Story) -> dict[str, Any]:
    usd = None if story.unpriced else story.usd
    requests = [request_fields(row) for row in story.rows]
    return {
        "id": story.answer_id,
        "usd": usd,
        "charged_usd": story.charged_usd,
        "requests": requests,
        "more": story.is_cut,
    }


def _of_story(story: Story) -> str:
    lines = [f"Kept answer {story.answer_id}"]
    if story.lacks_first:
        lines.append("  The request that began it has no row: it is still running, or its worker was killed.")
    for row in story.rows:
        target = f" at {row.provider}/{row.provider_model}, {cost_of(row)}" if row.attempts else ""
        deed = f"{row.key or 'a caller'} {story.role(row)}{target}"
        lines.append(f"  {clock(row.started_at)}  {row.id}  {deed}: {row.ending}")
    if story.is_cut:
        lines.append("  More requests read it. These are the newest.")
    cost, charged = dollars(story.usd, story.unpriced), dollars(story.charged_usd)
    lines.append(f"  In all it cost {cost}, and budgets were charged {charged}.")
    return "\n".join(lines)


def clock(moment: float) -> str:
    """In UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def cost_of(row: Row) -> str:
    """The rates of `unpriced` are high on purpose, so what budgets were charged at them is no estimate of the cost."""
    if row.unpriced and row.charged and row.charged.usd > row.known_usd and not row.charged.unpriced_usd:
        return ESTIMATE + dollars(row.charged.usd)
    return dollars(row.known_usd, row.unpriced)


def cost_of_attempt(attempt: Attempt, row: Row) -> str:
    """A row has one charge for all its attempts, so those that lack their usage share an estimate."""
    if not (lacks_usage(attempt) and cost_of(row).startswith(ESTIMATE)):
        return dollars(attempt.usd, lacks_usage(attempt))
    reported = sum(each.usd or 0 for each in row.attempts if not lacks_usage(each))
    estimate = ESTIMATE + dollars(row.charged_usd - reported)
    return estimate if sum(map(lacks_usage, row.attempts)) == 1 else f"part of {estimate}"


def status_of(attempt: Attempt) -> str | None:
    """The one that the provider sent. An old row has only the status that a failure stood for."""
    if attempt.sent_status is None:
        return str(attempt.status) if attempt.status and attempt.status not in (502, 504) else None
    return str(attempt.sent_status or "none")


def sequel_of(attempt: Attempt, row: Row) -> str | None:
    """What came of an attempt that did not reach its end."""
    place = next(place for place, each in enumerate(row.attempts) if each is attempt)
    later = row.attempts[place + 1 :]
    if attempt.resumed and later:
        successor = next((each for each in later if each.first_output_seconds is not None), later[-1])
        repairs = " or ".join(each for each in ("continued", "restarted") if each in row.repairs)
        sequel = f"{repairs} the answer" if repairs else "was asked for the rest"
        return f"It broke off after output, and {successor.target} {sequel}."
    if attempt.ending == "abandoned":
        return "The client left before it ended." if row.ending == "abandoned" else "The gateway stopped it."
    return None


def _of_request(row: Row) -> Facts:
    first_output = "" if row.first_output_seconds is None else f", first output after {row.first_output_seconds:.2f} s"
    estimated = row.charged if row.unpriced else None
    return {
        "started": f"{clock(row.started_at)} UTC",
        "ending": f"{row.ending}, status {row.status}" + (", answered by the gateway" if row.local else ""),
        "error": row.error,
        "flaw": row.flaw,
        "asked": f"{row.operation} in the {row.client_format} format" + (", streamed" if row.stream else ""),
        "model": row.model,
        "key": row.key,
        "team": row.team,
        "user": row.user,
        "tags": ", ".join(f"{name}={value}" for name, value in row.tags.items()),
        "caller's id": row.caller_request_id,
        "time": f"{row.seconds:.2f} s{first_output}",
        "tokens": None if row.input_tokens is None else _tokens(row.tokens),
        "cost": cost_of(row),
        "budgets charged": f"{estimated.tokens:,} tokens and {dollars(estimated.usd)}" if estimated else None,
        "repairs": ", ".join(row.repairs),
        "dropped": ", ".join(row.dropped),
    }


def _of_attempt(attempt: Attempt, row: Row) -> Facts:
    status = f", status {sent}" if (sent := status_of(attempt)) else ""
    facts = {
        "ending": attempt.ending + status,
        "error": attempt.error,
        "then": sequel_of(attempt, row),
        "flaw": attempt.flaw,
        "provider's key": attempt.key,
        "provider's id": attempt.request_id,
        "time": f"{attempt.seconds:.2f} s",
    }
    if row.charged:  # format 1 kept nothing more
        facts["time"] = f"{attempt.seconds:.2f} s, from {attempt.after_seconds:.2f} s into the request"
        facts["tokens"] = _tokens(counts(attempt.tokens)) if attempt.tokens else None
        facts["estimate"] = _tokens(counts(attempt.estimate)) if attempt.estimate else None
        facts["cost"] = cost_of_attempt(attempt, row)
    return facts


def _tokens(amounts: Iterable[int]) -> str:
    named = zip(TOKEN_KINDS, amounts, strict=True)
    return ", ".join(f"{count:,} {kind}" for kind, count in named if count or kind in ("input", "output"))


def _section(heading: str, facts: Facts) -> str:
    return "\n".join([heading, *(f"  {name:<17}{value}" for name, value in facts.items() if value)])
