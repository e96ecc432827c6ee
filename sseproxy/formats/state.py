"""The state that a vendor holds between requests: how a request names it, and where a reply gives its name."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from sseproxy.core.jsontext import Fields, loads
from sseproxy.formats.interfaces import plain

Path = tuple[str | int, ...]


class State(NamedTuple):
    named_at: Path  # in a request
    given_at: tuple[Path, ...]  # in a reply's body or frames
    mark: bytes  # only a write that has these bytes is parsed
    is_secret: bool = True  # its name is a token that nobody can guess or find in a log
    is_unasked: bool = False  # a reply may give one though the request has no such field

    def named_in(self, fields: Fields) -> str | None:
        return _text_at(fields, self.named_at)

    def given_in(self, write: bytes) -> list[str]:
        if self.mark not in write:
            return []
        return [name for data in _objects(write) for path in self.given_at if (name := _text_at(data, path))]


_RESUMPTION = ("stop_details", "resumption", "token")
_CANDIDATE = ("candidates", 0, "continuationToken")

STATES: dict[str, tuple[State, ...]] = {  # by family
    "anthropic": (
        State(("thread", "previous_message_id"), (("id",), ("message", "id")), b'"message"', is_secret=False),
        State(("resumption", "token"), (_RESUMPTION, ("delta", *_RESUMPTION)), b'"resumption"'),
    ),
    "gemini": (
        State(("continuationToken",), (_CANDIDATE, ("response", *_CANDIDATE)), b'"continuationToken"', is_unasked=True),
        State(("continuation_token",), (), b'"continuationToken"'),
    ),
}


def _text_at(value: Any, path: Path) -> str | None:
    try:
        for step in path:
            value = plain(value[step])
    except (LookupError, TypeError):
        return None
    return value if isinstance(value, str) else None


def _objects(write: bytes) -> Iterator[Any]:
    """Those of a JSON body, of a piece of a JSON array, or of some events."""
    lines = [line.removeprefix(b"data:") for line in write.splitlines() if line.startswith(b"data:")]
    for text in lines or [write.strip(b"[], \r\n")]:
        with suppress(ValueError, RecursionError):
            yield from loads(b"[%b]" % text)
