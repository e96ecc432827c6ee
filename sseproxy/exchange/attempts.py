"""Gets a request its answer: from the first target that gives one."""

from collections.abc import Generator, Iterator
from functools import partial

from msgspec.structs import replace

from sseproxy.core.errors import ApiError, CallerError
from sseproxy.core.jsontext import dumps
from sseproxy.exchange.backends import Backends
from sseproxy.exchange.exchange import Exchange
from sseproxy.exchange.outbound import prepare
from sseproxy.exchange.outcome import Outcome
from sseproxy.gate.plan import ReplyPlan
from sseproxy.gate.table import Sequel, sequel
from sseproxy.operations.registry import OPERATIONS
from sseproxy.routing.router import Target
from sseproxy.upstream.reader import ResponseReader


def from_targets(exchange: Exchange, backends: Backends) -> Iterator[bytes]:
    asked, client = exchange.asked, exchange.client
    targets = backends.router.targets(asked.model, asked.fields.get(client.wire.history_field))
    targets = [each for each in targets if each.cooling_name == exchange.pinned] or targets
    refusals: list[ApiError] = []
    failures: list[ApiError] = []
    for target in targets:
        try:
            outcome = yield from _attempt(exchange, backends, target, final=target is targets[-1])
        except CallerError as refusal:  # a later target may be able to express the request
            if estimate := _stand_in(exchange, refusal, None):
                yield estimate
                return
            refusals.append(refusal.with_traceback(None))
            continue
        if not outcome.error:
            backends.cooldowns.succeeded(target.cooling_name, outcome.seconds)
            return
        if estimate := _stand_in(exchange, outcome.error, outcome.status):
            yield estimate
            return
        failures.append(outcome.error)
        if sequel(outcome.error, exchange.stream.has_output) is Sequel.TELL_CLIENT:
            break
        backends.cooldowns.failed(target.cooling_name, outcome.error.retry_after)
    raise failures[-1] if failures else refusals[0]


def from_reply(exchange: Exchange, reader: ResponseReader, plan: ReplyPlan) -> Iterator[bytes]:
    """The answer from a reply that is already at hand."""
    outcome = yield from exchange.attempt(reader, plan)
    if outcome.error:
        raise outcome.error


def _attempt(exchange: Exchange, backends: Backends, target: Target, final: bool) -> Generator[bytes, None, Outcome]:
    """No generator itself, so that the call's body is freed once it has been sent."""
    call = prepare(exchange.asked, exchange.client, target, backends, exchange.caller.header)
    plan = replace(call.plan, editors=(*call.plan.editors, *exchange.editors))
    reader = ResponseReader(partial(call.send, backends.http))
    for observer in exchange.observers:
        observer.provider_asked(call, reader)
    return exchange.attempt(reader, plan, target=target, dropped=call.dropped, final=final)


def _stand_in(exchange: Exchange, failure: ApiError, status: int | None) -> bytes | None:
    body = OPERATIONS[exchange.asked.operation].stand_in(exchange.asked, exchange.client, failure, status)
    if body is None:
        return None
    exchange.headers["x-sseproxy-estimate"] = "true"
    return exchange.answer_locally(dumps(body))
