"""Reads and writes server-sent events."""

from collections.abc import Iterator
from typing import Any

from sseproxy.core.jsontext import as_object, dumps
from sseproxy.framing.frame import DONE, Deframer, Frame, Piece, too_large

_BLANK = (b"\n", b"\r\n", b"\r")


def write(data: Any, name: str | None = None) -> bytes:
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps(data))
    return b"data: %b\n\n" % dumps(data)


class EventDeframer(Deframer):
    takes_lines = True

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._lines: list[bytes] = []  # of the frame under way
        self._size = 0

    def feed(self, piece: Piece) -> Iterator[Frame]:
        for line in piece if isinstance(piece, list) else piece.splitlines(keepends=True):
            self._size += len(line)
            if self._size > self.limit:
                self._lines = []
                raise too_large(self.limit)
            if line in _BLANK:
                lines, self._lines, self._size = self._lines, [], 0
                yield _frame(lines, line)
            else:
                self._lines.append(line)

    def flush(self) -> Iterator[Frame]:
        """Close a last frame that lacks its blank line, if its data is whole."""
        lines, self._lines = self._lines, []
        if not any(line.strip() for line in lines):
            return
        ending = b"\r\n" if any(line.endswith((b"\r\n", b"\r")) for line in lines[-2:]) else b"\n"
        frame = _frame([*lines[:-1], lines[-1].rstrip(b"\r\n") + ending], ending)
        is_whole = frame.data and (frame.data == DONE or as_object(frame.data) is not None)
        self.repair = "last_frame_closed" if is_whole else "partial_frame_dropped"
        if is_whole:
            yield frame


def _frame(lines: list[bytes], blank: bytes) -> Frame:
    if len(lines) == 1 and lines[0].startswith(b"data:"):  # nearly every event of two formats
        return Frame(lines[0] + blank, lines[0][5:].strip() or None)
    raw = b"".join([*lines, blank])
    data: list[bytes] = []
    name, commented = None, False
    for line in lines:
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
