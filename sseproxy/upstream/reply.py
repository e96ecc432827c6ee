"""A provider's reply, whose events come from requests' `iter_lines`."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

import requests

from sseproxy.errors import ApiError, worth_hiding
from sseproxy.upstream import internals
from sseproxy.upstream.sources import READ_SIZE, Connected, Failed, Ready, Source

_KEY_HEADER = re.compile("authorization|key|token", re.IGNORECASE)


class Reply(requests.Response):
    """Left alone, `iter_lines` waits for 512 bytes, is quadratic in a line's length, drops line endings and invents
    a blank line where a read splits CRLF. Given one read at a time, and a delimiter, it does none of that.
    """

    def __init__(self, source: Source, read_timeout: float | None = None) -> None:
        super().__init__()
        self.source, self.read_timeout = source, read_timeout
        self._read = b""

    @classmethod
    def of(cls, response: requests.Response) -> "Reply":
        """Take over a response that requests made in its usual way."""
        source: Source
        timeout = None
        if (content := internals.loaded_content(response)) is not None:
            source = Ready(iter([content]))
        elif taken := internals.take_socket(response):
            sock, timeout, ahead = taken
            source = Connected(sock, ahead, response.close)
        elif hasattr(response.raw, "release_conn"):
            source = Ready(iter(partial(response.raw.read1, READ_SIZE, decode_content=True), b""), response.close)
        else:
            source = Ready(response.iter_content(READ_SIZE), response.close)
        source.head.begin(response.status_code, {name.lower(): value for name, value in response.headers.items()})
        reply = cls(source, timeout)
        reply.status_code, reply.request = response.status_code, response.request
        return reply

    @classmethod
    def holding(cls, *pieces: bytes, status: int = 200) -> "Reply":
        source = Ready(filter(None, pieces))
        source.head.begin(status, {})
        return cls(source)

    @classmethod
    def failing(cls, error: ApiError) -> "Reply":
        return cls(Failed(error))

    def __bool__(self) -> bool:
        return True  # a Response judges its status here, which may not have come yet

    def split(self, read: bytes, delimiter: bytes) -> Iterator[bytes]:
        self._read = read
        return self.iter_lines(delimiter=delimiter)

    def iter_content(self, chunk_size: Any = None, decode_unicode: Any = False) -> Iterator[Any]:
        return iter((self._read,))

    def close(self) -> None:
        self.source.close()


def keys_sent(response: requests.Response) -> tuple[str, ...]:
    """The keys in the request behind a response, so that an error which repeats one can be cleaned."""
    if not response.request:
        return ()
    values = [str(value) for name, value in response.request.headers.items() if _KEY_HEADER.search(name)]
    values += parse_qs(urlsplit(response.request.url or "").query).get("key", [])
    return worth_hiding(value.rpartition(" ")[2] for value in values)
