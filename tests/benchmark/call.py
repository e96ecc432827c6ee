"""What came back for one request, and when. While the clock runs it only stores; the reading comes afterwards."""

import re
import time
from bisect import bisect_left
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tests.benchmark.script import STAMP

STAMPED_FRAME = re.compile(STAMP.pattern.encode() + rb".*\n\r?\n")


class Unchunked(NamedTuple):
    body: bytes
    ends: list[int]  # where each chunk ends in the body
    raw_ends: list[int]  # and where it ended before


def unchunk(raw):
    """Gives what there is of a body that was cut."""
    chunks, raw_ends, at = [], [], 0
    while (line_end := raw.find(b"\r\n", at)) > 0 and (size := int(raw[at:line_end], 16)):
        chunks.append(raw[line_end + 2 : line_end + 2 + size])
        raw_ends.append(line_end + 2 + len(chunks[-1]))
        at = raw_ends[-1] + 2
    return Unchunked(b"".join(chunks), list(accumulate(map(len, chunks))), raw_ends)


class Call:
    def __init__(self):
        self.started, self.ended = time.monotonic(), None
        self.status, self.headers, self.closed = None, {}, False
        self._head, self._reads, self._times = b"", [], []
        self._tail, self._size = b"", 0

    def receive(self, data):
        """Returns whether the response is whole. Empty data is the end of the connection."""
        now = time.monotonic()
        self.closed = not data
        if not self.status:
            data = self._read_head(data)
        self._reads.append(data)
        self._times.append(now)
        if self._chunked:
            self._tail = (self._tail + data[-7:])[-7:]
            whole = self._tail in (b"\r\n0\r\n\r\n", b"0\r\n\r\n")
        elif "content-length" in self.headers:
            self._size += len(data)
            whole = self._size >= int(self.headers["content-length"])
        else:
            whole = self.closed and bool(self.status)
        if whole:
            self.ended = now
        return whole

    @property
    def body(self):
        return self._unchunked.body

    @cached_property
    def events(self):
        """When each stamped event left the provider, and when the last byte of its frame arrived."""
        body, ends, raw_ends = self._unchunked
        read_ends = list(accumulate(map(len, self._reads)))
        found = []
        for frame in STAMPED_FRAME.finditer(body):
            chunk = bisect_left(ends, frame.end())
            read = bisect_left(read_ends, raw_ends[chunk] - ends[chunk] + frame.end())
            found += [(int(sent) / 1e6, self._times[read]) for sent in STAMP.findall(frame[0].decode())]
        return found

    @property
    def _chunked(self):
        return "transfer-encoding" in self.headers

    @cached_property
    def _unchunked(self):
        raw = b"".join(self._reads)
        return unchunk(raw) if self._chunked else Unchunked(raw, [len(raw)], [len(raw)])

    def _read_head(self, data):
        self._head += data
        head, blank_line, rest = self._head.partition(b"\r\n\r\n")
        if blank_line:
            first, *lines = head.decode("latin-1").lower().split("\r\n")
            self.status = int(first.split()[1])
            self.headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return rest
