"""Taking over an answer whose worker is gone. It goes on from its log, as after any cut."""

import sys
from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sseproxy.core.errors import ApiError, GatewayError
from sseproxy.core.jsontext import Json, as_object, dumps, loads, split_object
from sseproxy.engine.answer import Answer
from sseproxy.engine.attempts import Attempts
from sseproxy.engine.attribution import Attribution
from sseproxy.engine.call import Call, Caller
from sseproxy.engine.kept.reader import LOST, response_id
from sseproxy.engine.outbound import Backends, reply_plan
from sseproxy.engine.pump import ProviderReply, Pump
from sseproxy.engine.recording import Outcome
from sseproxy.engine.resume import stream_for
from sseproxy.formats.interfaces import Signal
from sseproxy.formats.registry import FORMATS
from sseproxy.formats.responses.background import GivenId
from sseproxy.framing.bodies import ArrayDeframer
from sseproxy.framing.frame import Frame
from sseproxy.framing.sse import EventDeframer
from sseproxy.gate.gate import Gate
from sseproxy.gate.stream import ClientStream, LiveStream
from sseproxy.storage.answers.entries import Entry
from sseproxy.upstream.reader import reader_holding


class _Head(Struct, kw_only=True):
    """All that is kept of a request but its body. No header here can hold a key."""

    model: str
    path: dict[str, str]
    query: dict[str, str]
    headers: dict[str, str]
    echoed: Json
    restored_ids: list[str]
    tags: dict[str, str]
    user: str | None


def packed(call: Call) -> bytes:
    """The head on one line, and then the body."""
    names = ("idempotency-key", *call.client.wire.passed_headers)
    head = _Head(
        model=call.asked.model,
        path=dict(call.path),
        query={"alt": "json" if call.asked.array else "sse"},
        headers={name: value for name in names if (value := call.caller.header(name))},
        echoed=call.asked.echoed,
        restored_ids=sorted(call.restored_ids),
        tags=call.attribution.tags,
        user=call.attribution.user,
    )
    return b"%b\n%b" % (dumps(msgspec.to_builtins(head)), dumps(call.body))


def unpacked(request: bytes, entry: Entry, log: bytes, reader: Call) -> Call:
    """A new call for the same owner, on the worker of this reader."""
    line, _, body = request.partition(b"\n")
    head, client = msgspec.convert(loads(line), _Head), FORMATS[entry.format]
    environ = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in head.headers.items()}
    call = Call(
        client=client,
        server=reader.server,
        caller=Caller(environ, reader.caller.keys, reader.caller.stop_at),
        owner=reader.owner,
        attribution=Attribution(tags=head.tags, user=head.user),
        secrets=reader.secrets,
        read=partial(client.wire.read, head.path, head.query),
        restored_ids=frozenset(head.restored_ids),
        editors=(partial(GivenId, response_id(entry)),) if entry.background else (),
        answer_of=entry.id,
        already_sent=log,
    )
    call = call.with_body(split_object(Raw(body)))
    return call.asking(replace(call.asked, model=head.model, echoed=head.echoed))


class TakenOver(Answer):
    """Its first write is what the log holds already, so that the outer steps see the whole answer."""

    def __init__(self, backends: Backends, call: Call) -> None:
        assert call.route
        self._backends, self._route = backends, call.route
        super().__init__(call, stream_for(call, call.route), lambda _: self._run())

    def _run(self) -> Iterator[bytes]:
        call, stream, sent = self.call, self.stream, self.call.already_sent
        if sent:
            self._settle(200)
            yield sent
        deframer = (ArrayDeframer if call.asked.array else EventDeframer)(sys.maxsize)
        events = [(frame, data) for frame in deframer.feed(sent) if frame.data and (data := as_object(frame.data))]
        if not events:
            yield from Attempts(self._backends, call, self._route).run(self)
            return

        stream.output(sent)
        stream.take()
        for frame, data in events:
            stream.writer.forward(frame, data)
        if self._has_finished(events):
            stream.end(stream.writer.terminator(None))
            self._note_whole(stream.ending or b"")
            yield stream.take()
        elif isinstance(stream, LiveStream) and stream.may_resume:
            yield from Attempts(self._backends, call, self._route, self._lost_attempt()).run(self)
        else:
            raise _lost()

    def _has_finished(self, events: list[tuple[Frame, Json]]) -> bool:
        """The provider had said why it stopped, and only the terminator is missing."""
        classifier = self.call.client.classifier(self.call.asked.choices)
        signals = [signal for _, data in events if (signal := classifier.frame(data)) is not Signal.OPENING]
        return signals[-1:] == [Signal.FINISH]

    def _lost_attempt(self) -> Outcome:
        """Stands for the other worker's attempt. It has no target, so it is in no record and costs nothing here."""
        call = self.call
        plan = reply_plan(call.asked, call.client, call.client, call.server, asked_stream=True)
        pump = Pump(ProviderReply(reader_holding(b"")), Gate(plan, ClientStream(call.client, call.asked)), call)
        self._pumps.append(pump)
        return replace(pump.outcome(), error=_lost())


def _lost() -> ApiError:
    return GatewayError(*LOST)
