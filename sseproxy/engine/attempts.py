"""The attempt loop: it asks one target after another, and a table says what follows each failure."""

from collections import deque
from collections.abc import Generator, Iterator
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from sseproxy.config.presets import presets
from sseproxy.core.errors import ApiError, CallerError, Overflow, ProviderError
from sseproxy.core.jsontext import dumps
from sseproxy.engine.answer import Answer
from sseproxy.engine.call import Call
from sseproxy.engine.echo import Departed
from sseproxy.engine.judge import verdict, with_mends
from sseproxy.engine.negotiation import Hints
from sseproxy.engine.outbound import Backends, Variation, prepare
from sseproxy.engine.pump import ProviderReply
from sseproxy.engine.recording import ASKED_AGAIN, Outcome
from sseproxy.engine.resume import Delays, after_cut, said_so_far, stream_for
from sseproxy.formats.failures import BROKEN_OUTPUT
from sseproxy.formats.outcome import Flawed
from sseproxy.gate.converters import ReplyPlan
from sseproxy.gate.stream import ClientStream, LiveStream
from sseproxy.gate.transcript import Transcript
from sseproxy.routing.router import Route, Target
from sseproxy.translate.demands import Demands
from sseproxy.upstream.reader import ResponseReader

MAX_REASON_GIVERS = 10_000  # clients choose model names, so the set needs a bound


class Fault(Enum):
    """Why an attempt gave no whole answer."""

    CANNOT_ASK = auto()  # the target's format cannot express the request, so it was not called
    NO_OPERATION = auto()  # the target lacks an operation that the gateway can estimate
    UNKNOWN_ID = auto()  # the request names an id that this account does not know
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
    said: Transcript | None = None


def from_targets(backends: Backends, call: Call) -> Answer:
    assert call.route
    return Answer(call, stream_for(call, call.route), Attempts(backends, call, call.route).run)


