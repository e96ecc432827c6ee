"""Server-sent events: whole lines out of reads, frames out of lines, and frames written."""

from collections.abc import Callable, Iterable
from typing import Any

from sseproxy.framing.frame import DONE, Frame, too_large
from sseproxy.jsontext import as_object, dumps

SplitLines = Callable[[bytes], Iterable[bytes]]  # whole lines in; each line out, with its ending

_BLANK = frozenset((b"\n", b"\r\n", b"\r"))


def write(data: Any, name: str | None = None) -> bytes:
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps(data))
    return b"data: %b\n\n" % dumps(data)


class EventReader:
    def __init__(self, limit: int, repairs: list[str], split_lines: SplitLines) -> None:
        self._limit, self._repairs, self._split_lines = limit, repairs, split_lines
        self._unended = bytearray()  # the start of a line
        self._lines: list[bytes] = []  # of the frame under way
        self._size = 0

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        block = self._whole_lines(data) if self._unended or not data.endswith(b"\n") else data
        lines, limit = self._lines, self._limit
        self._size += len(block)
        for line in self._split_lines(block):
            lines.append(line)
            if line in _BLANK:
                raw = b"".join(lines)
                if len(raw) > limit:
                    raise too_large(limit)
                self._size -= len(raw)
                bare = len(lines) == 2 and raw.startswith(b"data: ")
                frames.append(Frame(raw, raw[6:].rstrip()) if bare else _frame(raw, lines))
                lines.clear()
        if self._size + len(self._unended) > limit:
            raise too_large(limit)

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

    def _whole_lines(self, data: bytes) -> bytes:
        unended = self._unended
        searched = max(len(unended) - 1, 0)
        unended += data
        # A last CR may be half a CRLF. It waits, unless the stream ends its lines on CR alone.
        stop = len(unended) - (unended.endswith(b"\r") and not unended.endswith(b"\r\r"))
        end = max(unended.rfind(b"\n", searched, stop), unended.rfind(b"\r", searched, stop)) + 1
        block = bytes(unended[:end])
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
