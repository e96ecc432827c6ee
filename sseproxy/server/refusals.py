"""Answers for requests that get no thread. They are made from the head alone, and have no record.

While every worker is saturated, the master takes the new connections and refuses them.

A saturated worker would be too slow even at that: each system call sends its loop to the back of the queue for the
interpreter's lock. The master has a lock of its own, and nothing else to do.
"""

import logging
import selectors
import socket
from collections.abc import Sequence
from time import monotonic

from sseproxy.core.errors import GatewayError
from sseproxy.formats import registry
from sseproxy.server.load import Shares
from sseproxy.server.lobby import Connection, Lobby

SATURATED = "The gateway is saturated."
OUT_OF_THREADS = "The gateway is out of threads."
OUT_OF_DESCRIPTORS = "The gateway is out of file descriptors."
LOG_INTERVAL = 10.0

log = logging.getLogger("sseproxy")


class Refusals:
    def __init__(self, reason: str) -> None:
        self._reason, self._unlogged, self._log_at = reason, 0, 0.0

    def response_to(self, head: bytes) -> bytes:
        """A 503 in the client's format. The gateway is still healthy, and /healthz says so."""
        first, *lines = head.partition(b"\r\n\r\n")[0].decode("latin-1").split("\r\n")
        method, _, target = first.partition(" ")
        path = target.partition(" ")[0].partition("?")[0].rstrip("/")
        if path == "/healthz":
            status, body = "200 OK", b'{"status":"ok"}'
        else:
            headers = {name.lower(): value for name, _, value in (line.partition(":") for line in lines)}
            client = registry.guessed(path, headers.get)
            error = GatewayError(503, f"{self._reason} Try again shortly.", retry_after=1)
            status, body = "503 Service Unavailable\r\nretry-after: 1", client.wire.error_json(error)
            self._unlogged += 1
        fields = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        return f"HTTP/1.1 {status}\r\n{fields}\r\n\r\n".encode() + (b"" if method == "HEAD" else body)

    def report(self) -> None:
        """One line now and then, since one for each would add to the load."""
        if self._unlogged and monotonic() >= self._log_at:
            log.warning("%s Requests refused with 503 since the last such line: %d", self._reason, self._unlogged)
            self._unlogged, self._log_at = 0, monotonic() + LOG_INTERVAL


TURN = 0.05  # seconds


class Overflow:
    def __init__(self, listeners: Sequence[socket.socket], shares: Shares, room: int) -> None:
        self._listeners, self._shares, self._room = listeners, shares, room
        self._poller = selectors.PollSelector()  # it has no descriptor that a new worker would inherit
        self._lobby, self._refusals = Lobby(self._poller, self._refuse), Refusals(SATURATED)

    def serve(self) -> bool:
        """One turn. Returns False at once if there is nothing to do."""
        self._refusals.report()
        end = monotonic() + TURN
        while self._shares.all_saturated() and monotonic() < end and any(map(self._accept, self._listeners)):
            pass
        if not (self._lobby or self._shares.all_saturated()):
            return False
        for key, _ in self._poller.select(max(end - monotonic(), 0)):
            key.data(key.fileobj)
        self._lobby.sweep()
        return True

    def leave_to_master(self) -> None:
        """In a new worker, whose copies of the sockets would keep them open."""
        self._lobby.close_by(0)
        self._lobby.sweep()

    def _accept(self, listener: socket.socket) -> bool:
        if len(self._lobby) > self._room:
            self._lobby.make_room()
        return self._lobby.accept(listener, None)

    def _refuse(self, conn: Connection) -> None:
        self._lobby.see_out(conn, self._refusals.response_to(conn.received))
