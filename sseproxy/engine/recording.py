"""What a request's attempts add to its record."""

from collections.abc import Callable

from msgspec.structs import replace

from sseproxy.core.record import Attempt, Record, Tokens
from sseproxy.engine.outcome import Outcome
from sseproxy.routing.router import Target

MAX_RECORDED_TEXT = 500
MAX_DROPPED = 100
_CALLERS_WORDS = ("model", "target", "error", "user", "caller_request_id")

Secrets = Callable[[], tuple[str, ...]]


def with_outcomes(record: Record, outcomes: list[Outcome], began: float, secrets_now: Secrets) -> Record:
    """`record` has what is known of the request itself, and `began` is its start on the monotonic clock."""
    if not outcomes:
        return record
    last = outcomes[-1]
    attempts = [_attempt(each, each.target, began, secrets_now) for each in outcomes if each.target]
    repairs = [] if record.local and not last.whole else last.repairs
    ending, error = record.ending, record.error
    if last.whole:
        repairs = [*dict.fromkeys(each.resumed_by for each in outcomes if each.resumed_by), *repairs]
        if last.breakdown:
            ending, error = "failed", last.breakdown
    return replace(
        record,
        upstream_format=last.upstream_format,
        target=attempts[-1].target if attempts else None,
        attempts=attempts,
        ending="repaired" if ending == "clean" and repairs else ending,
        error=error,
        repairs=repairs,
        dropped=[each[:100] for each in last.dropped[:MAX_DROPPED]],
        tokens=_total([each.tokens for each in outcomes if each.tokens]),
        tokens_partial=any(each.tokens_partial for each in outcomes),
    )


def without_key(record: Record, key: str) -> Record:
    """Some clients send their own key as the user's id, or by mistake as the model."""
    if key not in f"{record.model} {record.user} {record.caller_request_id} {record.tags}":
        return record

    def cleaned(text: str) -> str:
        return text.replace(key, "[redacted]")

    texts = {name: cleaned(text) for name in _CALLERS_WORDS if (text := getattr(record, name))}
    attempts = [replace(each, model=cleaned(each.model)) for each in record.attempts]
    return replace(record, **texts, attempts=attempts, tags={name: cleaned(text) for name, text in record.tags.items()})


def _attempt(outcome: Outcome, target: Target, request_began: float, secrets_now: Secrets) -> Attempt:
    error, request_id = outcome.error if outcome.ending == "failed" else None, outcome.request_id
    if request_id and any(secret in request_id for secret in secrets_now()):
        request_id = None
    return Attempt(
        provider=target.name,
        model=target.model,
        key=target.key_name,
        status=error.status if error else outcome.status,
        ending=outcome.ending,
        error=error.message[:MAX_RECORDED_TEXT] if error else outcome.breakdown,
        seconds=outcome.seconds,
        after_seconds=outcome.began - request_began,
        first_output_seconds=outcome.first_output_seconds,
        request_id=request_id,
        resumed=bool(outcome.resumed_by) and outcome.first_output_seconds is not None,
        tokens=outcome.tokens,
        estimate=outcome.estimate,
        billing=outcome.billing,
    )


def _total(reported: list[Tokens]) -> Tokens | None:
    if len(reported) < 2:
        return reported[0] if reported else None
    return Tokens(**{kind: sum(getattr(each, kind) for each in reported) for kind in Tokens.__struct_fields__})
