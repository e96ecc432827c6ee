"""How one attempt went."""

from msgspec import Struct

from sseproxy.core.errors import ApiError, GatewayError
from sseproxy.core.record import Billing, Ending, Tokens
from sseproxy.routing.router import Target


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
        return not self.whole and bool(self.first_output_seconds or self.tokens)
