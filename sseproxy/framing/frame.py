"""One unit of a provider's body, and the interface of what cuts a body into them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import Enum
from typing import ClassVar

from msgspec import Struct

from sseproxy.core.errors import ProviderError, bad_answer

DONE = b"[DONE]"

Piece = list[bytes] | bytes  # one read: an event stream's lines with their endings, or some bytes of any other body


class Shape(Enum):
    EVENT = "a server-sent event"
    ELEMENT = "an element of a streamed JSON array"
    BRACKET = "the end of a streamed JSON array"
    BODY = "a JSON body"
    BYTES = "a part of an audio or text body"


class Frame(Struct, frozen=True, gc=False):
    raw: bytes  # as it came, so that passthrough can be exact
    data: bytes | None  # None for comments and blank lines
    name: bytes | None = None  # the `event:` field
    shape: Shape = Shape.EVENT
    commented: bool = False


class Deframer(ABC):
    """Frames are yielded one by one, so that those before a fault are not lost when it raises."""

    takes_lines: ClassVar[bool] = False  # an event stream should come to it as lines
    shape = Shape.EVENT

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.repair: str | None = None  # what `flush` had to do

    @abstractmethod
    def feed(self, piece: Piece) -> Iterator[Frame]: ...

    @abstractmethod
    def flush(self) -> Iterator[Frame]:
        """The frame that was waiting for the body's end, if any."""


def joined(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else b"".join(piece)


def too_large(limit: int) -> ProviderError:
    return bad_answer(f"sent more than max_event_bytes ({limit}) in one piece")
