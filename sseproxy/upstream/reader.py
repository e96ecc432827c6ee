"""Reads a reply on its request's thread, which never waits for longer than it chooses, and so can keep time.

A step that cannot be interrupted borrows a second thread while it lasts. Those are connecting, signing in, a large
upload, a stream's wait for its status line, and a wait for memory. Only `_ReadAhead` keeps one for a whole reply.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from io import BytesIO
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from urllib.parse import parse_qs, urlsplit

import requests
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError

from sseproxy.core.errors import ApiError, GatewayError, worth_hiding
from sseproxy.framing.frame import Piece
from sseproxy.upstream import threads
from sseproxy.upstream.client import broken
from sseproxy.upstream.connections import Lease, NeedsThread
from sseproxy.upstream.lines import pieces
from sseproxy.upstream.pacing import Pace
from sseproxy.upstream.sockets import READ_SIZE as READ_SIZE
from sseproxy.upstream.sockets import Patience, SocketResponse

MAX_AHEAD = 1 << 17  # bytes that may be read and not yet passed on, before they count or the provider has to wait
LARGE_EVENT = 1 << 20
_KEY_HEADER = re.compile("authorization|key|token", re.IGNORECASE)

Response = requests.Response
Send = Callable[[Lease], Response]
Read = Callable[[float], bytes | None]  # waits up to so many seconds; gives None if nothing came, and b"" at the end


class ResponseReader:
    """Its generators yield an empty piece whenever the time that `take` was given is up."""

    def __init__(self, send: Send | None, response: Response | None = None) -> None:
        """It makes the call with `send`, unless there is a `response` already."""
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.heard_at = 0.0  # when bytes last came, even if they ended no line
        self.ended = False  # `take` has returned all that there is
        self.failure: ApiError | None = None  # why the body did not reach its end
        self.pace = Pace()
        self._send = send
        self._lease = Lease() if response is None else _ResponseLease(response)
        self._response = response  # while it is this reader's to close
        self._closing = threading.Lock()
        self._ahead: _ReadAhead | None = None
        self._pieces: Iterator[Piece] = iter(())
        self._wait_until = 0.0
        self._hold: Callable[[int], None] | None = None
        self._is_holding = False
        self._read_bytes = self._taken_bytes = self._passed_bytes = self._kept_bytes = 0

    @property
    def was_sent(self) -> bool:
        return self._lease.connected

    def start(
        self, line_limit: int | None, hold: Callable[[int], None] | None = None, patience: Patience | None = None
    ) -> None:
        """With no limit, the body is not split into lines, whatever it looks like.

        `hold` is told how many bytes have been read and not yet passed on, whenever those are many. It may wait.
        With `patience`, the first `take` may last until the status line, and the call may then need no second thread.
        """
        self._hold = hold
        self._pieces = self._run(line_limit, patience)

    def take(self, timeout: float) -> list[Piece]:
        """Returns what has arrived. If that is nothing, it waits up to `timeout` seconds."""
        now = monotonic()
        self._wait_until = now + timeout
        if now < self.pace.next_read_at and timeout > 0:
            self._wait_until = min(self.pace.next_read_at, self._wait_until)  # the pause is all the waiting
            sleep(self._wait_until - now)
        if piece := next(self._pieces, None):
            self._taken_bytes = self._read_bytes
            return [piece]
        self.ended = piece is None
        return []

    def passed_on(self, is_rebuilt: bool) -> None:
        """All that was taken has gone to the client. A reply that is rebuilt keeps its large events, such as images."""
        if is_rebuilt and (size := self._taken_bytes - self._passed_bytes) > LARGE_EVENT:
            self._kept_bytes += size
        self._passed_bytes = self._taken_bytes
        if self._is_holding and self._hold and self._read_bytes - self._passed_bytes <= MAX_AHEAD:
            self._is_holding = False
            self._hold(self._kept_bytes)

    def close(self) -> None:
        """Ends the call. A last line that has no ending can still be taken."""
        self._lease.cancel()
        if self._ahead:
            self._ahead.wake()
        self._pieces = iter(list(self._pieces))
        self._release()

    def _run(self, line_limit: int | None, patience: Patience | None) -> Iterator[Piece]:
        try:
            if self._send and not self._lease.cancelled:
                yield from self._calling(patience)
            if (response := self._response) is not None and not self._lease.cancelled:
                self.headers = {name.lower(): value for name, value in response.headers.items()}
                self.status = response.status_code
                reads = self._reads(self._read_for(response))
                yield from pieces(reads, line_limit) if line_limit and self.status < 300 else reads
        except ApiError as error:
            self.failure = error.with_traceback(None)
        finally:
            self._send = None
            self._release()

    def _calling(self, patience: Patience | None) -> Iterator[bytes]:
        if patience:
            with suppress(NeedsThread):
                self._call(patience)
                return
        yield from self._on_thread(self._call)

    def _call(self, patience: Patience | None = None) -> None:
        send, lease = self._send, self._lease
        if not send:  # the reader was closed before this thread began
            return
        lease.patience, lease.on_read = patience, self._count
        try:
            self._response = send(lease)
        except BaseException:
            lease.release()
            raise
        finally:
            lease.patience = lease.on_read = None  # a pooled connection keeps its lease, and these hold the request
        self._send = None  # it holds the request's body
        if lease.cancelled:
            self._release()

    def _release(self) -> None:
        """A call that outlasts `close` comes here too, on its own thread."""
        with self._closing:
            response, self._response = self._response, None
        if response is not None:
            response.close()
            self._lease.release()

    def _read_for(self, response: Response) -> Read:
        raw, socket_response = response.raw, self._lease.response
        if isinstance(raw, BytesIO):
            return lambda timeout: raw.read(READ_SIZE)
        if socket_response and "content-encoding" not in self.headers:
            return partial(_read_socket, socket_response, raw)
        self._ahead = _ReadAhead(response, self._lease)
        self._response = None
        return self._ahead.read

    def _reads(self, read: Read) -> Iterator[bytes]:
        """A break ends this like a close, so that `iter_lines` still gives up its last line."""
        try:
            while not self._lease.cancelled and (data := read(self._time_left())) != b"":
                if data:
                    self.heard_at = monotonic()
                    self.pace.note_read(len(data), self.heard_at)
                    self._read_bytes += len(data)
                    if self._hold and self._read_bytes - self._passed_bytes > MAX_AHEAD:
                        yield from self._on_thread(self._count)
                yield data or b""
        except (OSError, ValueError, HTTPError) as error:
            self.failure = broken(error)

    def _count(self, size: int = 0) -> None:
        """This may wait for room in memory."""
        self._read_bytes += size
        if (unsent := self._read_bytes - self._passed_bytes) > MAX_AHEAD and self._hold:
            self._is_holding = True
            self._hold(self._kept_bytes + unsent)

    def _time_left(self) -> float:
        return max(self._wait_until - monotonic(), 0)

    def _on_thread(self, job: Callable[[], None]) -> Iterator[bytes]:
        """Waits for a job on another thread, unless the reader is closed first."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()
        _start_thread(partial(_report, job, outcome))
        while not self._lease.cancelled:
            try:
                error = outcome.get(timeout=self._time_left())
            except Empty:
                yield b""
                continue
            if error:
                raise error
            return


