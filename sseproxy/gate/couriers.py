"""The ways in which a provider's frames become the client's bytes. The gate says when; a courier knows how."""

from abc import ABC, abstractmethod

from msgspec import Struct

from sseproxy.errors import bad_answer
from sseproxy.events import BlockEnd, BlockStart, Delta, Event, Reply, Start
from sseproxy.formats.base import Ask, Format, Watcher, Writer, count
from sseproxy.framing import Frame, Shape, sse
from sseproxy.jsontext import Json, dumps
from sseproxy.model import Call, Part, Thinking
from sseproxy.sequencer import Sequencer
from sseproxy.translate import Aliases

_BODY = Shape.BODY  # looking up a member of an enum is slow


class Leg(Struct, kw_only=True):
    """One provider's answer, on its way to one client."""

    ask: Ask
    client: Format
    upstream: Format
    asked_stream: bool  # of the provider
    max_event_bytes: int
    max_folded_bytes: int
    issuer: str = ""
    aliases: Aliases | None = None
    secrets: tuple[str, ...] = ()
    repairs: list[str] = []
    dropped: list[str] = []

    @property
    def same_family(self) -> bool:
        return self.client.wire.family == self.upstream.wire.family


class Courier(ABC):
    def __init__(self, leg: Leg, watcher: Watcher, writer: Writer) -> None:
        self.leg, self.watcher, self.writer = leg, watcher, writer

    def carry(self, frame: Frame, data: Json | None) -> bytes:
        return b""

    @abstractmethod
    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        """The success ending, given the frame that brought it about, if any."""


def courier_for(shape: Shape, leg: Leg) -> type[Courier]:
    if shape is Shape.ELEMENT and not leg.upstream.wire.streams_arrays:
        raise bad_answer("answered with a JSON array, which its format does not have")
    whole = shape is Shape.BODY
    if leg.ask.operation != "generate":
        return Verbatim if leg.same_family or leg.ask.operation == "embed" else Recount
    if whole == leg.asked_stream:
        leg.repairs.append("json_instead_of_stream" if whole else "stream_instead_of_json")
    if leg.same_family and whole != leg.ask.stream:
        return Verbatim if whole else Forward
    return Rebuild


class Forward(Courier):
    """A stream for a stream of the same family."""

    def __init__(self, leg: Leg, watcher: Watcher, writer: Writer) -> None:
        super().__init__(leg, watcher, writer)
        self.carry = writer.forward  # type: ignore[method-assign]

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        finish = self.watcher.missing_finish()
        return (sse.write(finish) if finish else b"") + self.writer.terminator(frame)


class Verbatim(Courier):
    """A JSON body for a JSON client of the same family."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        if not (frame and data and frame.shape is Shape.BODY):
            raise bad_answer("did not answer with a JSON body")
        return self.writer.forward_body(frame, data)


class Recount(Courier):
    """A token count in the client's words."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        return dumps({self.leg.client.wire.count_field: count(data, self.leg.upstream.wire.count_field)})


class Rebuild(Courier):
    """Through neutral events: to translate, to fold a stream into a body, or to unfold a body."""

    def __init__(self, leg: Leg, watcher: Watcher, writer: Writer) -> None:
        super().__init__(leg, watcher, writer)
        strict = leg.client.wire.object_arguments
        self._out = Sequencer(f"call_{leg.ask.id}_", leg.dropped, same_format=leg.same_family, object_arguments=strict)
        self._decoder = leg.upstream.decoder(self._out)
        self._size = 0
        self._start = Start()
        self._parts: list[Part] = []
        self._wrapped = False  # the open block is a free-text call, which the provider wraps in JSON

    def carry(self, frame: Frame, data: Json | None) -> bytes:
        if data is None:
            return b""
        self._size += len(frame.raw)
        if self._size > self.leg.max_folded_bytes:
            raise bad_answer(f"sent more than max_folded_bytes ({self.leg.max_folded_bytes}) to rebuild")
        if frame.shape is _BODY:
            self._decoder.body(data)
        else:
            self._decoder.frame(data)
        return self._drain()

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        last = self.carry(frame, data) if frame else b""
        finish = self._decoder.end()
        finish.tokens = self.watcher.tokens
        last += self._drain()
        if self.leg.ask.stream:
            return last + self.writer.finish(finish)
        return dumps(self.writer.body(Reply(self._start, self._parts, finish)))

    def _drain(self) -> bytes:
        events, self._out.events = self._out.events, []
        if len(events) == 1 and type(events[0]) is Delta and not self._wrapped:  # nearly every frame
            return self.writer.event(events[0]) if self.leg.ask.stream else b""
        events = [each for event in events for each in self._adapted(event)]
        if self.leg.ask.stream:
            return b"".join(map(self.writer.event, events))
        self._parts += [event.part for event in events if isinstance(event, BlockEnd)]
        return b""

    def _adapted(self, event: Event) -> list[Event]:
        """Undo what translation did to the request, and say who signed the reasoning."""
        if isinstance(event, Start):
            self._start = event
            event.id, event.tokens = event.id if self.leg.same_family else None, self.watcher.tokens
        elif isinstance(event, Delta):
            return [] if self._wrapped else [event]
        elif isinstance(event.part, Thinking) and not self.leg.same_family:
            event.part.issuer = self.leg.issuer
        elif isinstance(call := event.part, Call) and self.leg.aliases:
            if isinstance(event, BlockStart):
                self.leg.aliases.restore(call)
                self._wrapped = call.custom
            elif self._wrapped:
                self._wrapped, text = False, (call.input or {}).get("input")
                call.text = text if isinstance(text, str) else call.text
                return [Delta(call.text), event]
        return [event]
