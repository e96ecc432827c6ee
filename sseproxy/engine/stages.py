"""The seam for what happens to a request before routing."""

from collections.abc import Callable, Sequence

from sseproxy.engine.attempts import from_targets
from sseproxy.engine.backends import Backends
from sseproxy.engine.exchange import Answer, Exchange

# A stage may refuse the request by raising, rewrite it with `Exchange.accept`, or return the whole answer.
Stage = Callable[[Exchange], Answer | None]


def answer(exchange: Exchange, stages: Sequence[Stage], backends: Backends) -> Answer:
    for stage in stages:
        if (answered := stage(exchange)) is not None:
            return answered
    return from_targets(exchange, backends)