class _ReadAhead:
    """Reads a body on a thread of its own, for the two kinds whose next read may block whatever the socket says.

    urllib3 reads a compressed body until it can decode some. A view's own response, or a mock, hides its buffers.
    """

    def __init__(self, response: Response, lease: Lease) -> None:
        self._lease = lease
        self._queue: SimpleQueue[bytes] = SimpleQueue()
        self._caught_up = threading.Event()
        self._has_ended = False
        self._fault: Exception | None = None
        _start_thread(partial(self._run, response))

    def read(self, timeout: float) -> bytes | None:
        reads: list[bytes] = []
        with suppress(Empty):
            while not self._has_ended:
                reads.append(self._queue.get(timeout=0 if reads else timeout))
                self._has_ended = not reads[-1]
        self.wake()
        if data := b"".join(reads):
            return data
        if self._has_ended and self._fault:
            raise self._fault
        return b"" if self._has_ended else None

    def wake(self) -> None:
        if not self._caught_up.is_set():
            self._caught_up.set()

    def _run(self, response: Response) -> None:
        ahead = 0
        try:
            with closing(response):
                for data in filter(None, _blocking_reads(response)):
                    ahead = len(data) if self._queue.empty() else ahead + len(data)
                    self._queue.put(data)
                    if ahead > MAX_AHEAD:
                        self._wait_for_client()
                    if self._lease.cancelled:
                        break
        except Exception as fault:
            self._fault = fault
        finally:
            self._lease.release()
            self._queue.put(b"")

    def _wait_for_client(self) -> None:
        self._caught_up.clear()
        if not (self._queue.empty() or self._lease.cancelled):
            self._caught_up.wait()


def _read_socket(response: SocketResponse, raw: BaseHTTPResponse, timeout: float) -> bytes | None:
    return raw.read1(READ_SIZE, False) if response.is_readable(timeout) else None


def _blocking_reads(response: Response) -> Iterator[bytes]:
    raw = response.raw
    if isinstance(raw, BaseHTTPResponse) and not (raw.closed or raw.tell()):
        return iter(partial(raw.read1, READ_SIZE, "content-encoding" in response.headers), b"")
    return response.iter_content(READ_SIZE)


def _start_thread(job: Callable[[], None]) -> None:
    try:
        threads.start(job)
    except RuntimeError:
        raise GatewayError(503, "The gateway is out of threads.", retry_after=1) from None


def _report(job: Callable[[], None], outcome: SimpleQueue[Exception | None]) -> None:
    try:
        job()
    except Exception as error:
        outcome.put(error)
    else:
        outcome.put(None)


class _ResponseLease(Lease):
    def __init__(self, response: Response) -> None:
        super().__init__()
        self._raw = response.raw

    def cancel(self) -> None:
        super().cancel()
        with suppress(AttributeError, ValueError, RuntimeError, OSError):  # a mock, or it has been read to its end
            self._raw.shutdown()


def reader_of(response: Response) -> ResponseReader:
    return ResponseReader(None, response)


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
