"""A client's connection to a worker."""

import select
import socket
from contextlib import suppress
from dataclasses import dataclass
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
