"""Gets a request its answer: from the first target that gives one."""

from collections import deque

from msgspec.structs import replace

from sseproxy.core.errors import ApiError, CallerError
from sseproxy.core.jsontext import dumps
from sseproxy.engine.backends import Backends
from sseproxy.engine.calls import call_target, note_health
from sseproxy.engine.exchange import Answer, Exchange
from sseproxy.engine.outcome import Outcome
from sseproxy.engine.policy import resume, stream_for
from sseproxy.engine.pump import Source
from sseproxy.gate.converters import ReplyPlan
from sseproxy.gate.table import Sequel, sequel
from sseproxy.operations.registry import OPERATIONS
from sseproxy.routing.router import Route
from sseproxy.upstream.reader import ResponseReader


def from_targets(exchange: Exchange, backends: Backends) -> Answer:
    route = _route(exchange, backends)
    exchange.first_choice = route.first_choice
    if exchange.reserve:
        exchange.reserve(exchange, route.targets[0])
    exchange.stream = stream_for(route, exchange.stream, exchange.server.max_folded_bytes)
    targets, overflow = route.targets, route.overflow
    waiting = deque(targets)
    failure: ApiError | None = None
    while waiting:
        target = waiting.popleft()
        try:
            attempt = call_target(exchange, backends, target, final=not (waiting or overflow))
        except CallerError as refusal:  # a later target may be able to express the request
            if estimate := _stand_in(exchange, refusal, None):
                yield [estimate]
                return
            failure = failure or refusal.with_traceback(None)
            continue
        outcome = yield from attempt
        if outcome.error and (estimate := _stand_in(exchange, outcome.error, outcome.status)):
            yield [estimate]
            return
        if _lacks_state(exchange, outcome):
            failure = outcome.error
            continue
        note_health(backends, target, outcome)
        if not (failure := outcome.error):
            return
        match sequel(failure, exchange.stream.has_output):
            case Sequel.OVERFLOW_TARGETS:
                targets, waiting, overflow = overflow or targets, deque(overflow), []
            case Sequel.ON_CUT:
                after = len(targets) - len(waiting)
                yield from resume(exchange, backends, outcome, targets[after:] + targets[:after], route.max_resumes)
                return
            case Sequel.TELL_CLIENT:
                break
    assert failure
    raise failure


def from_reply(exchange: Exchange, reader: ResponseReader, plan: ReplyPlan) -> Answer:
    """The answer from a reply that is already at hand."""
    outcome = yield from exchange.attempt(Source(reader), plan, final=True)
    if outcome.error:
        raise outcome.error


def _route(exchange: Exchange, backends: Backends) -> Route:
    asked = exchange.asked
    history = asked.fields.get(exchange.client.wire.history_field)
    route = backends.router.route(asked.model, history, OPERATIONS[asked.operation].may_replace)
    if pinned := exchange.pinned:
        return replace(route, targets=pinned, overflow=[], first_choice=pinned[0].name)
    return route


def _lacks_state(exchange: Exchange, outcome: Outcome) -> bool:
    """The request names an id that this account does not know. Another may, and this one is not unwell."""
    if not (exchange.names_state and outcome.error) or exchange.stream.has_output:
        return False
    return outcome.status == 404 or outcome.error.code == "previous_response_not_found"


def _stand_in(exchange: Exchange, failure: ApiError, status: int | None) -> bytes | None:
    body = OPERATIONS[exchange.asked.operation].stand_in(exchange.asked, exchange.client, failure, status)
    if body is None:
        return None
    exchange.headers["x-sseproxy-estimate"] = "true"
    return exchange.answer_locally(dumps(body))
