"""Reads a reply on a thread of its own, so that the request's thread can keep time.

The reader usually makes the call too. `reader_of` and `reader_holding` wrap a reply that exists already.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from io import BytesIO
from queue import Empty, SimpleQueue
from time import monotonic
from urllib.parse import parse_qs, urlsplit

import requests
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError

from sseproxy.core.errors import ApiError, GatewayError, worth_hiding
from sseproxy.framing.frame import Piece
from sseproxy.upstream import threads
from sseproxy.upstream.client import broken
from sseproxy.upstream.connections import Lease
from sseproxy.upstream.lines import pieces

READ_SIZE = 1 << 16
MAX_AHEAD = 1 << 17  # bytes that may wait for a slow client before the provider has to
LARGE_EVENT = 1 << 20
_KEY_HEADER = re.compile("authorization|key|token", re.IGNORECASE)

Response = requests.Response
Send = Callable[[Lease], Response]


class ResponseReader:
    def __init__(self, send: Send, lease: Lease | None = None) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.heard_at = 0.0  # when bytes last came, even if they ended no line
        self.ended = False  # `take` has returned all that there is
        self.failure: Exception | None = None  # why the body did not reach its end
        self._send: Send | None = send
        self._lease = lease or Lease()
        self._queue: SimpleQueue[Piece | None] = SimpleQueue()
        self._caught_up = threading.Event()
        self._hold: Callable[[int], None] | None = None
        self._is_holding = False
        self._read_bytes = self._queued_bytes = self._taken_bytes = self._passed_bytes = self._kept_bytes = 0

    @property
    def was_sent(self) -> bool:
        return self._lease.connected

    def start(self, line_limit: int | None, hold: Callable[[int], None] | None = None) -> None:
        """With no limit, the body is not split into lines, whatever it looks like.

        `hold` is told how many bytes have been read and not yet passed on, whenever those are many.
        """
        self._hold, self._lease.on_read = hold, self._count
        self._caught_up.set()
        try:
            threads.start(partial(self._run, line_limit))
        except RuntimeError:
            self.failure, self.ended = GatewayError(503, "The gateway is out of threads.", retry_after=1), True

    def take(self, timeout: float) -> list[Piece]:
        """Returns all that has been read. If that is nothing, it waits up to `timeout` seconds."""
        taken: list[Piece] = []
        try:
            while not self.ended:
                if (piece := self._queue.get(timeout=timeout if timeout > 0 else 0)) is None:
                    self.ended = True
                else:
                    taken.append(piece)
                if self._queue.empty():
                    break
        except Empty:
            pass
        self._taken_bytes = self._queued_bytes
        if not self._caught_up.is_set():
            self._caught_up.set()
        return taken

    def passed_on(self, is_rebuilt: bool) -> None:
        """All that was taken has gone to the client. A reply that is rebuilt keeps its large events, such as images."""
        if is_rebuilt and (size := self._taken_bytes - self._passed_bytes) > LARGE_EVENT:
            self._kept_bytes += size
        self._passed_bytes = self._taken_bytes
        if self._is_holding and self._hold and self._read_bytes - self._passed_bytes <= MAX_AHEAD:
            self._is_holding = False
            self._hold(self._kept_bytes)

    def close(self) -> None:
        self._lease.cancel()
        self._caught_up.set()

    def _run(self, line_limit: int | None) -> None:
        try:
            with closing(self._response()) as response:
                reads = self._reads(response)
                for piece in pieces(reads, line_limit) if line_limit and response.status_code < 300 else reads:
                    self._queued_bytes = self._read_bytes
                    self._queue.put(piece)
        except ApiError as error:
            self.failure = error.with_traceback(None)
        except Exception as error:  # our own fault, which the request's thread raises
            self.failure = error
        finally:
            self._lease.on_read = None  # it refers back to this reader
            self._lease.release()
            self._queue.put(None)

    def _response(self) -> Response:
        send, self._send = self._send, None  # it holds the request's body
        assert send
        response = send(self._lease)
        self.headers = {name.lower(): value for name, value in response.headers.items()}
        self.status = response.status_code
        return response

    def _reads(self, response: Response) -> Iterator[bytes]:
        """A break ends this like a close, so that `iter_lines` still gives up its last line."""
        raw, ahead = response.raw, 0
        if isinstance(raw, BaseHTTPResponse) and not (raw.closed or raw.tell()):
            reads = iter(partial(raw.read1, READ_SIZE, "content-encoding" in self.headers), b"")
        else:
            reads = response.iter_content(READ_SIZE)
        try:
            for data in reads:
                self.heard_at = monotonic()
                ahead = len(data) if self._queue.empty() else ahead + len(data)
                self._count(len(data))
                yield data
                if ahead > MAX_AHEAD:
                    self._wait_for_client()
                if self._lease.cancelled:
                    return
        except (OSError, ValueError, HTTPError) as error:
            self.failure = broken(error)

    def _count(self, size: int) -> None:
        self._read_bytes += size
        if (unsent := self._read_bytes - self._passed_bytes) > MAX_AHEAD and self._hold:
            self._is_holding = True
            self._hold(self._kept_bytes + unsent)

    def _wait_for_client(self) -> None:
        self._caught_up.clear()
        if not (self._queue.empty() or self._lease.cancelled):
            self._caught_up.wait()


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
