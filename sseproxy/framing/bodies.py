"""Frames the bodies that are not server-sent events, and chooses the deframer for a provider's body."""

import re
from collections.abc import Iterator

from sseproxy.core.errors import bad_answer
from sseproxy.framing.eventstream import FIRST_BYTES, MessageDeframer
from sseproxy.framing.frame import DONE, Deframer, Frame, Piece, Shape, joined, too_large
from sseproxy.framing.sse import EventDeframer

_BETWEEN_ELEMENTS = re.compile(rb"[\s,\[]*")
_STRUCTURE = re.compile(rb'[{}"]')
_INSIDE_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)

_ERROR_OR_PAGE = re.compile(rb'\s*(\{\s*"(error|detail|message)"\s*:|<!doctype html|<html)', re.IGNORECASE)


class AnyDeframer(Deframer):
    """Reads server-sent events, a JSON body, a streamed JSON array or Amazon's binary messages.

    The first byte decides which it is, since content types are often wrong.
    """

    takes_lines = True
    _chosen: Deframer | None = None

    def feed(self, piece: Piece) -> Iterator[Frame]:
        if not self._chosen:
            self._chosen = _kind_of(piece)(self.limit)
            self.shape = self._chosen.shape
        return self._chosen.feed(piece)

    def flush(self) -> Iterator[Frame]:
        if self._chosen:
            yield from self._chosen.flush()
            self.repair = self._chosen.repair


class BodyDeframer(Deframer):
    """Gives one JSON value as one frame, when the body ends."""

    shape = Shape.BODY

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._body = bytearray()

    def feed(self, piece: Piece) -> Iterator[Frame]:
        self._body += joined(piece)
        if len(self._body) > self.limit:
            raise too_large(self.limit)
        return iter(())

    def flush(self) -> Iterator[Frame]:
        body, self._body = bytes(self._body), bytearray()
        value, brace, rest = body.rpartition(b"}")
        if DONE in rest and not rest.replace(DONE, b"").replace(b"data:", b"").strip():
            self.repair = "done_after_json_dropped"
            body = value + brace
        if body:
            yield Frame(body, body, shape=Shape.BODY)


class ArrayDeframer(Deframer):
    """Cuts Gemini's streamed JSON array. An element's `raw` starts with the bracket or comma before it."""

    shape = Shape.ELEMENT

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._buffer = bytearray()
        self._scanned = 0
        self._depth = 0
        self._in_string = False

    def feed(self, piece: Piece) -> Iterator[Frame]:
        self._buffer += joined(piece)
        while shape := self._scan():
            if self._scanned > self.limit:
                raise too_large(self.limit)
            raw = bytes(self._buffer[: self._scanned])
            del self._buffer[: self._scanned]
            self._scanned = 0
            yield Frame(raw, raw[raw.index(b"{") :] if shape is Shape.ELEMENT else None, shape=shape)
        if len(self._buffer) > self.limit:
            raise too_large(self.limit)

    def flush(self) -> Iterator[Frame]:
        if self._depth:
            self.repair = "partial_frame_dropped"
        return iter(())

    def _scan(self) -> Shape | None:
        """Move on to the end of the next frame, if it has come."""
        buffer = self._buffer
        while self._scanned < len(buffer):
            if self._in_string:
                self._skip(_INSIDE_STRING)
                if not buffer.startswith(b'"', self._scanned):
                    return None
                self._scanned, self._in_string = self._scanned + 1, False
                continue
            if not self._depth:
                self._skip(_BETWEEN_ELEMENTS)
                if buffer.startswith(b"]", self._scanned):
                    self._scanned += 1
                    return Shape.BRACKET
                if self._scanned < len(buffer) and not buffer.startswith(b"{", self._scanned):
                    raise bad_answer("sent a JSON array that holds something other than objects")
            found = _STRUCTURE.search(buffer, self._scanned)
            self._scanned = found.end() if found else len(buffer)
            if found and found[0] == b'"':
                self._in_string = True
            elif found:
                self._depth += 1 if found[0] == b"{" else -1
                if not self._depth:
                    return Shape.ELEMENT
        return None

    def _skip(self, pattern: re.Pattern[bytes]) -> None:
        if found := pattern.match(self._buffer, self._scanned):
            self._scanned = found.end()


class RawDeframer(Deframer):
    """Passes on a body that has no frames of its own: audio, or plain text."""

    shape = Shape.BYTES
    _begun = False

    def feed(self, piece: Piece) -> Iterator[Frame]:
        data = joined(piece)
        is_first = not self._begun
        self._begun = True
        if is_first and _ERROR_OR_PAGE.match(data):
            yield Frame(data, data, b"error")
        else:
            yield Frame(data, None, shape=Shape.BYTES)

    def flush(self) -> Iterator[Frame]:
        """An empty body is an answer too, since silent audio has an empty transcript."""
        if not self._begun:
            yield Frame(b"", None, shape=Shape.BYTES)


def is_event_stream(first_read: bytes) -> bool:
    return not first_read.lstrip().startswith((b"[", b"{", b"<", *FIRST_BYTES))


def _kind_of(first: Piece) -> type[Deframer]:
    if isinstance(first, list):
        return EventDeframer
    if first.startswith(FIRST_BYTES):
        return MessageDeframer
    return ArrayDeframer if first.lstrip().startswith(b"[") else BodyDeframer
