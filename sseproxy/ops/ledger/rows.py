"""One request as the ledger stores it."""

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from sseproxy.core.record import Attempt, Ending, Record, Tokens

TOKEN_KINDS = ("input", "output", "cached", "cache_write", "reasoning")
MAX_NAME = 200
MAX_ERROR = 500
MAX_TOKENS = 10**10  # a provider can report any number, and sums have to fit 64 bits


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
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    tokens_partial: bool
    usd: float | None  # None if unknown
    first_output_seconds: float | None
    seconds: float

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
    def unpriced(self) -> bool:
        return self.usd is None or self.tokens_partial


def row_of(record: Record) -> Row:
    attempts = [
        replace(each, model=_text(each.model), error=each.error and _text(each.error, MAX_ERROR))
        for each in record.attempts
    ]
    tokens = _tokens(record)
    return Row(
        id=record.id,
        started_at=record.started_at,
        key=record.key,
        client_format=record.client_format,
        upstream_format=record.upstream_format,
        operation=record.operation,
        stream=record.stream,
        local=record.local,
        model=record.model and _text(record.model),
        provider=attempts[-1].provider if attempts else None,
        provider_model=attempts[-1].model if attempts else None,
        attempts=attempts,
        status=record.status,
        ending=record.ending,
        error=record.error and _text(record.error, MAX_ERROR),
        repairs=list(record.repairs),
        dropped=[_text(hint) for hint in record.dropped[:50]],
        input_tokens=tokens.input if tokens else None,
        output_tokens=tokens.output if tokens else None,
        cached_tokens=tokens.cached if tokens else None,
        cache_write_tokens=tokens.cache_write if tokens else None,
        reasoning_tokens=tokens.reasoning if tokens else None,
        tokens_partial=record.tokens_partial,
        usd=None,
        first_output_seconds=record.first_output_seconds,
        seconds=record.seconds,
    )


def _tokens(record: Record) -> Tokens | None:
    """The tokens that were used, within bounds. Counting a prompt's tokens uses none."""
    if record.tokens is None or record.operation == "count":
        return None
    counts = astuple(record.tokens)
    if min(counts) >= 0 and max(counts) <= MAX_TOKENS:
        return record.tokens
    return Tokens(**{kind: min(max(count, 0), MAX_TOKENS) for kind, count in asdict(record.tokens).items()})


def _text(text: str, limit: int = MAX_NAME) -> str:
    """Clients and providers wrote these. Control characters become escapes, which no terminal acts on."""
    text = text[:limit]
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
