"""Reads and writes JSON, and limits the size of a request's.

msgspec is quick but refuses what real peers send, such as half a surrogate pair at the edge of a delta or a log-
probability of -Infinity. Such a text goes through the standard library, which keeps those values.

Requests are checked more strictly: a number that would reach the provider as `null`, or not at all, is refused.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from sseproxy.core.errors import CallerError, bad_request

MAX_CONTAINERS = 250_000  # objects and arrays, so also messages, parts and tools
MAX_VALUES = 1_000_000  # names in objects count too
VALUE_BYTES = 25  # once parsed, a value takes as much memory as so many bytes of text do
_FEW_VALUES = 5000  # so few add little to a text's weight, and need no exact count; nor does one in 100 bytes
_FAR_TOO_DEEP = 100_000  # past this depth the error names the nesting, not the number of containers
_NO_MARKS = bytes(set(range(256)) - set(b"{[,:"))
_STEP = 1 << 18

Json = dict[str, Any]
Fields = dict[str, msgspec.Raw]  # an object whose values keep their bytes
Hold = Callable[[int], None]  # is told the weight of each text before that is kept or parsed, and may refuse it

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode
_encode = msgspec.json.Encoder().encode


def loads(text: bytes | str | msgspec.Raw) -> Any:
    """Parses JSON. `Raw` text is a part of a request, so its numbers are checked."""
    try:
        return _decode(text)
    except ValueError:
        if isinstance(text, msgspec.Raw):
            return _loads_request(text)
        return json.loads(text if isinstance(text, str) else str(text, "utf-8", "replace"))


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=loads).encode()


def as_text(value: Any) -> str:
    return dumps(value).decode()


def as_object(text: bytes | str | msgspec.Raw) -> Json | None:
    """The object that `text` spells, or None if it is anything else."""
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return None
    return value if type(value) is dict else None


def raw_object(text: str) -> msgspec.Raw | None:
    """Like `as_object`, but leaves the object unparsed.

    It checks the size itself, since the limits on a request do not count what is inside its strings.
    """
    data = text.encode(errors="backslashreplace").strip()
    check_size(data)
    try:
        return _decode_raw(data) if data.startswith(b"{") else None
    except (ValueError, RecursionError):
        return None if as_object(msgspec.Raw(data)) is None else msgspec.Raw(data)


def split_object(text: bytes | msgspec.Raw) -> Fields:
    """Splits a request into its top-level fields, whose values stay unparsed."""
    try:
        return _decode_fields(text)
    except ValueError:
        if not isinstance(value := _loads_request(text), dict):
            raise
        return {name: msgspec.Raw(dumps(each)) for name, each in value.items()}


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without(data: Json, *names: str) -> Json:
    kept = {**data}
    for name in names:
        kept.pop(name, None)
    return kept


def mentions(text: msgspec.Raw, *marks: bytes) -> bool:
    """Searches without parsing. On a long history, searching backwards takes about half the time."""
    data = bytes(text)
    return any(data.rfind(mark) >= 0 for mark in marks)


def check_size(text: bytes) -> int:
    """Counts a request's values without parsing it, since an empty list of 3 bytes takes 64 once parsed.

    Raises a 413 past either limit. Returns roughly the number of values, or 0 for a text too short to matter.
    """
    few = min(max(_FEW_VALUES, len(text) // 100), MAX_CONTAINERS, MAX_VALUES)
    if len(text) < few:
        return 0
    marks = text.translate(None, _NO_MARKS)  # those in strings too, which is far quicker than telling them apart
    if len(marks) < few:
        return len(marks)
    if len(marks) < min(MAX_CONTAINERS, MAX_VALUES):  # no limit is in reach, but the marks in quoted code weigh nothing
        with suppress(ValueError, RecursionError):
            return 1 + _count_separators(text) + marks.count(b"{") + marks.count(b"[")
    del marks  # it may be as large as the text
    return _count_values(text)


def weight_of(text: bytes) -> int:
    """Parsing and translating a text takes memory in proportion to this."""
    return len(text) + check_size(text) * VALUE_BYTES


def _count_separators(text: bytes) -> int:
    """Counts the commas and colons outside strings: one layout has a space after each, and the other has none."""
    return len(msgspec.json.format(text, indent=0)) - len(msgspec.json.format(text, indent=-1))


def _count_values(text: bytes) -> int:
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
    """Yields the text outside strings. It works in steps, to save memory and let other threads run."""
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


def _loads_request(text: bytes | msgspec.Raw) -> Any:
    return json.loads(str(text, "utf-8", "replace"), parse_int=_finite_int, parse_float=_finite, parse_constant=_finite)


def _finite_int(digits: str) -> int:
    _finite(digits)
    return int(digits)


def _finite(digits: str) -> float:
    if not abs(number := float(digits)) <= sys.float_info.max:
        shown = digits if len(digits) <= 24 else f"{digits[:20]}..."
        raise CallerError(400, f"The request holds a number that cannot be carried ({shown}).")
    return number
