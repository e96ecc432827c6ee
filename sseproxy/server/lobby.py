"""Where connections wait without a thread: for a request's whole head, or for the end of an upload that was refused.

However slow or many they are, they cost a descriptor each, and those that have shown no key give way first.

A client's connection to a worker.
"""

import errno
import re
import select
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic
from typing import Any


@dataclass(eq=False, slots=True)
class Connection:
    """Gunicorn reads `sock`, `client` and `server`."""

    sock: socket.socket
    client: Any
    server: Any
    known: bool = False  # it has shown a key, or needs none
    received: bytes = b""  # of the next request
    unwanted: float = 0  # bytes to throw away before that: the rest of a body that was refused
    due: float = 0  # when the lobby gives up on it
    request: Any = None  # gunicorn's, while a thread serves it

    @property
    def unread(self) -> float:
        """How much of the request's body is still to come. For a chunked one nobody knows, so it is infinite."""
        reader = self.request.body.reader
        if hasattr(reader, "length"):
            return int(reader.length)
        return float("inf") if reader.parser or self.request.body.failed else 0

    @property
    def is_stuck(self) -> bool:
        """Whether its thread waits for the client to read or to send."""
        poller = select.poll()
        with suppress(ValueError):  # its thread has just closed it
            poller.register(self.sock, select.POLLOUT)
        return not poller.poll(0) or bool(self.request and self.unread)

    def cut_off(self) -> None:
        """Frees a thread that waits on it."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)


HEAD_SECONDS = 10.0  # for a whole head, unless `send_timeout` is less
MAX_HEAD_BYTES = 1 << 16
IDLE_SECONDS = 75.0  # longer than a load balancer keeps an idle connection
UPLOAD_SECONDS = 5.0  # for the rest of a request that was refused
NEWCOMERS = 16  # so many connections that have shown no key are safe from idle ones that have

_HEAD_END = re.compile(rb"\n\r?\n")  # a bare LF is gunicorn's to refuse
_OUT_OF_ROOM = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Lobby:
    """It registers callbacks with `poller`, and hands each connection that has a whole head to `on_head`."""

    def __init__(self, poller: selectors.BaseSelector, on_head: Callable[[Connection], None]) -> None:
        self._poller, self._on_head = poller, on_head
        self.head_seconds = HEAD_SECONDS
        self.no_room_at = -inf  # when a connection last found no descriptor, and nobody to give way
        self._strangers: dict[Connection, None] = {}  # in the order of arrival
        self._known: dict[Connection, None] = {}
        self._closes_at, self._swept_at = inf, 0.0

    def __len__(self) -> int:
        return len(self._strangers) + len(self._known)

    def accept(self, listener: socket.socket, address: object) -> bool:
        """Returns whether somebody was waiting."""
        try:
            sock, client = listener.accept()
        except OSError as error:
            if error.errno in _OUT_OF_ROOM:
                self.no_room_at = self.no_room_at if self else monotonic()
                self.make_room()
            return False
        self._read(Connection(sock, client, address, due=monotonic() + self.head_seconds))
        return True

    def take_back(self, conn: Connection) -> None:
        """After a response that leaves the connection open."""
        conn.due = monotonic() + (UPLOAD_SECONDS if conn.unwanted else IDLE_SECONDS)
        received, conn.received = conn.received, b""
        self._note(conn, received)

    def see_out(self, conn: Connection, response: bytes = b"") -> None:
        """Closing with unread data resets the connection, and the client may lose the response that it was sent."""
        with suppress(OSError):
            if response:
                conn.sock.send(response, socket.MSG_DONTWAIT)
            conn.sock.shutdown(socket.SHUT_WR)
        conn.received, conn.unwanted, conn.known = b"", inf, False
        self.take_back(conn)

    def make_room(self) -> None:
        waiting = self._strangers if len(self._strangers) > NEWCOMERS or not self._known else self._known
        if waiting:
            self._close(next(iter(waiting)))

    def close_by(self, deadline: float) -> None:
        self._closes_at = min(self._closes_at, deadline)

    def sweep(self) -> None:
        """Closes those whose time is up."""
        if (now := monotonic()) - self._swept_at > 0.25 or now >= self._closes_at:
            self._swept_at = now
            for conn in [*self._strangers, *self._known]:
                if now >= min(conn.due, self._closes_at):
                    self._close(conn)

    def _read(self, conn: Connection) -> None:
        try:
            data = conn.sock.recv(1 << 20 if conn.unwanted else MAX_HEAD_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return self._wait(conn)
        except OSError:
            data = b""
        return self._note(conn, data) if data else self._close(conn)

    def _note(self, conn: Connection, data: bytes) -> None:
        if conn.unwanted:
            skipped = int(min(conn.unwanted, len(data)))
            data, conn.unwanted = data[skipped:], conn.unwanted - skipped
            if not conn.unwanted:
                conn.due = monotonic() + IDLE_SECONDS
        searched = len(conn.received)
        if data and not searched:
            conn.due = min(conn.due, monotonic() + self.head_seconds)
        conn.received += data
        if _HEAD_END.search(conn.received, max(searched - 2, 0), MAX_HEAD_BYTES):
            self._leave(conn)
            self._on_head(conn)
        elif len(conn.received) >= MAX_HEAD_BYTES:
            self._leave(conn)
            self.see_out(conn, _TOO_LARGE)
        else:
            self._wait(conn)

    def _wait(self, conn: Connection) -> None:
        if conn not in (waiting := self._known if conn.known else self._strangers):
            waiting[conn] = None
            self._poller.register(conn.sock, selectors.EVENT_READ, partial(self._on_readable, conn))

    def _on_readable(self, conn: Connection, _: object) -> None:
        if conn in self._known or conn in self._strangers:  # it may have given way earlier in this turn
            self._read(conn)

    def _leave(self, conn: Connection) -> None:
        if conn in (waiting := self._known if conn.known else self._strangers):
            del waiting[conn]
            self._poller.unregister(conn.sock)

    def _close(self, conn: Connection) -> None:
        self._leave(conn)
        conn.sock.close()
