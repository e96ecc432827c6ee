"""The caller's span, from the headers of W3C Trace Context."""

import re
from collections.abc import Callable
from typing import NamedTuple

MAX_STATE = 512
_TRACEPARENT = re.compile(
    r"(?!ff|00-.{53})[\da-f]{2}"  # later versions may add fields
    r"-(?P<trace>(?!0{32})[\da-f]{32})-(?P<span>(?!0{16})[\da-f]{16})-(?P<flags>[\da-f]{2})(-.*)?",
    re.ASCII,
)


class Parent(NamedTuple):
    trace_id: bytes = b""  # empty if the caller sent none that is valid
    span_id: bytes = b""
    state: str = ""
    sampled: bool = True


def parent_of(header: Callable[[str], str | None]) -> Parent:
    if not (given := _TRACEPARENT.fullmatch(header("traceparent") or "")):
        return Parent()
    state = header("tracestate") or ""
    return Parent(
        trace_id=bytes.fromhex(given["trace"]),
        span_id=bytes.fromhex(given["span"]),
        state=state if len(state) <= MAX_STATE and state.isascii() else "",
        sampled=bool(int(given["flags"], 16) & 1),
    )
