"""The attempt loop: it asks one target after another, and a table says what follows each failure."""

from collections.abc import Generator, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from sseproxy.core.errors import ApiError, CallerError, Overflow, ProviderError
from sseproxy.core.jsontext import dumps
from sseproxy.engine.answer import Answer
from sseproxy.engine.call import Call
from sseproxy.engine.echo import Departed
from sseproxy.engine.judge import judged
from sseproxy.engine.negotiation import Hints
from sseproxy.engine.outbound import Backends, Variation, prepare
from sseproxy.engine.pump import ProviderReply
from sseproxy.engine.recording import ASKED_AGAIN, Outcome
from sseproxy.engine.resume import after_cut, can_go_on, stream_for
from sseproxy.engine.targets import TargetQueue, gives_reasons, note_reason_giver
from sseproxy.formats.failures import BROKEN_OUTPUT
from sseproxy.formats.outcome import Flawed
from sseproxy.gate.converters import ReplyPlan
from sseproxy.gate.stream import ClientStream
from sseproxy.gate.transcript import Transcript
from sseproxy.routing.router import Route, Target
from sseproxy.translate.demands import Demands
from sseproxy.upstream.reader import ResponseReader


class Fault(Enum):
    """Why an attempt gave no whole answer."""

    CANNOT_ASK = auto()  # the target's format cannot express the request, so it was not called
    NO_OPERATION = auto()  # the target lacks an operation that the gateway can estimate
    UNKNOWN_ID = auto()  # the request names an id that this account does not know
    OBJECTS = auto()  # it refused a request that another target has answered, though with a flaw
    HINT = auto()  # the target refused a hint
    PREFILL = auto()  # it refused a reply that was begun for it
    DEPARTED = auto()  # the model did not go on from where the answer broke off
    FLAW = auto()  # the provider calls its answer complete, but it is of no use
    TOO_LONG = auto()  # the prompt does not fit the model's context
    BROKEN_OUTPUT = auto()  # the provider refused its own model's answer, which any caller can provoke
    PROVIDER = auto()
    OTHER = auto()  # the caller's or the gateway's, so no other target would do better


class Sequel(Enum):
    NEXT_TARGET = auto()
    WITHOUT_HINT = auto()  # the same target again
    OVERFLOW = auto()  # the targets for prompts that are too long
    RESUME = auto()  # as `on_cut` says, on the next target or the same one
    ASK_AGAIN = auto()  # once more, unseen, on the next target or the same one; after live text, as RESUME
    WITHOUT_PREFILL = auto()  # the same target is asked in words to go on
    ESTIMATE = auto()  # the gateway answers
    TELL_CLIENT = auto()  # with an HTTP error, or with an error ending once it has a 200


class Rule(NamedTuple):
    before_output: Sequel
    after_output: Sequel
    cools: bool = False


SEQUELS = {
    Fault.CANNOT_ASK: Rule(Sequel.NEXT_TARGET, Sequel.NEXT_TARGET),
    Fault.NO_OPERATION: Rule(Sequel.ESTIMATE, Sequel.TELL_CLIENT),
    Fault.UNKNOWN_ID: Rule(Sequel.NEXT_TARGET, Sequel.RESUME),
    Fault.OBJECTS: Rule(Sequel.NEXT_TARGET, Sequel.NEXT_TARGET),
    Fault.HINT: Rule(Sequel.WITHOUT_HINT, Sequel.WITHOUT_HINT),
    Fault.PREFILL: Rule(Sequel.TELL_CLIENT, Sequel.WITHOUT_PREFILL),
    Fault.DEPARTED: Rule(Sequel.NEXT_TARGET, Sequel.RESUME),
    Fault.FLAW: Rule(Sequel.ASK_AGAIN, Sequel.ASK_AGAIN),
    Fault.TOO_LONG: Rule(Sequel.OVERFLOW, Sequel.TELL_CLIENT),
    Fault.BROKEN_OUTPUT: Rule(Sequel.NEXT_TARGET, Sequel.RESUME),
    Fault.PROVIDER: Rule(Sequel.NEXT_TARGET, Sequel.RESUME, cools=True),
    Fault.OTHER: Rule(Sequel.TELL_CLIENT, Sequel.TELL_CLIENT),
}


class _Failure(NamedTuple):
    fault: Fault
    error: ApiError
    outcome: Outcome | None = None  # None if the target was not called
    said: Transcript | None = None  # of an answer that was judged


def from_targets(backends: Backends, call: Call) -> Answer:
    assert call.route
    return Answer(call, stream_for(call, call.route), Attempts(backends, call, call.route).run)


