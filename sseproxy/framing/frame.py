"""One unit of a provider's body."""

from enum import Enum

from msgspec import Struct

from sseproxy.errors import ApiError, bad_answer

DONE = b"[DONE]"


class Shape(Enum):
    EVENT = "a server-sent event"
    ELEMENT = "an element of a streamed JSON array"
    BRACKET = "the end of a streamed JSON array"
    BODY = "a JSON body"


class Frame(Struct, gc=False):
    raw: bytes  # as it came, so that passthrough can be exact
    data: bytes | None  # None for comments and blank lines
    name: bytes | None = None  # the `event:` field
    shape: Shape = Shape.EVENT
    commented: bool = False


def too_large(limit: int) -> ApiError:
    return bad_answer(f"sent more than max_event_bytes ({limit}) in one piece")
