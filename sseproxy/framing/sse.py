"""Server-sent events: frames out of reads, and frames written."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from sseproxy.framing.frame import DONE, Frame, too_large
from sseproxy.jsontext import as_object, dumps

Split = Callable[[bytes, bytes], Iterable[bytes]]  # like `bytes.split`

_BLANK = (b"\n", b"\r\n", b"\r")
_LF, _CR = b"\n\r"  # bytes are searched faster for a number
_NAME_LINE = re.compile(rb"event: ([\w.]+)\r?\n")


def write(data: Any, name: str | None = None) -> bytes:
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps(data))
    return b"data: %b\n\n" % dumps(data)


class EventReader:
    def __init__(self, limit: int, repairs: list[str], split: Split) -> None:
        self._limit, self._repairs, self._split = limit, repairs, split
        self._unended = bytearray()  # the start of a line
        self._lines: list[bytes] = []  # of the frame under way
        self._size = 0

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        """Nearly every event is one data line, perhaps with a name, in one read. Any other goes line by line."""
        blank = b"\r\n\r\n" if _CR in data else b"\n\n"
        *events, rest = self._split(data, blank)
        may_be_whole = len(data) <= self._limit and not (self._size or self._unended)
        for event in events:
            head, _, value = event.partition(b"data: ")
            name = _NAME_LINE.fullmatch(head) if head else None
            if may_be_whole and value and (name or not head) and _LF not in value and _CR not in value:
                frames.append(Frame(event + blank, value.strip() or None, name[1] if name else None))
            else:
                self._feed_lines(event + blank, frames)
                may_be_whole = len(data) <= self._limit
        if rest:
            self._feed_lines(rest, frames)

    def flush(self, frames: list[Frame]) -> None:
        """Close a last frame that lacks its blank line, if its data is whole."""
        rest = b"".join((*self._lines, self._unended)).rstrip(b"\r\n")
        ending = b"\r\n" if self._unended.endswith(b"\r") or b"".join(self._lines).endswith(b"\r\n") else b"\n"
        self._lines, self._unended, self._size = [], bytearray(), 0
        if not rest.strip():
            return
        raw = rest + ending * 2
        frame = _frame(raw, raw.splitlines())
        if frame.data and (frame.data == DONE or as_object(frame.data) is not None):
            self._repairs.append("last_frame_closed")
            frames.append(frame)
        else:
            self._repairs.append("partial_frame_dropped")

    def _feed_lines(self, data: bytes, frames: list[Frame]) -> None:
        block = self._whole_lines(data)
        self._size += len(block)
        for line in block.splitlines(keepends=True):
            self._lines.append(line)
            if line in _BLANK:
                raw = b"".join(self._lines)
                if len(raw) > self._limit:
                    raise too_large(self._limit)
                frames.append(_frame(raw, self._lines))
                self._lines, self._size = [], self._size - len(raw)
        if self._size + len(self._unended) > self._limit:
            raise too_large(self._limit)

    def _whole_lines(self, data: bytes) -> bytes:
        unended = self._unended
        searched = max(len(unended) - 1, 0)
        unended += data
        # A last CR may be half a CRLF. It waits, unless the stream ends its lines on CR alone.
        stop = len(unended) - (unended.endswith(b"\r") and not unended.endswith(b"\r\r"))
        end = max(unended.rfind(b"\n", searched, stop), unended.rfind(b"\r", searched, stop)) + 1
        block = bytes(memoryview(unended)[:end])
        del unended[:end]
        return block


def _frame(raw: bytes, lines: list[bytes]) -> Frame:
    data: list[bytes] = []
    name, commented = None, False
    for line in lines[:-1]:
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.strip())
        elif field == b"event":
            name = value.strip()
        elif field == b"error":  # llama.cpp
            return Frame(raw, value.strip(), b"error")
        elif field.startswith((b"{", b"<")):  # Google, and proxies, drop the framing to report a failure
            return Frame(raw, raw[raw.index(line) :], b"error")
        elif not field:
            commented = True
    return Frame(raw, b"\n".join(data) or None, name, commented=commented)
