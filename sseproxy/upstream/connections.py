"""Extends urllib3's connections, so that another thread can cancel a call and idle connections are closed."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from urllib3.connection import HTTPConnection
from urllib3.util import wait_for_read

from sseproxy.core.forks import PerProcess
from sseproxy.upstream.sockets import Patience, SocketResponse

MAX_IDLE_SECONDS = 60  # routers on the way forget idle connections without a word
SWEEP_SECONDS = 10

_current: ContextVar["Lease"] = ContextVar("lease")
_idle: PerProcess[dict["_LeasedConnection", float]] = PerProcess(dict)  # since when each has been idle


class NeedsThread(Exception):
    """The call has to be made again, on a thread that may block. No provider has had a whole request."""


class Lease:
    """One call's hold on a connection."""

    def __init__(self) -> None:
        self.cancelled = self.connected = self.reused = self.needs_new_connection = False
        self.on_read: Callable[[int], None] | None = None  # is told of bytes that the call reads before it returns
        self.patience: Patience | None = None  # set while the call is made on the request's own thread
        self.response: SocketResponse | None = None
        self._connection: _LeasedConnection | None = None
        self._socket: Any = None

    def begin(self) -> None:
        """Claim the connection on which this thread sends its next request."""
        self.connected = self.reused = False
        self.response = None
        _current.set(self)

    def will_block(self) -> None:
        """Comes before any step of a call that could keep the request's thread from keeping time."""
        if self.patience:
            raise NeedsThread

    def take(self, connection: "_LeasedConnection") -> None:
        with connection.lease_lock:
            connection.lease, self.connected = self, True
            self._socket = getattr(connection.sock, "socket", connection.sock)  # TLS inside a proxy's TLS wraps it
            self._connection = connection
        if self.cancelled:
            raise ConnectionAbortedError

    def release(self) -> None:
        connection, self._connection, self.response = self._connection, None, None
        if connection:
            with connection.lease_lock:
                if connection.lease is self and connection.sock:
                    _idle.get()[connection] = time.monotonic()

    def cancel(self) -> None:
        """Wakes the thread that is sending or reading. The connection may have passed to another call by now."""
        self.cancelled = True
        if connection := self._connection:
            with connection.lease_lock, suppress(OSError):
                if connection.lease is self:
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # below TLS, which that thread is using


class _LeasedResponse(SocketResponse):
    def begin(self) -> None:
        lease = _current.get()
        lease.response = self
        self.read_head(lease.patience)


class _LeasedConnection(HTTPConnection):
    response_class = _LeasedResponse

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.lease: Lease | None = None
        self.lease_lock = threading.Lock()

    @property
    def is_connected(self) -> bool:
        """The pool asks this before it uses a connection again."""
        _sweeper.sweep(every=SWEEP_SECONDS)
        with self.lease_lock:
            self.lease = lease = _current.get()
            since = _idle.get().pop(self, time.monotonic())
        is_recent = time.monotonic() - since < MAX_IDLE_SECONDS
        return is_recent and not lease.needs_new_connection and super().is_connected

    def close_if_stale(self, oldest: float) -> None:
        idle = _idle.get()
        with self.lease_lock:
            if self in idle and (idle[self] <= oldest or _has_hung_up(self.sock)):
                del idle[self]
                self.close()

    def connect(self) -> None:
        _current.get().will_block()
        _sweeper.sweep(every=SWEEP_SECONDS / 100)  # a provider that closed one connection may have closed them all
        self.lease = None
        super().connect()

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock is None:
            self.connect()
        lease = _current.get()
        lease.reused = self.lease is not None
        lease.take(self)
        # A long upload is timed like any other wait for output. On the request's thread, one that does not fit the
        # socket's buffer fails at once, and is sent again as if the connection had been stale.
        self.timeout = 0 if lease.patience else None
        super().request(*args, **kwargs)


def _has_hung_up(idle: socket.socket | None) -> bool:
    try:
        return idle is None or wait_for_read(idle, timeout=0)
    except (OSError, ValueError):  # its pool is being closed on another thread
        return True


class _Sweeper:
    """urllib3 would keep a connection that is not asked for again for ever, even after the provider has closed it."""

    swept_at = 0.0

    def sweep(self, every: float) -> None:
        if (now := time.monotonic()) - self.swept_at >= every:
            self.swept_at = now
            for connection in _idle.get().copy():
                connection.close_if_stale(now - MAX_IDLE_SECONDS)


_sweeper = _Sweeper()


@cache
def with_leases(base: type[HTTPConnection]) -> type[HTTPConnection]:
    """Adds leases to a pool's own connection class, whether plain, TLS or SOCKS."""
    return type(base.__name__, (_LeasedConnection, base), {})
