"""What the app can learn from its WSGI server beyond the standard: the client's socket, uploads and shutdown."""

import os
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from math import ceil, inf
from typing import Any
from wsgiref.types import WSGIEnvironment

from sseproxy.server.internals import Receive, Stoppable, stock_worker, wrapped_receive

KILL_MARGIN = 3  # seconds for noticing the signal and writing the error endings
STALLED = (TimeoutError, BlockingIOError)  # what the two kinds of time-out raise
_LINGER = "HH" if sys.platform == "win32" else "ii"
_KERNEL_TIMEOUTS = sys.platform == "linux" and sys.maxsize > 2**32  # where `timeval` is two longs


def client_socket(environ: WSGIEnvironment, send_timeout: float) -> socket.socket | None:
    sock = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if not isinstance(sock, socket.socket):
        return None
    # Without a time-out, a client that stops reading would hold its thread for ever.
    if not ("gunicorn.socket" in environ and set_kernel_timeout(sock, send_timeout)):
        sock.settimeout(send_timeout)
    return sock


def has_left(client: socket.socket) -> bool:
    """Whether the client has closed its connection. This never waits."""
    if sys.platform == "linux":
        poller = select.poll()
        poller.register(client, select.POLLRDHUP)
        return bool(poller.poll(0))
    timeout = client.gettimeout()
    try:
        client.settimeout(0)
        return not socket.socket.recv(client, 1, socket.MSG_PEEK)  # below TLS
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    finally:
        client.settimeout(timeout)


def set_kernel_timeout(sock: socket.socket, seconds: float) -> bool:
    """Unlike Python's time-out, this costs no `poll` before each write. Says whether it could be set."""
    if not _KERNEL_TIMEOUTS or type(sock) is not socket.socket:  # TLS would try again for ever
        return False
    timeval = struct.pack("ll", *divmod(ceil(seconds * 1e6), 10**6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    return True


@contextmanager
def upload_reader(environ: WSGIEnvironment, arrived: Callable[[int], None]) -> Iterator[Callable[[int], bytes]]:
    """Gives a `read` for the body. `arrived` hears of bytes as they come, and may raise to end the wait for more."""
    stream = environ["wsgi.input"]

    def counted(receive: Receive) -> Receive:
        def receive_and_count(size: int) -> bytes:
            data = receive(size)
            arrived(len(data))
            return data

        return receive_and_count

    # Gunicorn's `read` returns only when it has all that was asked for, so the count is taken below it.
    with wrapped_receive(stream if "gunicorn.socket" in environ else None, counted) as is_counted:
        yield stream.read if is_counted else counted(getattr(stream, "read1", stream.read))


def reset_unless_whole(environ: WSGIEnvironment, writes: Iterator[bytes]) -> Iterator[bytes]:
    """Over HTTP/1.0 a close ends the body, so until the last write a close must be a reset, even if we are killed."""
    sock = environ.get("gunicorn.socket") or environ.get("werkzeug.socket")
    if environ.get("SERVER_PROTOCOL") != "HTTP/1.0" or not isinstance(sock, socket.socket):
        return writes
    return _with_reset(sock, writes)


def _with_reset(sock: socket.socket, writes: Iterable[bytes]) -> Iterator[bytes]:
    _set_reset(sock, True)
    try:
        yield from writes
    except BaseException:
        _reset_now(sock)
        raise
    _set_reset(sock, False)


def _reset_now(sock: socket.socket) -> None:
    """Most servers shut a socket down before they close it, and the client would take that for the body's end.

    So the connection is closed here, and the server is left a dead one under the same descriptor.
    """
    with suppress(OSError, ValueError):
        dead, peer = socket.socketpair()
        with dead, peer:
            os.dup2(dead.fileno(), sock.fileno(), inheritable=False)


def _set_reset(sock: socket.socket, on: bool) -> None:
    with suppress(OSError):  # the client may be gone
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack(_LINGER, on, 0))


class Drain:
    """Gunicorn kills a stopping worker after `graceful_timeout`. Streams must have their endings by then."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.worker: Any = None  # the worker of `serve` puts itself here
        self._since: float | None = None

    def stop_at(self) -> float:
        """When open streams must end, on the monotonic clock. It is infinite until the worker is told to stop."""
        worker: Stoppable | None = self.worker or stock_worker()
        if not worker or worker.alive:
            return inf
        self._since = self._since or time.monotonic()
        return self._since + min(self.timeout, float(worker.cfg.graceful_timeout) - KILL_MARGIN)


class _Current(threading.local):
    """Callbacks that the worker of `serve` sets on each request's thread. Under other servers they are None."""

    # The app calls this with the number of open requests once it accepts the caller. It returns a reason to refuse.
    refusal: Callable[[int], str | None] | None = None
    # The app calls this each time it has passed on a read from a provider.
    note_read: Callable[[], None] | None = None


current = _Current()
