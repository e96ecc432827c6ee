"""One attempt on one target, and what it says about that target's health."""

from collections.abc import Callable
from functools import partial

from sseproxy.core.errors import ProviderError
from sseproxy.engine.backends import Backends
from sseproxy.engine.exchange import Attempting, Exchange
from sseproxy.engine.negotiation import Hints
from sseproxy.engine.outbound import Variation, prepare
from sseproxy.engine.outcome import Outcome
from sseproxy.engine.pump import Source
from sseproxy.operations.registry import OPERATIONS
from sseproxy.routing.router import Target
from sseproxy.translate.estimate import prompt_tokens
from sseproxy.upstream.reader import ResponseReader


def call_target(
    exchange: Exchange, backends: Backends, target: Target, *, final: bool, variation: Variation | None = None
) -> Attempting:
    """Raises a `CallerError` at once if the target cannot take the request."""
    hints = Hints(backends.lessons, target)
    attempt = partial(_attempt, exchange, backends, target, variation or Variation(asked=exchange.asked), hints, final)
    return _negotiated(exchange, attempt(), attempt, hints)


def _negotiated(exchange: Exchange, first: Attempting, again: Callable[[], Attempting], hints: Hints) -> Attempting:
    """Asks again for as long as the target refuses a hint."""
    had_begun = exchange.stream.begun
    outcome = yield from first
    while outcome.error and hints.refused(outcome.error):
        if outcome.first_output_seconds is not None or exchange.stream.begun != had_begun:
            break  # the client has a part of this reply
        outcome = yield from again()
    if not outcome.error:
        hints.succeeded()
    return outcome


def _attempt(
    exchange: Exchange, backends: Backends, target: Target, variation: Variation, hints: Hints, final: bool
) -> Attempting:
    """No generator itself, so that the call's body is freed once it has been sent."""
    call = prepare(variation, exchange.client, target, backends, exchange.caller.header, exchange.editors, hints)
    reader = ResponseReader(partial(call.send, backends.http))
    for observer in exchange.observers:
        observer.provider_asked(call, reader)
    estimate = partial(OPERATIONS[exchange.asked.operation].estimate, prompt_tokens(call.body))
    source = Source(reader, target, call.dropped, estimate)
    return exchange.attempt(source, call.plan, final=final)


def note_health(backends: Backends, target: Target, outcome: Outcome) -> None:
    if not outcome.error:
        backends.cooldowns.succeeded(target.cooling_name, outcome.seconds)
    elif isinstance(outcome.error, ProviderError):
        backends.cooldowns.failed(target.cooling_name, outcome.error.retry_after)