class Attempts:
    def __init__(self, backends: Backends, call: Call, route: Route, cut: Outcome | None = None) -> None:
        """`cut` is given for an answer that another worker began."""
        self._backends, self._call = backends, call
        # A reply that a step rebuilds, such as a compaction, is not the answer that the request describes.
        is_judged = call.operation.can_resume and not call.editors
        self._demands = Demands(call.asked, call.client) if is_judged else None
        self._stop_loops = route.stop_loops
        self._waiting = deque(route.targets)  # the first is the one that is being asked
        self._passed: list[Target] = []  # these get another turn after a cut
        self._overflow = route.overflow
        self._resumes_left = route.max_resumes
        self._next_repair: str | None = None  # what the record calls the next attempt's taking over
        self._delays = Delays(call.server)
        self._may_prefill = True
        self._asked_again = False
        self._hints: Hints | None = None  # what the target that is being asked has refused
        self._cut = cut  # the first attempt that broke off after output
        self._error = cut.error if cut else None  # what the client is told if no attempt ends whole

    def run(self, answer: Answer) -> Iterator[bytes]:
        if self._demands:
            answer.may_drop_request = self._demands.detach
        while self._waiting:
            target = self._waiting[0]
            if not (failure := (yield from self._ask(target, answer))):
                return
            rule = SEQUELS[failure.fault]
            sequel = rule.after_output if answer.stream.has_output else rule.before_output
            if rule.cools:
                self._backends.cooldowns.failed(self._cooling_name(target), failure.error.retry_after)
                self._delays.failed(target, failure.error.retry_after)
            if sequel is Sequel.ESTIMATE:
                answer.headers["x-sseproxy-estimate"] = "true"
                estimate = self._call.operation.stand_in(self._call.asked, self._call.client)
                yield from answer.answer_locally(dumps(estimate))
                return
            if sequel is Sequel.ASK_AGAIN:
                sequel = self._after_flaw(failure.said, answer.stream)
            self._note(failure, sequel, answer)
            self._follow(sequel, answer)
        assert self._error
        raise self._error

    def _ask(self, target: Target, answer: Answer) -> Generator[bytes, None, _Failure | None]:
        call, stream = self._call, answer.stream
        variation = (
            after_cut(call, stream, self._cut, target, self._may_prefill) if self._cut else Variation(call.asked)
        )
        hints = self._hints = self._hints or Hints(self._backends.lessons, target)
        try:
            source, plan = self._prepared(target, variation, hints)
        except CallerError as refusal:
            fault = Fault.NO_OPERATION if call.operation.is_lacking(refusal, None) else Fault.CANNOT_ASK
            return _Failure(fault, refusal.with_traceback(None))
        if self._cut:
            yield from answer.wait_until(self._delays.due(target))
        if repair := variation.repair or self._next_repair:
            answer.resumed(repair)
        self._next_repair = None
        if self._demands:
            plan = self._judged(plan, target, stream, self._demands)

        had_begun = stream.begun
        is_last = not (self._cut or self._overflow or len(self._waiting) > 1)
        outcome = yield from answer.attempt(source, plan, final=is_last)
        if not (error := outcome.error):
            hints.succeeded()
            self._note_reason(target, outcome)
            self._backends.cooldowns.succeeded(self._cooling_name(target), outcome.seconds)
            return None
        if isinstance(error, Flawed):
            return _Failure(Fault.FLAW, error, outcome, plan.transcript)
        is_unseen = outcome.first_output_seconds is None and stream.begun == had_begun
        fault = Fault.HINT if is_unseen and hints.refused(error) else self._fault(error, outcome, variation)
        return _Failure(fault, error, outcome)

    def _prepared(self, target: Target, variation: Variation, hints: Hints) -> tuple[ProviderReply, ReplyPlan]:
        """Only the reader holds the body, so that it is freed once it has been sent."""
        call = self._call
        outbound = prepare(call, variation, target, self._backends, hints)
        plan = replace(outbound.plan, gives_reasons=self._gives_reasons(target))
        reader = ResponseReader(partial(outbound.send, self._backends.http))
        if call.capture:
            call.capture.provider_asked(outbound.plan, outbound.body, reader)
        estimate = call.operation.estimator(variation.asked, call.client, outbound.body, outbound.batches)
        return ProviderReply(reader, target, outbound.dropped, estimate), plan

    def _judged(self, plan: ReplyPlan, target: Target, stream: ClientStream, demands: Demands) -> ReplyPlan:
        """Adds the mends to a plan, and the verdict that is taken before its ending is written."""
        is_translated = demands.is_respelled or plan.client.wire.family != plan.upstream.wire.family
        is_continued = bool(self._cut) and stream.begun

        def judge(said: Transcript) -> None:
            said.flaw = None if is_continued and not (said.texts or said.calls) else verdict(said, demands)
            must_fail = said.flaw and said.flaw.is_fatal and (is_translated or is_continued)
            if said.flaw and (must_fail or self._after_flaw(said, stream) is not Sequel.TELL_CLIENT):
                raise said.flaw

        if not demands.is_plain:
            plan = with_mends(plan, demands, is_translated, target.provider.text_calls)
        return replace(plan, transcript=Transcript(judge, needs_text=not demands.is_plain, stop_loops=self._stop_loops))

    def _after_flaw(self, said: Transcript | None, stream: ClientStream) -> Sequel:
        """An answer is never asked for again if that could repeat an effect."""
        if not (said and self._demands) or said.has_other_output or self._demands.writes_state:
            return Sequel.TELL_CLIENT
        if not stream.begun:
            return Sequel.TELL_CLIENT if self._asked_again else Sequel.ASK_AGAIN
        can_go_on = isinstance(stream, LiveStream) and stream.may_resume and said_so_far(stream)
        return Sequel.RESUME if can_go_on and self._resumes_left > 0 else Sequel.TELL_CLIENT

    def _gives_reasons(self, target: Target) -> bool:
        """Every hosted vendor does. The presets of servers that people run themselves have a plain HTTP address."""
        preset = presets().get(target.provider.preset or "")
        is_hosted = preset is not None and not preset.get("base_url", "").startswith("http:")
        return is_hosted or (target.name, target.model) in self._backends.reason_givers

    def _note_reason(self, target: Target, outcome: Outcome) -> None:
        if outcome.gave_reason and self._call.operation.can_resume:
            if len(self._backends.reason_givers) >= MAX_REASON_GIVERS:
                self._backends.reason_givers.clear()
            self._backends.reason_givers.add((target.name, target.model))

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
        return Fault.TOO_LONG if isinstance(error, Overflow) else Fault.OTHER

    def _note(self, failure: _Failure, sequel: Sequel, answer: Answer) -> None:
        """The client hears of the first cut, or else of the last target that was called."""
        if self._cut:
            return
        if failure.outcome or not self._error:
            self._error = failure.error
        if answer.stream.has_output and sequel is not Sequel.ASK_AGAIN:
            self._cut = failure.outcome

    def _follow(self, sequel: Sequel, answer: Answer) -> None:
        """Puts the target to ask next at the head of the queue, or empties the queue."""
        if sequel is not Sequel.WITHOUT_HINT:
            self._hints = None
        if sequel in (Sequel.RESUME, Sequel.WITHOUT_PREFILL):
            may_resume = answer.stream.may_resume and self._resumes_left > 0
            sequel = sequel if may_resume else Sequel.TELL_CLIENT
            self._resumes_left -= 1
        match sequel:
            case Sequel.NEXT_TARGET:
                self._passed.append(self._waiting.popleft())
            case Sequel.OVERFLOW:
                self._waiting = deque(self._overflow)
                self._passed, self._overflow = [], []
            case Sequel.RESUME:
                self._passed.append(self._waiting.popleft())
                self._waiting = deque(self._delays.in_order([*self._waiting, *self._passed]))
                self._passed = []
            case Sequel.ASK_AGAIN:
                flawed = self._waiting.popleft()
                targets = [*self._waiting, flawed, *self._passed]
                # Another key to the same model is no better than the same key, and one that has failed is worse.
                untried = [each for each in self._waiting if (each.name, each.model) != (flawed.name, flawed.model)]
                self._waiting = deque([*untried, *(each for each in targets if each not in untried)])
                self._passed, self._asked_again, self._next_repair = [], True, ASKED_AGAIN
            case Sequel.WITHOUT_PREFILL:
                self._may_prefill = False
            case Sequel.TELL_CLIENT:
                self._waiting.clear()

    def _cooling_name(self, target: Target) -> str:
        return target.cooling_name(self._call.asked.operation)
