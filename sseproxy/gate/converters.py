"""Turns a provider's frames into the client's bytes. The gate decides when, and a converter knows how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.core.errors import ApiError, bad_answer
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, dumps
from sseproxy.core.model import Part, Thinking
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Writer
from sseproxy.formats.sequencer import MISSHAPEN, Sequencer
from sseproxy.framing import sse
from sseproxy.framing.bodies import AnyDeframer
from sseproxy.framing.frame import Deframer, Frame, Shape


class ReplyPlan(Struct, kw_only=True, frozen=True):
    """Says how one provider's reply is to reach one client."""

    asked: ClientRequest
    client: Format
    upstream: Format
    same_family: bool  # so the family's own fields may pass through
    asked_stream: bool  # the provider was asked for a stream
    max_event_bytes: int
    max_folded_bytes: int
    classifier: Callable[[ReplyPlan], Classifier]
    converter: Callable[[ReplyPlan, Shape], type[Converter]]  # chosen when the reply's shape is known
    deframer: type[Deframer] = AnyDeframer
    editors: tuple[Callable[[], Editor], ...] = ()  # for a reply that is rebuilt
    issuer: str = ""  # who signs the reply's reasoning
    gives_reasons: bool = False  # the model is known to say why it stopped, so a terminator alone proves nothing


class Converter(ABC):
    def __init__(self, plan: ReplyPlan, classifier: Classifier, writer: Writer) -> None:
        self.plan, self.classifier, self.writer = plan, classifier, writer
        self.dropped: list[str] = []
        self.stopped = False  # an editor has ended the answer early

    def convert(self, frame: Frame, data: Json | None) -> bytes:
        return b""

    @abstractmethod
    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        """The success ending, given the frame that brought it about, if any."""


class Forwarder(Converter):
    """Gives the client the provider's own bytes."""

    _audit: CallAudit | None = None

    def _read_calls(self, frame: Frame | None, data: Json | None) -> None:
        if frame and data and self.classifier.calling:
            self._audit = self._audit or CallAudit(self.plan)
            self._audit.read(frame, data)

    def _judge_calls(self, frame: Frame | None, data: Json | None) -> None:
        self._read_calls(frame, data)
        if self._audit:
            self.classifier.breakdown = self.classifier.breakdown or self._audit.fault()


class StreamForwarder(Forwarder):
    """Forwards a stream to a streaming client of the same family."""

    def convert(self, frame: Frame, data: Json | None) -> bytes:
        if self.classifier.calling:
            self._read_calls(frame, data)
        return self.writer.forward(frame, data)

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        self._judge_calls(frame, data)
        finish = self.classifier.missing_finish()
        return (sse.write(finish) if finish else b"") + self.writer.terminator(frame)


class BodyForwarder(Forwarder):
    """Forwards a JSON body to a JSON client of the same family."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        if not (frame and data and frame.shape is Shape.BODY):
            raise bad_answer("did not answer with a JSON body")
        self._judge_calls(frame, data)
        return self.writer.forward_body(frame, data)


class Rebuilder(Converter):
    """Rebuilds a reply from neutral events: to translate it, fold a stream into a body, or unfold a body."""

    def __init__(self, plan: ReplyPlan, classifier: Classifier, writer: Writer) -> None:
        super().__init__(plan, classifier, writer)
        self._same_family = plan.same_family
        self._sequencer = Sequencer(
            f"call_{plan.asked.id}_", same_format=self._same_family, object_arguments=plan.client.wire.object_arguments
        )
        self.dropped = self._sequencer.dropped
        self._decoder = plan.upstream.decoder(self._sequencer)
        self._editors = [make() for make in plan.editors]
        self._size = 0
        self._start = Start()
        self._parts: list[Part] = []

    def convert(self, frame: Frame, data: Json | None) -> bytes:
        if data is None:
            return b""
        self._size += len(frame.raw)
        if self._size > self.plan.max_folded_bytes:
            raise bad_answer(f"sent more than max_folded_bytes ({self.plan.max_folded_bytes}) to rebuild")
        try:
            if frame.shape is Shape.BODY:
                self._decoder.body(data)
            else:
                self._decoder.frame(data)
        except MISSHAPEN:
            raise unreadable(self.plan, frame) from None
        return self._written(self._edited(flush=False))

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        last = self.convert(frame, data) if frame else b""
        try:
            finish = Finish() if self.stopped else self._decoder.end()
        except MISSHAPEN:
            raise unreadable(self.plan, frame) from None
        self.classifier.breakdown = self.classifier.breakdown or self._sequencer.broken_call
        self.classifier.repairs += self._sequencer.repairs
        events = self._edited(flush=True)
        finish = replace(finish, tokens=finish.tokens or self.classifier.tokens)
        for editor in self._editors:
            finish = editor.finish(finish)
        last += self._written(events)
        if self.plan.asked.stream:
            return last + self.writer.finish(finish)
        return dumps(self.writer.body(Reply(self._start, self._parts, finish)))

    def _edited(self, flush: bool) -> list[Event]:
        events = [event if type(event) is Delta else self._attributed(event) for event in self._sequencer.take()]
        for editor in self._editors:
            events = [edited for event in events for edited in editor.edit(event)]
            if flush:
                events += editor.flush()
            self.stopped = self.stopped or editor.stopped
        return events

    def _attributed(self, event: Event) -> Event:
        """Another family's id means nothing to the client, and its reasoning must say who signed it."""
        if isinstance(event, Start):
            return replace(event, id=event.id if self._same_family else None, tokens=self.classifier.tokens)
        if isinstance(event, BlockStart | BlockEnd) and isinstance(event.part, Thinking) and not self._same_family:
            return type(event)(replace(event.part, issuer=self.plan.issuer))
        return event

    def _written(self, events: list[Event]) -> bytes:
        if self.plan.asked.stream:
            return b"".join(map(self.writer.event, events))
        for event in events:
            if isinstance(event, Start):
                self._start = event
            elif isinstance(event, BlockEnd):
                self._parts.append(event.part)
        return b""


class CallAudit:
    """Checks the tool calls of a reply that passes through, for the record only.

    It reads from the first call on, so that a reply without one costs nothing.
    """

    def __init__(self, plan: ReplyPlan) -> None:
        self._sequencer = Sequencer("", same_format=False, object_arguments=False)
        self._decoder = plan.upstream.decoder(self._sequencer)
        self._bytes_left = plan.max_folded_bytes
        self._readable = True

    def read(self, frame: Frame, data: Json) -> None:
        self._bytes_left -= len(frame.raw)
        self._readable = self._readable and self._bytes_left >= 0
        if self._readable:
            decode = self._decoder.body if frame.shape is Shape.BODY else self._decoder.frame
            try:
                decode(data)
            except (ApiError, *MISSHAPEN):  # a reply that cannot be rebuilt may still be sound
                self._readable = False
            self._sequencer.take()

    def fault(self) -> str | None:
        """Returns what is wrong with the calls of the complete reply, if anything."""
        if self._readable:
            with suppress(ApiError, *MISSHAPEN):
                self._decoder.end()
        if self._sequencer.repairs:
            return bad_answer("repeated a tool call's arguments, so that their pieces do not join").message
        return self._sequencer.broken_call


def unreadable(plan: ReplyPlan, frame: Frame | None) -> ApiError:
    if frame and frame.raw.lstrip().startswith(b"<"):
        return read_failure(plan.upstream.wire, frame.raw)
    return bad_answer(f"sent {frame.shape.value if frame else 'an answer'} that is cut short or not in its format")
