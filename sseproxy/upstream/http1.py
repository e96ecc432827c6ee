"""An HTTP/1.1 response, parsed from whatever each read brought. It does no I/O.

http.client goes through several layers once per chunk, which is once per event, and cannot be interrupted
while it waits. This takes all the chunks of a read at once.
"""

import re

MAX_HEAD = 1 << 16
_MAX_CHUNK_LINE = 1024
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) ([1-5][0-9][0-9])\b")
_HEAD_END = re.compile(rb"\r?\n\r?\n")
_CHUNK_LINE = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,16})[ \t]*(?:;[^\n]*)?\r?\n")


class ResponseParser:
    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.done = False
        self.reusable = False
        self.garbled = False  # noted, not raised, so that the bytes before it are not lost
        self._chunked = False
        self._left: int | None = None  # of the body or of the chunk; None if closing ends the body
        self._trailers = self._between_chunks = False
        self._rest = b""

    @property
    def ends_on_close(self) -> bool:
        return self.status is not None and self._left is None

    def begin(self, status: int, headers: dict[str, str]) -> None:
        """Start after the head. Header names are in lower case."""
        self.status, self.headers = status, headers
        self._chunked = "chunked" in headers.get("transfer-encoding", "").lower()
        length = "0" if self._chunked or status in (204, 304) else headers.get("content-length", "")
        self._left = int(length) if re.fullmatch("[0-9]{1,18}", length) else None
        self.done = self._left == 0 and not self._chunked

    def feed(self, data: bytes) -> bytes:
        """The bytes of the body that `data` holds."""
        if self._between_chunks:  # the usual read of a live stream is one whole chunk
            size, _, rest = data.partition(b"\r\n")
            if size == b"%x" % (len(rest) - 2) and size != b"0" and rest.endswith(b"\r\n"):
                return rest[:-2]
        if self._rest:
            data, self._rest = self._rest + data, b""
        if self.status is None:
            data = self._head(data)
        if self._chunked:
            return self._chunks(data)
        if self._left is None:
            return data
        body = data[: self._left]
        self._left -= len(body)
        self.done, self.reusable = not self._left, self.reusable and len(body) == len(data)
        return body

    def _head(self, data: bytes) -> bytes:
        while self.status is None:
            if not (end := _HEAD_END.search(data, 0, MAX_HEAD)):
                return self._keep(data, MAX_HEAD if b"HTTP/".startswith(data[:5]) else 0)
            first, *lines = data[: end.start()].decode("latin-1").split("\n")
            if not (start := _STATUS_LINE.match(first)):
                return self._keep(data, 0)
            data = data[end.end() :]
            if int(start[2]) >= 200:  # 1xx heads only precede the real one
                pairs = (line.partition(":") for line in lines)
                self.begin(int(start[2]), {name.lower(): value.strip() for name, _, value in pairs})
                self.reusable = start[1] == "1" and "close" not in self.headers.get("connection", "").lower()
        return data

    def _chunks(self, data: bytes) -> bytes:
        pieces, at, size, left = [], 0, len(data), self._left or 0
        while at < size and not self._trailers:
            if not left:
                if not (line := _CHUNK_LINE.match(data, at)):
                    self._keep(data[at:], 0 if b"\n" in data[at + 2 :] else _MAX_CHUNK_LINE)
                    break
                at, left = line.end(), int(line[1], 16)
                if not left:
                    self._trailers, at = True, at - 1  # its line break may be the first of the closing two
                    break
            piece = data[at : at + left]
            pieces.append(piece)
            at, left = at + len(piece), left - len(piece)
        self._left, self._between_chunks = left, self._rest == b"\r\n"
        if self._trailers:
            self._finish(data[at:])
        return b"".join(pieces)

    def _finish(self, trailers: bytes) -> None:
        if end := _HEAD_END.search(trailers):
            self.done, self.reusable = True, self.reusable and end.end() == len(trailers)
        else:
            self._keep(trailers, MAX_HEAD)

    def _keep(self, data: bytes, limit: int) -> bytes:
        """Wait for more, unless `data` is past what could still turn out well."""
        self._rest, self.garbled = data, len(data) > limit
        return b""
