"""How each attempt went, and what the attempts add to the request's record."""

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.core.errors import ApiError, GatewayError
from sseproxy.core.record import Attempt, Billing, Ending, Flaw, Record, Tokens
from sseproxy.engine.call import Call
from sseproxy.operations.tariffs import Estimate
from sseproxy.routing.router import Target

MAX_RECORDED_TEXT = 500
MAX_DROPPED = 100
ASKED_AGAIN = "asked_again"
_CALLERS_WORDS = ("model", "target", "error", "user", "caller_request_id")


class Outcome(Struct, frozen=True, kw_only=True):
    target: Target | None  # None for a reply that the gateway did not ask for
    upstream_format: str
    status: int | None  # the provider's
    whole: bool  # the client gets its ending
    is_complete: bool  # it was read to its end, even if a flaw kept its ending from the client
    error: ApiError | None
    repairs: list[str]
    dropped: list[str]
    breakdown: str | None  # the reply passed through as complete, but its stop reason or a flaw says that it failed
    flaw: Flaw | None
    request_id: str | None
    tokens: Tokens | None
    estimate: Estimate
    billing: Billing | None
    began: float  # on the monotonic clock
    first_output_seconds: float | None
    seconds: float
    silent_seconds: float
    resumed_by: str | None  # the repair, if a further attempt followed

    @property
    def ending(self) -> Ending:
        if self.breakdown and self.whole:
            return "failed"
        if self.whole:
            return "repaired" if self.repairs else "clean"
        return "failed" if self.error and not isinstance(self.error, GatewayError) else "abandoned"

    @property
    def tokens_partial(self) -> bool:
        return not self.is_complete and bool(self.first_output_seconds or self.tokens)


def with_outcomes(record: Record, outcomes: list[Outcome], call: Call) -> Record:
    """`record` has what is known of the request itself."""
    if not outcomes:
        return record
    last = outcomes[-1]
    attempts = [_attempt(each, each.target, call) for each in outcomes if each.target]
    repairs = [] if record.local and not last.whole else last.repairs
    ending, error = record.ending, record.error
    flaws = [each.flaw for each in outcomes if each.flaw]
    if last.whole:
        repairs = [*dict.fromkeys(each.resumed_by for each in outcomes if each.resumed_by), *repairs]
        if last.breakdown:
            ending, error = "failed", last.breakdown[:MAX_RECORDED_TEXT]
    return replace(
        record,
        upstream_format=last.upstream_format,
        target=attempts[-1].target if attempts else None,
        attempts=attempts,
        ending="repaired" if ending == "clean" and repairs else ending,
        error=error,
        flaw=last.flaw if last.whole or not flaws else flaws[-1],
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


def _attempt(outcome: Outcome, target: Target, call: Call) -> Attempt:
    ending = outcome.ending
    error = outcome.error if ending == "failed" else None
    problem = error.message if error else outcome.breakdown
    request_id = outcome.request_id
    if request_id and any(secret in request_id for secret in call.secrets()):
        request_id = None
    return Attempt(
        provider=target.name,
        model=target.model,
        key=target.key_name,
        status=error.status if error and not outcome.flaw else outcome.status,
        sent_status=outcome.status or 0,
        ending=ending,
        error=problem and problem[:MAX_RECORDED_TEXT],
        flaw=outcome.flaw,
        seconds=outcome.seconds,
        after_seconds=outcome.began - call.began,
        first_output_seconds=outcome.first_output_seconds,
        silent_seconds=outcome.silent_seconds if ending == "abandoned" else 0,
        request_id=request_id,
        resumed=outcome.resumed_by not in (None, ASKED_AGAIN) and outcome.first_output_seconds is not None,
        tokens=outcome.tokens,
        estimate=outcome.estimate.tokens,
        units=outcome.estimate.units,
        billing=outcome.billing if call.operation.is_billed else Billing(usd=0.0),
    )


def _total(reported: list[Tokens]) -> Tokens | None:
    if len(reported) < 2:
        return reported[0] if reported else None
    return Tokens(**{kind: sum(getattr(each, kind) for each in reported) for kind in Tokens.__struct_fields__})
