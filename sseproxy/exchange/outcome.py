"""How one attempt went."""

from msgspec import Struct

from sseproxy.core.billing import Billing
from sseproxy.core.errors import ApiError, GatewayError
from sseproxy.core.record import Attempt, Ending, Tokens
from sseproxy.routing.router import Target

MAX_RECORDED_TEXT = 500


class Outcome(Struct, frozen=True, kw_only=True):
    target: Target | None  # None for a reply that the gateway did not ask for
    upstream_format: str
    status: int | None  # the provider's
    whole: bool
    error: ApiError | None
    repairs: list[str]
    dropped: list[str]
    breakdown: str | None  # the reply passed through as complete, but its own stop reason says that it failed
    request_id: str | None
    tokens: Tokens | None
    estimate: Tokens | None
    billing: Billing | None
    began: float  # on the monotonic clock
    first_output_seconds: float | None
    seconds: float

    @property
    def ending(self) -> Ending:
        if self.breakdown and self.whole:
            return "failed"
        if self.whole:
            return "repaired" if self.repairs else "clean"
        return "failed" if self.error and not isinstance(self.error, GatewayError) else "abandoned"

    @property
    def tokens_partial(self) -> bool:
        return not self.whole and bool(self.first_output_seconds or self.tokens)

    def as_attempt(self, target: Target, request_began: float, resumed: bool) -> Attempt:
        error = self.error if self.ending == "failed" else None
        return Attempt(
            provider=target.name,
            model=target.model,
            key=target.key_name,
            status=error.status if error else self.status,
            ending=self.ending,
            error=error.message[:MAX_RECORDED_TEXT] if error else self.breakdown,
            seconds=self.seconds,
            after_seconds=self.began - request_began,
            first_output_seconds=self.first_output_seconds,
            request_id=self.request_id,
            resumed=resumed,
            tokens=self.tokens,
            estimate=self.estimate,
            billing=self.billing,
        )


def total_tokens(outcomes: list[Outcome]) -> Tokens | None:
    reported = [each.tokens for each in outcomes if each.tokens]
    if len(reported) < 2:
        return reported[0] if reported else None
    return Tokens(**{kind: sum(getattr(each, kind) for each in reported) for kind in Tokens.__struct_fields__})
