"""One row of the ledger as text or JSON."""

import time
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import asdict

from sseproxy.core.record import Attempt
from sseproxy.storage.ledger.rows import TOKEN_KINDS, Row, counts
from sseproxy.storage.ledger.totals import dollars

Facts = dict[str, str | None]  # those without a value are left out


def as_text(row: Row) -> str:
    sections = [_section(f"Request {row.id}", _of_request(row))]
    for number, attempt in enumerate(row.attempts, 1):
        sections.append(_section(f"Attempt {number}: {attempt.target}", _of_attempt(attempt, row)))
    return "\n".join(sections)


def as_json(rows: Sequence[Row]) -> str:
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
