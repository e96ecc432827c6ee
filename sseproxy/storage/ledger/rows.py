"""One request as the ledger stores it."""

from operator import attrgetter

from msgspec import MsgspecError, Struct, json
from msgspec.structs import replace

from sseproxy.core.record import Attempt, Billing, Ending, Flaw, Record, Tokens

TOKEN_KINDS = ("input", "output", "cached", "cache_write", "reasoning")
MAX_NAME = 200
MAX_ID = 256
MAX_ERROR = 500
MAX_TOKENS = 10**10  # a provider can report any number, and sums have to fit 64 bits

_counts = attrgetter(*TOKEN_KINDS)


class Charge(Struct, array_like=True, frozen=True):
    """What a request takes from its key's budgets. Unlike a row's tokens and cost, it may hold estimates."""

    tokens: int
    usd: float
    unpriced_usd: float = 0  # the part of `usd` that is at the rates of `unpriced`


class Row(Struct, kw_only=True, array_like=True):
    """Stored as a JSON array in this order, so any change here makes a new format version."""

    id: str
    started_at: float
    key: str | None
    client_format: str
    upstream_format: str | None
    operation: str
    stream: bool
    local: bool
    model: str | None  # as the client asked for it
    provider: str | None  # this and `provider_model` are the last attempt's
    provider_model: str | None
    attempts: list[Attempt]
    status: int
    ending: Ending
    error: str | None
    repairs: list[str]
    dropped: list[str]
    input_tokens: int | None  # the tokens and the cost are those of all attempts
    output_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    tokens_partial: bool
    usd: float | None  # None if unknown
    first_output_seconds: float | None
    seconds: float
    # Format 1 ended here.
    tags: dict[str, str] = {}
    user: str | None = None
    caller_request_id: str | None = None
    charged: Charge | None = None  # None only in a row of format 1
    # Format 2 ended here.
    team: str | None = None
    flaw: Flaw | None = None
    answer_of: str | None = None  # the id of the request that began the kept answer

    @property
    def tokens(self) -> tuple[int, int, int, int, int]:
        """In the order of `TOKEN_KINDS`."""
        return (
            self.input_tokens or 0,
            self.output_tokens or 0,
            self.cached_tokens or 0,
            self.cache_write_tokens or 0,
            self.reasoning_tokens or 0,
        )

    @property
    def known_usd(self) -> float:
        """The cost, or if that is unknown, the part of it that is known."""
        return sum(each.usd or 0.0 for each in self.attempts) if self.usd is None else self.usd

    @property
    def charged_usd(self) -> float:
        return self.charged.usd if self.charged else self.usd or 0.0

    @property
    def flaws(self) -> list[Flaw]:
        """Those of any attempt, also where a further one gave a sound answer."""
        return list(dict.fromkeys(flaw for flaw in (*(each.flaw for each in self.attempts), self.flaw) if flaw))

    @property
    def judged(self) -> list[Attempt]:
        """The attempts that gave an answer, sound or flawed."""
        attempts = self.attempts if self.operation == "generate" else []
        return [each for each in attempts if each.flaw or each.ending in ("clean", "repaired")]

    @property
    def unpriced(self) -> bool:
        return self.usd is None or self.tokens_partial


Entry = tuple[int, Row]  # with its position in the ledger


def row_of(record: Record, unpriced_usd: float = 0) -> Row:
    attempts = [_attempt(each) for each in record.attempts]
    tokens = _sum([each.tokens for each in attempts if each.tokens]) if attempts else bounded(record.tokens)
    charged_tokens = sum(used.input + used.output for each in attempts if (used := each.estimate or each.tokens))
    return Row(
        id=record.id,
        started_at=record.started_at,
        key=record.key,
        client_format=record.client_format,
        upstream_format=record.upstream_format,
        operation=record.operation,
        stream=record.stream,
        local=record.local,
        model=record.model and printable(record.model),
        provider=attempts[-1].provider if attempts else None,
        provider_model=attempts[-1].model if attempts else None,
        attempts=attempts,
        status=record.status,
        ending=record.ending,
        error=record.error and printable(record.error, MAX_ERROR),
        repairs=[printable(each) for each in record.repairs],
        dropped=[printable(hint) for hint in record.dropped[:50]],
        input_tokens=tokens.input if tokens else None,
        output_tokens=tokens.output if tokens else None,
        cached_tokens=tokens.cached if tokens else None,
        cache_write_tokens=tokens.cache_write if tokens else None,
        reasoning_tokens=tokens.reasoning if tokens else None,
        tokens_partial=record.tokens_partial or any(map(lacks_usage, attempts)),
        usd=record.usd,
        first_output_seconds=record.first_output_seconds,
        seconds=record.seconds,
        tags={printable(name): printable(value, MAX_ID) for name, value in record.tags.items()},
        user=record.user and printable(record.user, MAX_ID),
        caller_request_id=record.caller_request_id and printable(record.caller_request_id, MAX_ID),
        charged=Charge(charged_tokens, record.charged_usd, unpriced_usd),
        team=record.team and printable(record.team),
        flaw=record.flaw,
        answer_of=record.answer_of and printable(record.answer_of, MAX_ID),
    )


def lacks_usage(attempt: Attempt) -> bool:
    """Whether the provider may bill more than the attempt shows. A price by the call or second needs no tokens."""
    return attempt.estimate is not None and (attempt.usd is None or attempt.tokens is not None)


def counts(tokens: Tokens | None) -> tuple[int, ...]:
    """In the order of `TOKEN_KINDS`."""
    return _counts(tokens or Tokens())


def _attempt(attempt: Attempt) -> Attempt:
    return replace(
        attempt,
        model=printable(attempt.model),
        error=attempt.error and printable(attempt.error, MAX_ERROR),
        request_id=attempt.request_id and printable(attempt.request_id, MAX_ID),
        tokens=bounded(attempt.tokens),
        estimate=bounded(attempt.estimate),
        billing=attempt.billing and _storable(attempt.billing),
    )


def _storable(billing: Billing) -> Billing | None:
    """A provider wrote it. One value that JSON cannot carry must not hold up a batch, or make a row unreadable."""
    try:
        return json.decode(json.encode(billing), type=Billing)
    except (MsgspecError, ValueError):
        return None


def _sum(parts: list[Tokens]) -> Tokens | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    return Tokens(**{kind: sum(getattr(part, kind) for part in parts) for kind in TOKEN_KINDS})


def bounded(tokens: Tokens | None) -> Tokens | None:
    if tokens is None or (min(given := _counts(tokens)) >= 0 and max(given) <= MAX_TOKENS):
        return tokens
    return Tokens(**{kind: min(max(getattr(tokens, kind), 0), MAX_TOKENS) for kind in TOKEN_KINDS})


def printable(text: str, limit: int = MAX_NAME) -> str:
    """Clients and providers wrote these. Control characters become escapes, which no terminal acts on."""
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
