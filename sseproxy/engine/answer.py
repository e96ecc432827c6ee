"""A reply whose bytes come from providers, each attempt's through a gate of its own."""

import time
from collections.abc import Callable, Generator, Iterator
from functools import partial

from sseproxy.core.errors import ApiError
from sseproxy.core.record import Flaw, Record
from sseproxy.engine import headers
from sseproxy.engine.call import Call, ClientLeft
from sseproxy.engine.pump import TICK, ProviderReply, Pump, shutting_down
from sseproxy.engine.recording import with_outcomes
from sseproxy.engine.reply import Reply, connection_reset
from sseproxy.gate.converters import ReplyPlan
from sseproxy.gate.gate import Gate
from sseproxy.gate.stream import ClientStream
from sseproxy.routing.router import Target
from sseproxy.upstream.reader import ResponseReader


class Answer(Reply):
    """`attempts` makes the attempts and gives their writes. What it raises becomes an HTTP error or an error ending."""

    def __init__(self, call: Call, stream: ClientStream, attempts: Callable[["Answer"], Iterator[bytes]]) -> None:
        super().__init__(call, attempts(self))
        self.stream = stream
        self.flaw: Flaw | None = None  # of the answer whose ending the client gets; set before `on_whole`
        self._pumps: list[Pump] = []
        self._silent_since = call.began

    @property
    def forwarded_from(self) -> Target | None:
        """The target whose own answer the client is getting, with that target's ids."""
        pump = self._pumps[-1] if self._pumps else None
        is_forwarded = pump and pump.gate.plan.same_family and not pump.gate.plan.editors
        return pump.source.target if pump and is_forwarded else None

    @property
    def is_sound(self) -> bool:
        """It is whole, has no flaw, and is no breakdown that passed through as an answer."""
        broke_down = self._pumps and self._pumps[-1].gate.classifier.breakdown
        return self.ending is not None and not (self.flaw or broke_down)

    def attempt(self, source: ProviderReply, plan: ReplyPlan, *, final: bool) -> Generator[bytes, None, Pump]:
        """Runs one provider's reply through a gate. `final` says that no other could take its place."""
        stream = self.stream
        self._pumps.append(pump := Pump(source, Gate(plan, stream), self.call))
        writes = pump.run(self._silent_since, final)
        for written in writes:
            is_output = self._before_write(final)
            yield written
            if is_output:
                break
        yield from writes
        self._silent_since = pump.heard_by_client_at
        if stream.ending is not None:
            self.flaw = pump.flaw.flaw if pump.flaw else None
            self._note_whole(stream.ending)
            self._before_write(final)
            yield stream.take()
        elif error := pump.gate.error:
            error.scrub(self.call.secrets())
            pump.close()
        return pump

    def wait_until(self, due: float) -> Iterator[bytes]:
        """Keeps the client's stream alive between two attempts."""
        caller, keepalive = self.call.caller, self.call.server.keepalive
        while (now := time.monotonic()) < due:
            if caller.has_left and caller.has_left():
                raise ClientLeft
            if now >= caller.stop_at():
                raise shutting_down()
            if now < self._silent_since + keepalive:
                time.sleep(min(due, now + TICK, self._silent_since + keepalive) - now)
                continue
            self._before_write(final=False)
            yield self.stream.keepalive(final=False)
            self._silent_since = time.monotonic()

    def resumed(self, repair: str) -> None:
        """The last attempt broke off, and a further one is about to take over."""
        self._pumps[-1].resumed_by = repair

    def _before_write(self, final: bool) -> bool:
        """Settles what the first writes settle. Says whether the client is getting output."""
        stream = self.stream
        if self.status is None:
            self._settle(200)
            if stream.begun or stream.ending is not None or (final and not stream.may_resume):
                self._add_providers_headers()
        if not (stream.has_output and stream.begun):
            return False
        if self._first_output_seconds is None:
            self._first_output_seconds = time.monotonic() - self.call.began
            said = self._pumps[-1].gate.plan.transcript if self._pumps else None
            if not stream.may_resume and (not said or said.detach()):
                self._drop_request()
        return True

    def _add_providers_headers(self) -> None:
        if self._pumps:
            source = self._pumps[-1].source
            is_raw = self.status == 200 and self.call.asked.raw
            self.headers |= headers.to_client(source.reader.headers, source.target, is_raw, self.call.secrets)

    def _failure(self, error: ApiError) -> Iterator[bytes]:
        if self.status is None:
            self._add_providers_headers()
            yield from super()._failure(error)
        elif self.call.asked.raw:
            yield self.stream.take()
            raise connection_reset()  # audio has no error ending, so the client must not get HTTP's last chunk
        else:
            yield from self.stream.fail(error)

    def _with_attempts_so_far(self, record: Record) -> Record:
        return with_outcomes(record, [pump.so_far() for pump in self._pumps], self.call)

    def _completed(self, record: Record) -> Record:
        for pump in self._pumps:
            pump.close()
        return with_outcomes(record, [pump.outcome() for pump in self._pumps], self.call)


def from_reader(reader: ResponseReader, plan: ReplyPlan, call: Call) -> Answer:
    """The answer from a provider's reply that is already at hand."""
    return Answer(call, ClientStream(call.client, call.asked), partial(_only_attempt, ProviderReply(reader), plan))


def _only_attempt(source: ProviderReply, plan: ReplyPlan, answer: Answer) -> Iterator[bytes]:
    pump = yield from answer.attempt(source, plan, final=True)
    if pump.gate.error:
        raise pump.gate.error
