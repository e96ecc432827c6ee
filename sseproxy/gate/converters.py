"""Turns a provider's frames into the client's bytes. The gate decides when, and a converter knows how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from sseproxy.core.errors import ApiError, bad_answer
from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event, Finish, Reply, Start
from sseproxy.core.jsontext import Json, dumps
from sseproxy.core.model import Native, Part, Thinking
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Writer
from sseproxy.formats.outcome import Flawed
from sseproxy.formats.sequencer import MISSHAPEN, Sequencer
from sseproxy.framing import sse
from sseproxy.framing.bodies import AnyDeframer
from sseproxy.framing.frame import Deframer, Frame, Shape
from sseproxy.gate.transcript import Transcript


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
    transcript: Transcript | None = None  # for a reply that is judged


class Converter(ABC):
    def __init__(self, plan: ReplyPlan, classifier: Classifier, writer: Writer) -> None:
        self.plan, self.classifier, self.writer = plan, classifier, writer
        self.dropped: list[str] = []
        self.stopped = False  # an editor has ended the answer early
        is_unedited = plan.same_family and not plan.editors
        self._listener = Listener(plan, classifier, plan.transcript) if plan.transcript and is_unedited else None

    def convert(self, frame: Frame, data: Json | None) -> bytes:
        return b""

    @abstractmethod
    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        """The success ending, given the frame that brought it about, if any."""


class StreamForwarder(Converter):
    """Forwards a stream to a streaming client of the same family."""

    def convert(self, frame: Frame, data: Json | None) -> bytes:
        if self._listener and data:
            self._listener.read(frame, data)
        return self.writer.forward(frame, data)

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        if self._listener:
            self._listener.end(frame, data, is_forwarded=True)
        finish = self.classifier.missing_finish()
        return (sse.write(finish) if finish else b"") + self.writer.terminator(frame)


class BodyForwarder(Converter):
    """Forwards a JSON body to a JSON client of the same family."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        if not (frame and data and frame.shape is Shape.BODY):
            raise bad_answer("did not answer with a JSON body")
        if self._listener:
            self._listener.end(frame, data, is_forwarded=True)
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
        self._transcript = None if self._listener else plan.transcript
        if self._transcript:
            self._transcript.dropped = self.dropped
            self._sequencer.notes_media = not self._transcript.demands.json_output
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
        if self._listener:
            self._listener.read(frame, data)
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
        for editor in self._editors:
            editor.is_cut_short = finish.reason in ("length", "filtered")
        events = self._edited(flush=True)
        finish = replace(finish, tokens=finish.tokens or self.classifier.tokens)
        for editor in self._editors:
            finish = editor.finish(finish)
        self.classifier.repairs += [*self._sequencer.repairs, *(each.repair for each in self._editors if each.repair)]
        if self._listener:
            self._listener.end(None, None, is_forwarded=False)
        elif self._transcript:
            _complete(self._transcript, self._sequencer, self.classifier, finish)
        last += self._written(events)
        if self.plan.asked.stream:
            return last + self.writer.finish(finish)
        return dumps(self.writer.body(Reply(self._start, self._parts, finish)))

    def _edited(self, flush: bool) -> list[Event]:
        events = self._sequencer.take()
        for index, event in enumerate(events):  # every event comes here, and comprehensions cost more than these loops
            if type(event) is not Delta:
                events[index] = self._attributed(event)
        if self._transcript:
            self._transcript.hear(events)
        for editor in self._editors:
            given, events = events, []
            for event in given:
                events += editor.edit(event)
            if flush:
                events += editor.flush()
            self.stopped = self.stopped or editor.stopped
        if self._transcript:
            self._transcript.keep(events)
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


class _UneditedBlocks(Sequencer):
    """The client gets what has no neutral form too, so it is a block in its place and not a note in the text."""

    def drop(self, what: str, *, visibly: bool = False) -> None:
        self.whole(Native(kind=what))


class Listener:
    """Fills in the transcript of a reply that its client gets unedited. A reply that it cannot read may still be sound.

    Where any text will do, it stops reading at the first words, and begins again only at a call or a breakdown.
    """

    def __init__(self, plan: ReplyPlan, classifier: Classifier, transcript: Transcript) -> None:
        self._classifier, self._transcript = classifier, transcript
        self._sequencer = _UneditedBlocks("", same_format=False, object_arguments=False)
        self._decoder = plan.upstream.decoder(self._sequencer)
        self._bytes_left = plan.max_folded_bytes
        self._is_readable = True

    def read(self, frame: Frame, data: Json) -> None:
        transcript, classifier = self._transcript, self._classifier
        is_needed = transcript.needs_text or not transcript.has_answer or classifier.calling or classifier.breakdown
        if not (is_needed and self._is_readable):
            return
        self._bytes_left -= len(frame.raw)
        try:
            if self._bytes_left < 0:
                self._give_up(None)
            elif frame.shape is Shape.BODY:
                self._decoder.body(data)
            else:
                self._decoder.frame(data)
        except (ApiError, *MISSHAPEN) as error:
            self._give_up(error)
        events = self._sequencer.take()
        transcript.hear(events)
        transcript.keep(events)

    def end(self, frame: Frame | None, data: Json | None, is_forwarded: bool) -> None:
        if frame and data:
            self.read(frame, data)
        try:
            finish = self._decoder.end() if self._is_readable else None
        except (ApiError, *MISSHAPEN) as error:
            finish = None
            self._give_up(error)
        self._transcript.keep(self._sequencer.take())
        if is_forwarded and self._sequencer.repairs:
            problem = "repeated a tool call's arguments, so that their pieces do not join"
            self._transcript.flaw = Flawed("bad_call", problem)
        _complete(self._transcript, self._sequencer, self._classifier, finish)

    def _give_up(self, error: Exception | None) -> None:
        self._is_readable = self._transcript.is_blank = False
        if isinstance(error, Flawed):
            self._transcript.flaw = Flawed(error.flaw, error.problem, is_complete=True)


def _complete(transcript: Transcript, sequencer: Sequencer, classifier: Classifier, finish: Finish | None) -> None:
    transcript.finish, transcript.stop_word, transcript.tokens = finish, sequencer.stop_word, classifier.tokens
    transcript.flaw = transcript.flaw or sequencer.broken_call
    transcript.on_complete(transcript)


def unreadable(plan: ReplyPlan, frame: Frame | None) -> ApiError:
    if frame and frame.raw.lstrip().startswith(b"<"):
        return read_failure(plan.upstream.wire, frame.raw)
    return bad_answer(f"sent {frame.shape.value if frame else 'an answer'} that is cut short or not in its format")
