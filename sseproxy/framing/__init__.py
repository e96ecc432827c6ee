"""Cuts a provider's body into frames. Its first byte decides how, since content types are often wrong."""

from codecs import BOM_UTF8

from sseproxy.framing.frame import DONE, Frame, Shape, too_large
from sseproxy.framing.plain import ArrayReader, BodyReader
from sseproxy.framing.sse import EventReader, Split

__all__ = ["DONE", "Deframer", "Frame", "Shape", "Split"]


class Deframer:
    """Frames go into the caller's list, so that those before a fault are not lost when it raises."""

    def __init__(self, limit: int, repairs: list[str], split: Split = bytes.split) -> None:
        self._limit, self._repairs, self._split = limit, repairs, split
        self._lead = bytearray()  # white space, while nothing else has come
        self._reader: EventReader | ArrayReader | BodyReader | None = None
        self.shape = Shape.EVENT

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        if self._reader:
            return self._reader.feed(data, frames)
        self._lead += data
        if data.strip(BOM_UTF8 + b" \t\r\n"):
            data, self._lead = bytes(self._lead).removeprefix(BOM_UTF8), bytearray()
            self._reader = self._reader_for(data.lstrip()[:1])
            self._reader.feed(data, frames)
        elif len(self._lead) > self._limit:
            raise too_large(self._limit)
        return None

    def flush(self, frames: list[Frame]) -> None:
        if self._reader:
            self._reader.flush(frames)

    def _reader_for(self, first: bytes) -> EventReader | ArrayReader | BodyReader:
        if first == b"[":
            self.shape = Shape.ELEMENT
            return ArrayReader(self._limit, self._repairs)
        if first in (b"{", b"<"):
            self.shape = Shape.BODY
            return BodyReader(self._limit, self._repairs)
        return EventReader(self._limit, self._repairs, self._split)
