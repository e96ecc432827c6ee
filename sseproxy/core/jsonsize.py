"""Counts what a request's JSON holds without parsing it. An empty list is 3 bytes of text, and 64 once parsed."""

from collections.abc import Iterator

from sseproxy.core.errors import CallerError, bad_request

MAX_CONTAINERS = 250_000  # objects and arrays, so also messages, parts and tools
MAX_VALUES = 1_000_000  # names in objects count too
_FAR_TOO_DEEP = 100_000  # the parser refuses much less, but this is the better name for such a text's fault
_NO_MARKS = bytes(set(range(256)) - set(b"{[,:"))
_STEP = 1 << 18


def check_size(text: bytes) -> int:
    """Raises a 413 past either limit. Returns roughly the number of values, or 0 for a text too short to matter."""
    if len(text) <= 2 * MAX_CONTAINERS:
        return 0
    marks = len(text.translate(None, _NO_MARKS))  # those in strings too, which is far quicker than telling them apart
    return marks if marks < min(MAX_CONTAINERS, MAX_VALUES) else _counted(text)


def _counted(text: bytes) -> int:
    containers, depth, values = 0, 0, 1
    for structure in _without_strings(text):
        opened = structure.count(b"{") + structure.count(b"[")
        containers += opened
        values += opened + structure.count(b",") + structure.count(b":")
        depth += opened - structure.count(b"}") - structure.count(b"]")
        if depth > _FAR_TOO_DEEP:
            raise bad_request("body", "is nested too deeply.")
        if containers > MAX_CONTAINERS:
            raise _too_many(f"{MAX_CONTAINERS:,} messages, parts and other JSON objects or arrays")
        if values > MAX_VALUES:
            raise _too_many(f"{MAX_VALUES:,} JSON values")
    return values


def _without_strings(text: bytes) -> Iterator[bytes]:
    """In steps, so that little memory is needed and other threads get their turn."""
    start, in_string, quotes = 0, 0, 0
    while start < len(text):
        piece = text[start : start + _STEP]
        start += len(piece)
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            start += piece.endswith(b"\\")  # it escapes the next step's first byte
        parts = piece.split(b'"')
        yield b"".join(parts[in_string::2])
        quotes += len(parts) - 1
        in_string = quotes % 2
        if quotes > 2 * MAX_VALUES:
            raise _too_many(f"{MAX_VALUES:,} JSON values")


def _too_many(what: str) -> CallerError:
    return CallerError(413, f"The request holds more than {what}.", code="request_too_large")
