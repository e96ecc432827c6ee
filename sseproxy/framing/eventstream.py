"""Amazon's binary event stream, in which Bedrock sends its replies. botocore parses it and checks its checksums."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from sseproxy.core.errors import bad_answer, needs_extra
from sseproxy.core.jsontext import as_object, dumps, loads
from sseproxy.framing.frame import Deframer, Frame, Piece, joined, too_large

FIRST_BYTES = (b"\0", b"\1")  # a message starts with its length, which is below 32 MiB

_EVENT_NAME = re.compile(r"[\w.-]+", re.ASCII)
_LENGTH_BYTES = 4
_PRELUDE_BYTES = 12
_STATUS_OF_EXCEPTION = {
    "validationexception": 400,
    "accessdeniedexception": 403,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
    "internalserverexception": 500,
    "serviceunavailableexception": 503,
}


class MessageDeframer(Deframer):
    """Gives a Converse event as `{name: payload}`, and a model's own event as the server-sent event that it was."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        try:
            from botocore.eventstream import EventStreamBuffer
        except ImportError:
            raise bad_answer(f"sent a binary stream, which {needs_extra('aws')}") from None
        self._parser = EventStreamBuffer()
        # botocore copies all that it holds at each step, so it is given a prelude, and later the message's rest.
        self._unparsed = bytearray()
        self._rest: int | None = None  # the bytes that follow a prelude which botocore has accepted

    def feed(self, piece: Piece) -> Iterator[Frame]:
        self._unparsed += joined(piece)
        while True:
            if self._rest is None:
                if len(self._unparsed) < _PRELUDE_BYTES:
                    return
                self._rest = self._accept_prelude()
            if len(self._unparsed) < self._rest:
                return
            message, self._rest = self._parse(self._rest), None
            if frame := _frame(message.headers, message.payload):
                yield frame

    def flush(self) -> Iterator[Frame]:
        if self._unparsed or self._rest:
            self.repair = "partial_frame_dropped"
        return iter(())

    def _accept_prelude(self) -> int:
        length = int.from_bytes(self._unparsed[:_LENGTH_BYTES])
        self._parse(_PRELUDE_BYTES)
        if length <= _PRELUDE_BYTES:
            raise bad_answer("sent a binary message that is shorter than its own framing")
        if length > self.limit:
            raise too_large(self.limit)
        return length - _PRELUDE_BYTES

    def _parse(self, size: int) -> Any:
        """The message that the next `size` bytes complete, if any."""
        self._parser.add_data(bytes(self._unparsed[:size]))
        del self._unparsed[:size]
        try:
            return next(self._parser, None)
        except Exception as error:  # odd headers raise whatever botocore's parsing runs into
            raise bad_answer(f"sent a damaged binary message ({type(error).__name__})") from None


def _frame(headers: dict[str, Any], payload: bytes) -> Frame | None:
    if headers.get(":message-type") != "event":
        return _failure(headers, payload)
    name = str(headers.get(":event-type"))
    if name == "chunk":
        return _unwrapped_event(payload)
    data = b"{%b:%b}" % (dumps(name), payload or b"{}")
    return Frame(data, data)


def _unwrapped_event(payload: bytes) -> Frame | None:
    try:
        data = b"".join(base64.b64decode(loads(payload)["bytes"], validate=True).splitlines())
        event = loads(data)
        kind = "error" if event.get("error") else event.get("type")
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        raise bad_answer("sent a chunk that does not hold an event") from None
    if not (isinstance(kind, str) and _EVENT_NAME.fullmatch(kind)):
        return None  # Bedrock's own metrics, which Anthropic's SDK skips too
    return Frame(b"event: %b\ndata: %b\n\n" % (kind.encode(), data), data, kind.encode())


def _failure(headers: dict[str, Any], payload: bytes) -> Frame:
    """An exception or error message, in the shape that other providers' errors have."""
    name = str(headers.get(":exception-type") or headers.get(":error-code") or "error")
    fields = as_object(payload) or {}
    texts = [
        fields.get("message") or fields.get("Message") or headers.get(":error-message"),
        fields.get("originalMessage"),
    ]
    message = " ".join(dict.fromkeys(each for each in texts if each and isinstance(each, str)))
    status = fields.get("originalStatusCode") or _STATUS_OF_EXCEPTION.get(name.lower(), 502)
    data = dumps({"error": {"type": name, "status_code": status, "message": message or f"The provider sent {name}."}})
    return Frame(data, data, b"error")
