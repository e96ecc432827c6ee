"""Chooses how a body is framed. Its first byte decides, since content types are often wrong."""

from collections.abc import Iterator

from sseproxy.framing.eventstream import FIRST_BYTES, MessageDeframer
from sseproxy.framing.frame import Deframer, Frame, Piece
from sseproxy.framing.plain import ArrayDeframer, BodyDeframer
from sseproxy.framing.sse import EventDeframer


def is_event_stream(first_read: bytes) -> bool:
    return not first_read.lstrip().startswith((b"[", b"{", b"<", *FIRST_BYTES))


class AnyDeframer(Deframer):
    """Server-sent events, a JSON body, a streamed JSON array or Amazon's binary messages."""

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


def _kind_of(first: Piece) -> type[Deframer]:
    if isinstance(first, list):
        return EventDeframer
    if first.startswith(FIRST_BYTES):
        return MessageDeframer
    return ArrayDeframer if first.lstrip().startswith(b"[") else BodyDeframer