class Attempts:
    def __init__(self, backends: Backends, call: Call, route: Route, cut: Outcome | None = None) -> None:
        """`cut` is given for an answer that another worker began."""
        self._backends, self._call, self._route = backends, call, route
        self._targets = TargetQueue(route, call.server)
        # A reply that a step rebuilds, such as a compaction, is not the answer that the request describes.
        is_judged = call.operation.can_resume and not call.editors
        self._demands = Demands(call.asked.fields, call.client) if is_judged else None
        self._resumes_left = route.max_resumes
        self._may_prefill = True
        self._cut = cut  # the first attempt that broke off after output

    def run(self, answer: Answer) -> Iterator[bytes]:
        error = self._cut.error if self._cut else None  # of the first cut, or else of the last target that was called
        hints = None
        while target := self._targets.current:
            hints = hints or Hints(self._backends.lessons, target)
            if not (failure := (yield from self._ask(target, hints, answer))):
                return
            if SEQUELS[failure.fault].cools:
                self._backends.cooldowns.failed(self._cooling_name(target), failure.error.retry_after)
                self._targets.delay(target, failure.error.retry_after)
            sequel = self._sequel(failure.fault, failure.said, answer.stream)
            if sequel is Sequel.ESTIMATE:
                yield from self._estimate(answer)
                return
            if not self._cut and (failure.outcome or not error):
                error = failure.error
            if not self._cut and answer.stream.has_output and sequel is not Sequel.ASK_AGAIN:
                self._cut = failure.outcome
            if sequel is not Sequel.WITHOUT_HINT:
                hints = None
            self._follow(sequel, answer)
        assert error
        raise error

    def _ask(self, target: Target, hints: Hints, answer: Answer) -> Generator[bytes, None, _Failure | None]:
        call, stream, cut = self._call, answer.stream, self._cut
        variation = after_cut(call, stream, cut, target, self._may_prefill) if cut else Variation(call.asked)
        try:
            source, plan = self._prepared(target, variation, hints)
        except CallerError as refusal:
            fault = Fault.NO_OPERATION if call.operation.is_lacking(refusal, None) else Fault.CANNOT_ASK
            return _Failure(fault, refusal.with_traceback(None))
        if cut:
            yield from answer.wait_until(self._targets.due(target))
        if variation.repair:
            answer.resumed(variation.repair)
        if self._demands:
            plan = judged(
                plan,
                self._demands,
                text_calls=target.provider.text_calls,
                stop_loops=self._route.stop_loops,
                is_continued=bool(cut) and stream.begun,
                will_be_replaced=lambda said: self._sequel(Fault.FLAW, said, stream) is not Sequel.TELL_CLIENT,
            )

        had_begun = stream.begun
        pump = yield from answer.attempt(source, plan, final=not (cut or self._targets.has_others))
        if not (error := pump.gate.error):
            hints.succeeded()
            self._backends.cooldowns.succeeded(self._cooling_name(target), pump.seconds)
            if call.operation.can_resume and not pump.gate.classifier.missing_finish():
                note_reason_giver(self._backends, target)
            return None
        outcome = pump.outcome()
        if isinstance(error, Flawed):
            return _Failure(Fault.FLAW, error, outcome, plan.transcript)
        is_unseen = outcome.first_output_seconds is None and stream.begun == had_begun
        fault = Fault.HINT if is_unseen and hints.refused(error) else self._fault(error, outcome, variation)
        return _Failure(fault, error, outcome)

    def _prepared(self, target: Target, variation: Variation, hints: Hints) -> tuple[ProviderReply, ReplyPlan]:
        """Only the reader holds the body, so that it is freed once it has been sent."""
        call = self._call
        outbound = prepare(call, variation, target, self._backends, hints)
        plan = replace(outbound.plan, gives_reasons=gives_reasons(self._backends, target))
        reader = ResponseReader(partial(outbound.send, self._backends.http))
        if call.capture:
            call.capture.provider_asked(outbound.plan, outbound.body, reader)
        estimate = call.operation.estimator(variation.asked, call.client, outbound.body, outbound.batches)
        return ProviderReply(reader, target, outbound.dropped, estimate), plan

    def _fault(self, error: ApiError, outcome: Outcome, variation: Variation) -> Fault:
        if self._call.operation.is_lacking(error, outcome.status):
            return Fault.NO_OPERATION
        if self._call.names_state and (outcome.status == 404 or error.code == "previous_response_not_found"):
            return Fault.UNKNOWN_ID
        if isinstance(error, Departed):
            return Fault.DEPARTED
        if isinstance(error, ProviderError):
            return Fault.BROKEN_OUTPUT if error.code in BROKEN_OUTPUT else Fault.PROVIDER
        if variation.amend and outcome.status in (400, 422):
            return Fault.PREFILL
        if self._targets.flawed not in (None, outcome.target) and (outcome.status or 0) >= 400:
            return Fault.OBJECTS
        return Fault.TOO_LONG if isinstance(error, Overflow) else Fault.OTHER

    def _sequel(self, fault: Fault, said: Transcript | None, stream: ClientStream) -> Sequel:
        """What the table says, as far as this request still allows it."""
        rule = SEQUELS[fault]
        sequel = rule.after_output if stream.has_output else rule.before_output
        if sequel is Sequel.ASK_AGAIN:
            if not said or said.has_had_effect:
                return Sequel.TELL_CLIENT
            if not stream.begun:
                return Sequel.TELL_CLIENT if self._targets.flawed else Sequel.ASK_AGAIN
            sequel = Sequel.RESUME if can_go_on(stream) else Sequel.TELL_CLIENT
        if sequel in (Sequel.RESUME, Sequel.WITHOUT_PREFILL) and not (stream.may_resume and self._resumes_left > 0):
            return Sequel.TELL_CLIENT
        return sequel

    def _follow(self, sequel: Sequel, answer: Answer) -> None:
        """Puts the target to ask next at the head of the queue, or empties the queue."""
        match sequel:
            case Sequel.NEXT_TARGET:
                self._targets.move_on()
            case Sequel.OVERFLOW:
                self._targets.overflow()
            case Sequel.RESUME:
                self._resumes_left -= 1
                self._targets.reorder_after_cut()
            case Sequel.WITHOUT_PREFILL:
                self._resumes_left -= 1
                self._may_prefill = False
            case Sequel.ASK_AGAIN:
                answer.resumed(ASKED_AGAIN)
                self._targets.reorder_after_flaw()
            case Sequel.TELL_CLIENT:
                self._targets.clear()

    def _estimate(self, answer: Answer) -> Iterator[bytes]:
        answer.headers["x-sseproxy-estimate"] = "true"
        estimate = self._call.operation.stand_in(self._call.asked, self._call.client)
        yield from answer.answer_locally(dumps(estimate))

    def _cooling_name(self, target: Target) -> str:
        return target.cooling_name(self._call.asked.operation)
