"""How one attempt went."""

from msgspec import Struct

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
    had_output: bool
    repairs: list[str]
    dropped: list[str]
    tokens: Tokens | None
    seconds: float

    @property
    def ending(self) -> Ending:
        if self.whole:
            return "repaired" if self.repairs else "clean"
        return "failed" if self.error and not isinstance(self.error, GatewayError) else "abandoned"

    @property
    def tokens_partial(self) -> bool:
        return not self.whole and bool(self.had_output or self.tokens)

    def as_attempt(self, target: Target) -> Attempt:
        error = self.error if self.ending == "failed" else None
        return Attempt(
            provider=target.name,
            model=target.model,
            key=target.key_name,
            status=error.status if error else self.status,
            ending=self.ending,
            error=error.message[:MAX_RECORDED_TEXT] if error else None,
            seconds=self.seconds,
            tokens=self.tokens,
        )
