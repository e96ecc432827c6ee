"""Connections that wait without a thread: for a request's whole head, or for the end of a refused upload.

However slow or many they are, each costs only a descriptor. When room runs out, anonymous ones are closed first.
"""

import errno
import re
import select
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from sseproxy.server.internals import Connection

HEAD_SECONDS = 10.0  # for a whole head, unless `send_timeout` is less
MAX_HEAD_BYTES = 1 << 16
IDLE_SECONDS = 75.0  # longer than a load balancer keeps an idle connection
UPLOAD_SECONDS = 5.0  # for the rest of a request that was refused
MIN_ANONYMOUS = 16  # this many new connections are kept, even if idle authenticated ones must go for them

_HEAD_END = re.compile(rb"\n\r?\n")  # a bare LF is gunicorn's to refuse
_OUT_OF_ROOM = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class WaitingConnections:
    """It registers callbacks with `poller`, and hands each connection that has a whole head to `on_head`."""

    def __init__(self, poller: selectors.BaseSelector, on_head: Callable[[Connection], None]) -> None:
        self._poller, self._on_head = poller, on_head
        self.head_seconds = HEAD_SECONDS
        self.out_of_descriptors_at = -inf  # when `accept` last failed with no connection to evict
        self._anonymous: dict[Connection, None] = {}  # in the order of arrival
        self._authenticated: dict[Connection, None] = {}
        self._closes_at, self._swept_at = inf, 0.0

    def __len__(self) -> int:
        return len(self._anonymous) + len(self._authenticated)

    def accept(self, listener: socket.socket, address: object) -> bool:
        """Returns whether a connection was accepted."""
        try:
            sock, client = listener.accept()
        except OSError as error:
            if error.errno in _OUT_OF_ROOM:
                if len(self) == 0:
                    self.out_of_descriptors_at = monotonic()
                self.evict_one()
            return False
        self._read(Connection(sock, client, address, deadline=monotonic() + self.head_seconds))
        return True

    def keep_alive(self, conn: Connection) -> None:
        """Waits for the next request on a connection that has had its response."""
        conn.deadline = monotonic() + (UPLOAD_SECONDS if conn.to_discard else IDLE_SECONDS)
        received, conn.received = conn.received, b""
        self._receive(conn, received)

    def close_lingering(self, conn: Connection, response: bytes = b"") -> None:
        """Discards input until the client closes. An early close would reset it, and could lose the response."""
        with suppress(OSError):
            if response:
                conn.sock.send(response, socket.MSG_DONTWAIT)
            conn.sock.shutdown(socket.SHUT_WR)
        conn.received = b""
        conn.to_discard = inf
        conn.authenticated = False
        self.keep_alive(conn)

    def evict_one(self) -> None:
        """Closes the oldest anonymous connection or, if those are few, the oldest authenticated one."""
        spare_anonymous = self._authenticated and len(self._anonymous) <= MIN_ANONYMOUS
        waiting = self._authenticated if spare_anonymous else self._anonymous
        if waiting:
            self._close(next(iter(waiting)))

    def close_by(self, deadline: float) -> None:
        self._closes_at = min(self._closes_at, deadline)

    def sweep(self) -> None:
        """Closes the connections whose time is up."""
        if (now := monotonic()) - self._swept_at > 0.25 or now >= self._closes_at:
            self._swept_at = now
            for conn in [*self._anonymous, *self._authenticated]:
                if now >= min(conn.deadline, self._closes_at):
                    self._close(conn)

    def _read(self, conn: Connection) -> None:
        try:
            data = conn.sock.recv(1 << 20 if conn.to_discard else MAX_HEAD_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return self._watch(conn)
        except OSError:
            data = b""
        return self._receive(conn, data) if data else self._close(conn)

    def _receive(self, conn: Connection, data: bytes) -> None:
        if conn.to_discard:
            skipped = int(min(conn.to_discard, len(data)))
            data = data[skipped:]
            conn.to_discard -= skipped
            if not conn.to_discard:
                conn.deadline = monotonic() + IDLE_SECONDS
        searched = len(conn.received)
        if data and not searched:
            conn.deadline = min(conn.deadline, monotonic() + self.head_seconds)
        conn.received += data
        if _HEAD_END.search(conn.received, max(searched - 2, 0), MAX_HEAD_BYTES):
            self._unwatch(conn)
            self._on_head(conn)
        elif len(conn.received) >= MAX_HEAD_BYTES:
            self._unwatch(conn)
            self.close_lingering(conn, _TOO_LARGE)
        else:
            self._watch(conn)

    def _group_of(self, conn: Connection) -> dict[Connection, None]:
        return self._authenticated if conn.authenticated else self._anonymous

    def _watch(self, conn: Connection) -> None:
        waiting = self._group_of(conn)
        if conn not in waiting:
            waiting[conn] = None
            self._poller.register(conn.sock, selectors.EVENT_READ, partial(self._on_readable, conn))

    def _on_readable(self, conn: Connection, _: object) -> None:
        if conn in self._authenticated or conn in self._anonymous:  # it may have been evicted earlier in this turn
            self._read(conn)

    def _unwatch(self, conn: Connection) -> None:
        waiting = self._group_of(conn)
        if conn in waiting:
            del waiting[conn]
            self._poller.unregister(conn.sock)

    def _close(self, conn: Connection) -> None:
        self._unwatch(conn)
        conn.sock.close()


def is_stuck(conn: Connection) -> bool:
    """Whether the connection's thread is waiting for the client to read or to send."""
    poller = select.poll()
    with suppress(ValueError):  # its thread has just closed it
        poller.register(conn.sock, select.POLLOUT)
    return not poller.poll(0) or conn.unread_bytes() > 0


def abort(conn: Connection) -> None:
    """Frees the thread that is waiting on the connection."""
    with suppress(OSError):
        conn.sock.shutdown(socket.SHUT_RDWR)
