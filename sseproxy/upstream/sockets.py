"""Lets a thread read a reply without ever being stuck in a read.

A time-out inside `http.client` or urllib3 ruins the connection, and `poll` cannot tell whether their next read will
finish: half an HTTP chunk header or TLS record may be all that has come. So the waiting is done here, below both.
"""

import http.client
import socket
import ssl
from collections.abc import Callable
from io import BytesIO
from typing import Any

from urllib3.util import wait_for_read

READ_SIZE = 1 << 16
MAX_FRAMING = 1 << 14  # bytes in an HTTP chunk's header or the trailers, which are read again until they are whole

# This returns the seconds that a wait may last before it is asked again, or raises to end the wait.
Patience = Callable[[], float]


class _NotYet(Exception):
    """The read needs bytes that have not arrived."""


class _Received(BytesIO):
    """The bytes that have come from a socket, as the file that `http.client` reads.

    The reads name `BytesIO`, since each event makes three of them and `super()` is slower.
    """

    def __init__(self, sock: Any, file: Any, patience: Patience | None) -> None:
        super().__init__()
        self.may_wait = True  # otherwise a read that lacks bytes raises `_NotYet`
        self.patience, self._socket = patience, sock
        self._file = file  # the socket stays open until this is closed
        self._is_tls = isinstance(sock, ssl.SSLSocket) or not isinstance(sock, socket.socket)
        self._tls_may_have_more = self._has_ended = False
        self._size = 0
        self._fault: OSError | None = None
        sock.settimeout(0)

    def receive(self, timeout: float | None) -> None:
        """Adds what has arrived. If that is nothing, it waits up to `timeout` seconds."""
        must_wait = timeout != 0 and not self._tls_may_have_more
        if self._has_ended or (must_wait and not wait_for_read(self._socket, timeout)):
            return
        unread, self._tls_may_have_more = BytesIO.read(self), self._is_tls
        arrived = bytearray()
        try:
            while data := self._socket.recv(READ_SIZE):  # TLS gives one record at a time
                arrived += data
                if not self._is_tls or len(arrived) >= READ_SIZE:
                    break
            self._has_ended = not data
        except OSError as error:
            self._tls_may_have_more = False
            if not _would_block(error):
                self._has_ended, self._fault = True, error.with_traceback(None)  # the bytes before it go first
        self._size = len(unread) + len(arrived)
        super().__init__(unread + arrived)

    def has_more_than(self, size: int) -> bool:
        """The end of the connection counts as more."""
        return self._has_ended or self._size - self.tell() > size

    def read1(self, size: int | None = -1, /) -> bytes:
        data = BytesIO.read(self, size)
        while not data and size != 0 and self._wait_for_more():
            data = BytesIO.read(self, size)
        return data

    def read(self, size: int | None = -1, /) -> bytes:
        data = BytesIO.read(self, size)
        while len(data) != size and self._wait_for_more():
            data += BytesIO.read(self, size and size - len(data))
        return data

    def readline(self, size: int | None = -1, /) -> bytes:
        line = BytesIO.readline(self, size)
        while not line.endswith(b"\n") and len(line) != size and self._wait_for_more():
            line += BytesIO.readline(self, size and size - len(line))
        return line

    def close(self) -> None:
        super().close()
        self._file.close()

    def _wait_for_more(self) -> bool:
        if self._fault:
            raise self._fault
        if self._has_ended:
            return False
        if not self.may_wait:
            raise _NotYet
        self.receive(self.patience() if self.patience else None)
        return True


class SocketResponse(http.client.HTTPResponse):
    """Its reads block like the standard ones, unless `is_readable` has just returned True."""

    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._socket = sock
        self._body = b""  # what `is_readable` has read, and `read1` has yet to return
        self._is_over = False
        self._fault: Exception | None = None

    def read_head(self, patience: Patience | None) -> None:
        self.fp = self._received = _Received(self._socket, self.fp.detach(), patience)  # type: ignore[assignment]
        try:
            super().begin()
        finally:
            self._received.patience = None

    def is_readable(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for bytes, and says whether `read1` would now return at once."""
        if self._received.may_wait:  # some of the body may have come with the head
            self._received.may_wait = False
            self._read_received()
        if not (self._body or self._is_over):
            self._received.receive(timeout)
            self._read_received()
        return bool(self._body) or self._is_over

    def read1(self, n: int = -1) -> bytes:
        if self._received.may_wait:
            return super().read1(n)
        data, self._body = self._body[:n], self._body[n:]
        if self._fault and not data:
            raise self._fault
        return data

    def isclosed(self) -> bool:
        """urllib3 pools the connection as soon as this is true, which a garbled chunk would make it."""
        return super().isclosed() and not self._fault

    def close(self) -> None:
        self._is_over = True
        super().close()

    def _read_received(self) -> None:
        """Reads all HTTP chunks that have arrived. A read that runs out of bytes is undone, to be made again later."""
        received, chunks = self._received, []
        try:
            while not self._is_over:
                position, chunk_left = received.tell(), self.chunk_left
                chunks.append(super().read1(READ_SIZE))
                self._is_over = not chunks[-1] or self.length == 0
                if self._is_over or not received.has_more_than(len(b"\r\n") if self.chunk_left == 0 else 0):
                    break  # the usual way out, since a read that is undone costs as much as an event
        except _NotYet:
            if received.tell() - position > MAX_FRAMING:
                self._is_over, self._fault = True, http.client.LineTooLong("chunk framing")
            received.seek(position)
            self.chunk_left = chunk_left
        except (OSError, ValueError, http.client.HTTPException) as fault:
            self._is_over, self._fault = True, fault.with_traceback(None)  # the chunks before it go first
        self._body = b"".join(chunks)


def _would_block(error: OSError) -> bool:
    is_from_pyopenssl = isinstance(error, TimeoutError) and not error.errno  # a program may have put that into urllib3
    return is_from_pyopenssl or isinstance(error, (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError))
