"""An answer as Python values, read from the bytes that its client gets, and the step that calls `on_answer`."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from msgspec.structs import replace

from sseproxy.core import events, model
from sseproxy.core.errors import ApiError, bad_answer
from sseproxy.core.jsontext import Json, as_object
from sseproxy.core.record import Record
from sseproxy.engine.call import Call
from sseproxy.engine.engine import Next
from sseproxy.engine.reply import Reply
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import ClientRequest, Format, Signal
from sseproxy.formats.sequencer import MISSHAPEN, Sequencer
from sseproxy.framing.bodies import ArrayDeframer
from sseproxy.framing.frame import Frame
from sseproxy.framing.sse import EventDeframer
from sseproxy.operations.conversations import CACHED, GENERATE

log = logging.getLogger("sseproxy")

_SPOKEN = (model.Text, model.Refusal)
_CHOICE_LISTS = {"choices", "candidates"}


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] | str  # text for a tool that takes free text, and for a call that ran out of tokens


@dataclass(frozen=True)
class Answer:
    """A whole answer, as `on_answer` gets it."""

    text: str
    calls: list[ToolCall]
    reason: events.Reason  # why the model stopped
    record: Record
    key: str | None = None  # the request's Idempotency-Key


OnAnswer = Callable[[Answer], object]


class AnswerReader:
    """Reads a client's bytes as its SDK would. It raises an `ApiError` at an error ending.

    Of several choices it reads the first. With `native` it leaves out nothing, as `folded` needs: it keeps the fields
    and blocks that only this format has, and refuses several choices.
    """

    def __init__(self, client: Format, asked: ClientRequest, *, native: bool = False) -> None:
        self._client, self._asked = client, asked
        self._drops_choices = asked.choices > 1 and not native
        self._deframer = (ArrayDeframer if asked.array else EventDeframer)(sys.maxsize)
        self._classifier = client.classifier(asked.choices)
        self._sequencer = Sequencer(f"call_{asked.id}_", same_format=native, object_arguments=False)
        self._decoder = client.decoder(self._sequencer)
        self._body = bytearray()
        self._reply = events.Reply(events.Start(), [], events.Finish())
        self._part = model.Part()  # the one that the deltas belong to

    def feed(self, data: bytes) -> Iterator[str]:
        """Yields the text that these bytes add."""
        if not self._asked.stream:
            self._body += data
            return
        for frame in self._deframer.feed(data):
            self._decode(self._read_frame, frame)
            yield from self._new_text()

    def end(self) -> Iterator[str]:
        if not self._asked.stream:
            self._decode(self._read_body)
        self._reply.finish = replace(self._decode(self._decoder.end), tokens=self._classifier.tokens)
        yield from self._new_text()

    def read_whole(self, data: bytes) -> None:
        for _ in chain(self.feed(data), self.end()):
            pass

    @property
    def text(self) -> str:
        return "".join(part.text for part in self._reply.parts if isinstance(part, _SPOKEN))

    @property
    def calls(self) -> list[ToolCall]:
        calls = (part for part in self._reply.parts if isinstance(part, model.Call))
        return [ToolCall(call.id, call.name, call.text if call.input is None else call.input) for call in calls]

    @property
    def reason(self) -> events.Reason:
        return self._reply.finish.plain_reason

    def folded(self) -> Json:
        """The body that a request without `stream` would have got."""
        return self._client.writer(self._client.wire, replace(self._asked, stream=False, array=False)).body(self._reply)

    def _read_frame(self, frame: Frame) -> None:
        if not frame.data or (data := as_object(frame.data)) is None:
            return
        if frame.name == b"error" or self._classifier.frame(data) is Signal.ERROR:
            raise read_failure(self._client.wire, frame.data)
        self._decoder.frame(_with_first_choice(data) if self._drops_choices else data)

    def _read_body(self) -> None:
        data = as_object(bytes(self._body)) or {}
        self._decoder.body(_with_first_choice(data) if self._drops_choices else data)

    def _decode(self, step: Callable[..., Any], *arguments: object) -> Any:
        """An answer that passed through has never been decoded, so it may turn out to be misshapen only now."""
        try:
            return step(*arguments)
        except MISSHAPEN:
            raise bad_answer("sent an answer that is not in its format") from None

    def _new_text(self) -> Iterator[str]:
        for event in self._sequencer.take():
            if isinstance(event, events.Start):
                self._reply.start = event
            elif isinstance(event, events.BlockStart):
                self._part = event.part
            elif isinstance(event, events.BlockEnd):
                self._reply.parts.append(event.part)
            elif isinstance(self._part, _SPOKEN):
                yield event.text


def _with_first_choice(data: Json) -> Json:
    """A body or a frame without its other choices. Cloud Code's are inside `response`."""
    kept = dict(data)
    for name in _CHOICE_LISTS & data.keys():
        kept[name] = [choice for choice in data[name] or () if not choice.get("index")][:1]
    if isinstance(data.get("response"), dict):
        kept["response"] = _with_first_choice(data["response"])
    return kept


def report_answer(on_answer: OnAnswer, call: Call, next: Next) -> Reply:
    """The step that keeps a copy of an answer. It reads the copy at the end, so that no event waits for that."""
    reply = next(call)
    if reply.call.operation not in (GENERATE, CACHED):
        return reply
    copy, limit = bytearray(), call.server.max_folded_bytes

    def copied(writes: Iterator[bytes]) -> Iterator[bytes]:
        for data in writes:
            if len(copy) <= limit:
                copy.extend(data)
            yield data

    def report(record: Record) -> None:
        if reply.ending is None or record.ending == "failed":
            return
        reader = AnswerReader(reply.call.client, reply.call.asked)
        try:
            if len(copy) > limit:
                raise bad_answer(f"sent more than max_folded_bytes ({limit})")
            reader.read_whole(bytes(copy))
        except ApiError as error:
            log.error("on_answer is not called for request %s: %s", record.id, error.message)
            return
        try:
            on_answer(Answer(reader.text, reader.calls, reader.reason, record, call.caller.idempotency_key))
        except Exception:
            log.exception("on_answer failed for request %s", record.id)

    reply.writes = copied(reply.writes)
    reply.on_record.append(report)
    return reply
