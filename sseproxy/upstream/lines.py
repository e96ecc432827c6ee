"""An event stream's lines, from one call of requests' `iter_lines`.

Left alone, it waits for 512 bytes, is quadratic in a line's length, drops line endings and invents a blank line where
a read splits CRLF. So it is fed whole lines only, and their endings are put back. An empty read
gives an empty piece, so that the thread which asked gets control back.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain, islice
from operator import add
from typing import Any

import requests

from sseproxy.framing.bodies import is_event_stream
from sseproxy.framing.frame import Piece, too_large

_LINE_ENDING = re.compile(rb"\r\n?|\n")


def pieces(reads: Iterator[bytes], limit: int) -> Iterator[Piece]:
    """The lines of each read if the body is an event stream, and otherwise the reads as they are."""
    lead = bytearray()
    for data in reads:
        lead += data
        if data.strip(BOM_UTF8 + b" \t\r\n"):
            first = bytes(lead).removeprefix(BOM_UTF8)
            body = chain([first], reads)
            yield from _EventStream(body, limit).lines_by_read() if is_event_stream(first) else body
            return
        if len(lead) > limit:
            raise too_large(limit)
        if not data:
            yield b""


class _EventStream(requests.Response):
    def __init__(self, reads: Iterator[bytes], limit: int) -> None:
        super().__init__()
        self._reads, self._limit = reads, limit
        self._endings: list[bytes] = []  # of the lines that `iter_lines` was last given

    def lines_by_read(self) -> Iterator[list[bytes]]:
        lines = self.iter_lines()
        for first in lines:
            of_this_read = islice(chain([first], lines), len(self._endings))
            yield list(map(add, of_this_read, self._endings))

    def iter_content(self, chunk_size: Any = None, decode_unicode: Any = False) -> Iterator[Any]:
        unended = bytearray()
        for data in self._reads:
            if not data:
                self._endings = []
                yield b"\n"  # `iter_lines` returns only with a line; having no ending, this one is dropped
                continue
            if unended or not data.endswith(b"\n"):
                data = _take_whole_lines(unended, data)
            if data:
                self._endings = _LINE_ENDING.findall(data) if b"\r" in data else [b"\n"] * data.count(b"\n")
                yield data
            if len(unended) > self._limit:
                raise too_large(self._limit)
        if unended:
            self._endings = [b"\r" if unended.endswith(b"\r") else b""]
            yield bytes(unended)


def _take_whole_lines(unended: bytearray, data: bytes) -> bytes:
    searched = max(len(unended) - 1, 0)
    unended += data
    # A last CR may be half a CRLF. It waits, unless the stream ends its lines on CR alone.
    must_wait = unended.endswith(b"\r") and not unended.endswith(b"\r\r")
    stop = len(unended) - 1 if must_wait else len(unended)
    end = max(unended.rfind(b"\n", searched, stop), unended.rfind(b"\r", searched, stop)) + 1
    lines = bytes(memoryview(unended)[:end])
    del unended[:end]
    return lines
