"""A gateway's steps, in the order in which a call meets them."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from sseproxy.accounting.prices import Prices
from sseproxy.accounting.recorder import Recorder
from sseproxy.core.record import Record
from sseproxy.engine import admission
from sseproxy.engine.attempts import from_targets
from sseproxy.engine.call import Call
from sseproxy.engine.defaults import add_output_limit
from sseproxy.engine.engine import Engine, Next, Sink, Step, chained, report
from sseproxy.engine.holders import keep_to_holder
from sseproxy.engine.kept.answers import KeptAnswers
from sseproxy.engine.kept.background import Background
from sseproxy.engine.kept.cache import use_cache
from sseproxy.engine.kept.takeover import TakenOver
from sseproxy.engine.local import reply_locally
from sseproxy.engine.outbound import Backends
from sseproxy.engine.reply import Reply
from sseproxy.engine.slots import Slots
from sseproxy.engine.stored import StoredResponses
from sseproxy.monitoring.captures import Capture
from sseproxy.monitoring.traces import Tracer
from sseproxy.operations.conversations import CANCEL_RESPONSE, DELETE_ANSWER
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.responses.store import Store


def gateway_engine(
    *,
    backends: Backends,
    slots: Slots,
    recorder: Recorder,
    store: Store | None,
    answers: AnswerStore | None,
    tracer: Tracer | None,
    hook: Step | None,
    answer_hook: Step | None,
    sinks: Sequence[Sink],
) -> Engine:
    config, router = backends.config, backends.router
    server, prices, stored = config.server, Prices(config), StoredResponses(store, backends)
    has_cache = any(model.cache for model in config.models.values())

    recording: list[Step | None] = [
        slots.track,
        partial(report, sinks),
        answer_hook,
        partial(_trace, tracer) if tracer else None,
        partial(_record, recorder, prices),
        partial(_capture, config.folder / server.captures) if server.captures else None,
    ]
    routing: list[Step] = [
        partial(add_output_limit, router),
        partial(_route, backends),
        partial(keep_to_holder, store),
    ]
    # A take-over has been admitted already, and has passed the hook. Like any further attempt, it is not refused.
    taking_over: list[Step | None] = [*recording, slots.take, stored.serve, *routing]
    kept = KeptAnswers(answers, chained(taking_over, partial(TakenOver, backends)))

    steps: list[Step | None] = [
        kept.detach,
        *recording,
        admission.check_head,
        partial(_check_limits, recorder, kept),
        partial(_take_slot, slots),
        admission.receive_body,
        partial(admission.check_model, router),
        kept.limit_readers,
        kept.join,
        stored.open_for_hook if hook else None,
        hook,
        kept.look_up,
        Background(kept, store, backends).serve,
        kept.keep_request,
        partial(use_cache, kept, stored, router) if has_cache else None,
        stored.serve,
        reply_locally if server.local_replies else None,
        *routing,
        partial(admission.reserve_budget, recorder, prices),
    ]
    return Engine(steps, partial(from_targets, backends))


def _check_limits(recorder: Recorder, kept: KeptAnswers, call: Call, next: Next) -> Reply:
    """A retry may rejoin an answer that is paid for. If it does not, `reserve_budget` still refuses it."""
    if call.operation.needs_budget and not kept.may_rejoin(call):
        return admission.check_limits(recorder, call, next)
    return admission.check_rates(recorder, call, next)


def _take_slot(slots: Slots, call: Call, next: Next) -> Reply:
    """An answer can be stopped when all slots are taken."""
    return next(call) if call.operation in (DELETE_ANSWER, CANCEL_RESPONSE) else slots.take(call, next)


def _record(recorder: Recorder, prices: Prices, call: Call, next: Next) -> Reply:
    """Prices the record, and gives it to the ledger and the metrics. The outer steps get it with its costs."""

    def priced(record: Record) -> None:
        assert reply
        reply.record = recorder.record(record, prices)

    def so_far() -> Record:
        return (reply or Reply(call, ())).so_far()  # there is none yet while the body is read, or a hook runs

    reply: Reply | None = None
    recorder.watch(call.id, so_far, prices)
    reply = next(call)
    reply.on_record.append(priced)
    return reply


def _trace(tracer: Tracer, call: Call, next: Next) -> Reply:
    reply = next(call)
    reply.on_record.append(partial(tracer.add, header=call.caller.header))
    return reply


def _capture(folder: Path, call: Call, next: Next) -> Reply:
    def captured(writes: Iterator[bytes]) -> Iterator[bytes]:
        for data in writes:
            capture.client_told(data)
            yield data

    secrets, keys = call.secrets, call.caller.keys
    capture = Capture(folder, call.server.max_capture_bytes, lambda: (*secrets(), *keys))
    reply = next(replace(call, capture=capture))
    reply.writes = captured(reply.writes)
    reply.on_record.append(partial(capture.save, reply.call.asked))
    return reply


def _route(backends: Backends, call: Call, next: Next) -> Reply:
    """A request that names a provider's own state has its route already."""
    return next(call if call.route else replace(call, route=backends.route_for(call)))
