"""What `sseproxy usage` and `sseproxy show` print: the ledger's totals, and single requests."""

import csv
import io
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from sseproxy.core.record import Attempt
from sseproxy.storage.ledger.interface import Ledger
from sseproxy.storage.ledger.rows import TOKEN_KINDS, Row, counts
from sseproxy.storage.ledger.totals import LABELS, Totals, added, dollars

Groups = dict[tuple[str, ...], Totals]
Facts = dict[str, str | None]  # those without a value are left out

_HEADINGS = [name.removesuffix("_tokens") for name in Totals._fields[:-2]]


def grouped(ledger: Ledger, by: Sequence[str], first_day: str, last_day: str) -> Groups:
    """By some of day, key, provider, model, user and tag:NAME. A request that lacks one has an empty label for it."""
    labels = ["period" if name == "day" else "tags" if name.startswith("tag:") else name for name in by]
    plain = [label for label in labels if label in LABELS]
    if plain == labels:
        return ledger.totals("days", labels, first_day, last_day)

    # Only requests with a user or tags are in the attributed series. The others are what is left of the days'
    # totals, which are read second so that they hold every request that the first read saw.
    attributed = ledger.totals("attributed", labels, first_day, last_day)
    parts: defaultdict[tuple[str, ...], list[tuple[float, ...]]] = defaultdict(list)
    for values, sums in ledger.totals("days", plain or ["period"], first_day, last_day).items():
        known = dict(zip(plain, values, strict=False))
        parts[tuple(known.get(label, "") for label in labels)].append(sums)
    for values, sums in attributed.items():
        unattributed = tuple(value if label in LABELS else "" for label, value in zip(labels, values, strict=True))
        parts[unattributed].append(tuple(-amount for amount in sums))
        parts[tuple(map(_label, by, values))].append(sums)
    groups = {values: added(each) for values, each in parts.items()}
    rounded = {values: sums._replace(usd=abs(round(sums.usd, 9))) for values, sums in groups.items()}
    return {values: sums for values, sums in rounded.items() if any(sums)}


def _label(name: str, value: str) -> str:
    if not name.startswith("tag:"):
        return value
    return msgspec.json.decode(value, type=dict[str, str]).get(name.removeprefix("tag:"), "")


def usage_as_table(by: Sequence[str], groups: Groups) -> str:
    if not groups:
        return "No requests in this period.\n"
    total = added(groups.values())
    lines = [(*by, *_HEADINGS, "cost")]
    for labels, sums in [*sorted(groups.items()), (("total", *[" "] * (len(by) - 1)), total)]:
        counts = (f"{count:,}" for count in sums[: len(_HEADINGS)])
        lines.append((*(label or "-" for label in labels), *counts, dollars(sums.usd, sums.unpriced)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{'<' if index < len(by) else '>'}{width}}}" for index, width in enumerate(widths))
    text = "".join(layout.format(*line) + "\n" for line in lines)
    if total.unpriced:
        text += f"\nRequests that lack a price or their full usage: {total.unpriced:,}\n"
    return text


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


def request_as_text(row: Row) -> str:
    sections = [_section(f"Request {row.id}", _of_request(row))]
    for number, attempt in enumerate(row.attempts, 1):
        sections.append(_section(f"Attempt {number}: {attempt.target}", _of_attempt(attempt, row)))
    return "\n".join(sections)


def requests_as_json(rows: Sequence[Row]) -> str:
    entries = [asdict(row) | {"charged": row.charged and asdict(row.charged)} for row in rows]
    return msgspec.json.format(msgspec.json.encode(entries)).decode()


def _of_request(row: Row) -> Facts:
    first_output = "" if row.first_output_seconds is None else f", first output after {row.first_output_seconds:.2f} s"
    estimated = row.charged if any(each.estimate for each in row.attempts) else None
    return {
        "started": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(row.started_at)),
        "ending": f"{row.ending}, status {row.status}" + (", answered by the gateway" if row.local else ""),
        "error": row.error,
        "asked": f"{row.operation} in the {row.client_format} format" + (", streamed" if row.stream else ""),
        "model": row.model,
        "key": row.key,
        "user": row.user,
        "tags": ", ".join(f"{name}={value}" for name, value in row.tags.items()),
        "caller's id": row.caller_request_id,
        "time": f"{row.seconds:.2f} s{first_output}",
        "tokens": None if row.input_tokens is None else _tokens(row.tokens),
        "cost": dollars(row.known_usd, row.unpriced),
        "budgets charged": f"{estimated.tokens:,} tokens and {dollars(estimated.usd or None)}" if estimated else None,
        "repairs": ", ".join(row.repairs),
        "dropped": ", ".join(row.dropped),
    }


def _of_attempt(attempt: Attempt, row: Row) -> Facts:
    status = f", status {attempt.status}" if attempt.status else ""
    facts = {
        "ending": attempt.ending + status + (", and the next attempt took over" if attempt.resumed else ""),
        "error": attempt.error,
        "provider's key": attempt.key,
        "provider's id": attempt.request_id,
        "time": f"{attempt.seconds:.2f} s",
    }
    if row.charged:  # format 1 kept nothing more
        facts["time"] = f"{attempt.seconds:.2f} s, from {attempt.after_seconds:.2f} s into the request"
        facts["tokens"] = _tokens(counts(attempt.tokens)) if attempt.tokens else None
        facts["estimate"] = _tokens(counts(attempt.estimate)) if attempt.estimate else None
        facts["cost"] = dollars(attempt.usd, attempt.estimate is not None)
    return facts


def _tokens(amounts: Iterable[int]) -> str:
    named = zip(TOKEN_KINDS, amounts, strict=True)
    return ", ".join(f"{count:,} {kind}" for kind, count in named if count or kind in ("input", "output"))


def _section(heading: str, facts: Facts) -> str:
    return "\n".join([heading, *(f"  {name:<17}{value}" for name, value in facts.items() if value)])
