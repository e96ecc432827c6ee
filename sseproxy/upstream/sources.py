"""Where a reply's bytes come from: a socket that is read without blocking, or a body that is already at hand."""

import re
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress

from sseproxy.errors import ApiError, bad_answer
from sseproxy.upstream import internals
from sseproxy.upstream.http1 import ResponseParser
from sseproxy.upstream.pool import NOT_YET, Pool
from sseproxy.upstream.waiting import Waiter

READ_SIZE = 1 << 16
_DIAL_TICK = 0.03  # how often the client is looked at while connecting


class Source(ABC):
    may_linger = False  # reading on after the answer cannot block

    def __init__(self) -> None:
        self.head = ResponseParser()

    @abstractmethod
    def read(self, waiter: Waiter, timeout: float) -> bytes | None:
        """Some of the decoded body; None if none has come yet; empty at its end. Raises if it broke off."""

    @abstractmethod
    def close(self) -> None: ...


class Ready(Source):
    """A body that cannot be waited for with a time-out: a mock's, or one that requests has already read."""

    def __init__(self, pieces: Iterator[bytes], close: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._pieces, self._close = pieces, close

    def read(self, waiter: Waiter, timeout: float) -> bytes | None:
        try:
            return next(self._pieces, b"")
        except Exception as error:
            raise broken(error) from None

    def close(self) -> None:
        self._close()


class Failed(Ready):
    """A call that could not be made. It fails when read, like any other."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(iter(()))
        self._error = error

    def read(self, waiter: Waiter, timeout: float) -> bytes | None:
        raise self._error


class Connected(Source):
    """A response on an open socket."""

    may_linger = True

    def __init__(
        self, sock: socket.socket | None, ahead: bytes = b"", close: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__()
        self._sock, self._ahead, self._close = sock, ahead, close
        self._waiter: Waiter | None = None  # the one that is set up for this socket
        self._heard = self._more = False
        self._unsent: list[memoryview] = []
        self._decompressor: internals.ContentDecoder | None = None

    def read(self, waiter: Waiter, timeout: float) -> bytes | None:
        head = self.head
        if self._decompressor and self._decompressor.has_unconsumed_tail:
            return self._decompress(b"")
        if head.garbled:
            raise bad_answer("did not answer in valid HTTP")
        if head.done or not self._sock:
            return b""
        if self._waiter is not waiter:
            self._waiter = waiter
            self._send(self._sock)
            waiter.watch(self._sock, writing=bool(self._unsent))
        if self._ahead:
            data, self._ahead = self._ahead, b""
        elif self._more or waiter.wait(timeout):
            if self._unsent:
                self._waiter = None
            if (received := self._receive(self._sock)) is None:
                return None
            data = received
        else:
            return None
        if not data:
            if head.ends_on_close:
                return b""
            raise bad_answer("closed the connection before the answer was complete")
        self._heard = True
        body = head.feed(data)
        if body and "content-encoding" in head.headers:
            return self._decompress(body)
        return body or None

    def close(self) -> None:
        self._close()

    def _send(self, sock: socket.socket) -> None:
        """A provider may answer, and stop reading, before a large request is out. Reading tells what happened."""
        unsent = self._unsent
        try:
            while unsent:
                unsent[0] = unsent[0][sock.send(unsent[0]) :]
                if not unsent[0]:
                    del unsent[0]
        except NOT_YET:
            pass
        except OSError:
            unsent.clear()

    def _receive(self, sock: socket.socket) -> bytes | None:
        data = None
        try:
            data = sock.recv(READ_SIZE)
            if type(sock) is not socket.socket:  # TLS gives one record at a time, and may buffer others
                while data and len(data) < READ_SIZE and (more := sock.recv(READ_SIZE)):
                    data += more
                self._more = True
        except NOT_YET:
            self._more = False
        except OSError as error:
            if not data:
                raise broken(error) from None
        return data

    def _decompress(self, data: bytes) -> bytes | None:
        if (encoding := self.head.headers["content-encoding"].lower()) in ("", "identity", "none"):
            return data
        self._decompressor = self._decompressor or internals.decompressor(encoding)
        try:
            return self._decompressor.decompress(data, max_length=READ_SIZE * 4) or None
        except Exception:
            raise bad_answer("sent a compressed body that cannot be decoded") from None


class Requested(Connected):
    """A request that is sent when its reply is first read, so that every wait can be cut short."""

    def __init__(self, pool: Pool, head: bytes, body: bytes) -> None:
        super().__init__(None)
        self._pool = pool
        self._request = [head + body] if len(body) < READ_SIZE else [head, body]
        self._dialing: Future[socket.socket] | None = None
        self._deadline = 0.0
        self._reused = False

    def read(self, waiter: Waiter, timeout: float) -> bytes | None:
        if self._heard:
            return Connected.read(self, waiter, timeout)
        if not (self._sock or self._connect(waiter, timeout)):
            return None
        try:
            return super().read(waiter, timeout)
        except ApiError:
            if not (self._reused and self._sock):
                raise
            self._sock.close()  # the provider had closed it meanwhile, which is no failure
            self._sock = None
            return None
        finally:
            if self._heard:
                self._request = []

    def close(self) -> None:
        sock, self._sock = self._sock, None
        if self._dialing:
            self._dialing.add_done_callback(_discard)
        if isinstance(sock, socket.socket) and self.head.done and self.head.reusable and not self._unsent:
            self._pool.keep(sock)
        elif sock:
            sock.close()

    def _connect(self, waiter: Waiter, timeout: float) -> bool:
        if not self._dialing:
            waiter.watch(None)
            self._sock = None if self._reused else self._pool.take()
            self._reused = bool(self._sock)
        if not self._sock:
            self._sock = self._dial(waiter, timeout)
        self._waiter, self._unsent = None, [memoryview(piece) for piece in self._request]
        return bool(self._sock)

    def _dial(self, waiter: Waiter, timeout: float) -> socket.socket | None:
        if not self._dialing:
            self._dialing, self._deadline = self._pool.dial(), time.monotonic() + self._pool.connect_timeout
        if not wait([self._dialing], min(timeout, _DIAL_TICK)).done:
            waiter.wait(0)
            if time.monotonic() > self._deadline:
                raise unreachable(TimeoutError(), self._pool.via)
            return None
        dialing, self._dialing = self._dialing, None
        if error := dialing.exception():
            raise unreachable(error, self._pool.via)
        sock = dialing.result()
        if not isinstance(sock, socket.socket):  # TLS inside a proxy's TLS cannot resume a write, so it is used once
            with suppress(OSError):
                sock.sendall(b"".join(self._request))
            self._request = []
        sock.settimeout(0)
        return sock


def unreachable(error: BaseException, via: str) -> ApiError:
    cause = _cause(error)
    return ApiError(504 if cause == "timed out" else 502, f"The provider could not be reached{via} ({cause}).")


def broken(error: BaseException) -> ApiError:
    return bad_answer(f"broke the connection before the answer was complete ({_cause(error)})")


def _cause(error: BaseException) -> str:
    """What the system said, never an exception's own text, which may hold a URL or a header."""
    while (inner := error.__cause__ or error.__context__) and not getattr(error, "errno", None):
        error = inner
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or getattr(error, 'reason', 'failed')}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if refused := re.match(r"Tunnel connection failed: ([0-9]{3})", str(error)):
        return f"the proxy answered {refused[1]}"
    return getattr(error, "strerror", None) or type(error).__name__


def _discard(dialing: Future[socket.socket]) -> None:
    if not dialing.exception():
        dialing.result().close()
