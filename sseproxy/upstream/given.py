"""Replies that the gateway did not ask for itself: a view's own call, a capture, or a local answer."""

import re
from contextlib import suppress
from io import BytesIO
from urllib.parse import parse_qs, urlsplit

import requests

from sseproxy.core.errors import worth_hiding
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.reader import ResponseReader

Response = requests.Response

_KEY_HEADER = re.compile("authorization|key|token", re.IGNORECASE)


class _ResponseLease(Lease):
    def __init__(self, response: Response) -> None:
        super().__init__()
        self._raw = response.raw

    def cancel(self) -> None:
        super().cancel()
        with suppress(AttributeError, ValueError, RuntimeError, OSError):  # a mock, or it has been read to its end
            self._raw.shutdown()


def reader_of(response: Response) -> ResponseReader:
    return ResponseReader(lambda lease: response, _ResponseLease(response))


def reader_holding(body: bytes, status: int = 200) -> ResponseReader:
    response = Response()
    response.status_code, response.raw = status, BytesIO(body)
    return reader_of(response)


def read_timeout(response: Response) -> float | None:
    timeout = getattr(getattr(response.raw, "connection", None), "timeout", None)
    return timeout if isinstance(timeout, int | float) else None


def keys_sent(response: Response) -> tuple[str, ...]:
    """The keys in the request behind a response, so that an error which repeats one can be cleaned."""
    if not response.request:
        return ()
    values = [str(value) for name, value in response.request.headers.items() if _KEY_HEADER.search(name)]
    values += parse_qs(urlsplit(response.request.url or "").query).get("key", [])
    return worth_hiding(value.rpartition(" ")[2] for value in values)
