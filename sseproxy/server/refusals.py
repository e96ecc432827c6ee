"""Refuses requests that can get no thread. The answer is made from the head alone, and leaves no record."""

import logging
import selectors
import socket
from collections.abc import Sequence
from time import monotonic

from sseproxy.core.errors import GatewayError
from sseproxy.formats import registry
from sseproxy.server.internals import Connection
from sseproxy.server.load import WorkerLoads
from sseproxy.server.waiting import WaitingConnections

SATURATED = "The gateway is saturated."
OUT_OF_THREADS = "The gateway is out of threads."
OUT_OF_DESCRIPTORS = "The gateway is out of file descriptors."
LOG_INTERVAL = 10.0  # seconds
TURN = 0.05  # seconds that the master spends refusing before it looks at its signals

log = logging.getLogger("sseproxy")


class Refusals:
    def __init__(self, reason: str) -> None:
        self._reason, self._unlogged, self._log_at = reason, 0, 0.0

    def response_to(self, head: bytes) -> bytes:
        """Returns a 503 in the client's format. The gateway is still healthy, and /healthz says so."""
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
        """Logs one line now and then, since a line for each refusal would add to the load."""
        if self._unlogged and monotonic() >= self._log_at:
            log.warning("%s Requests refused with 503 since the last such line: %d", self._reason, self._unlogged)
            self._unlogged, self._log_at = 0, monotonic() + LOG_INTERVAL


class LoadShedder:
    """Runs in the master, and refuses new connections while every worker is saturated.

    A saturated worker would be too slow even at that, since each system call sends its loop to the back of the queue
    for the interpreter's lock. The master has a lock of its own, and nothing else to do.
    """

    def __init__(self, loads: WorkerLoads, max_connections: int) -> None:
        self._loads, self._max_connections = loads, max_connections
        self._poller = selectors.PollSelector()  # it has no descriptor that a new worker would inherit
        self._waiting, self._refusals = WaitingConnections(self._poller, self._refuse), Refusals(SATURATED)

    def serve(self, listeners: Sequence[socket.socket]) -> bool:
        """Runs one turn. Returns False at once if there is nothing to do."""
        self._refusals.report()
        end = monotonic() + TURN
        while self._loads.all_saturated() and monotonic() < end:
            if not any(self._accept(listener) for listener in listeners):
                break
        if not (self._waiting or self._loads.all_saturated()):
            return False
        for key, _ in self._poller.select(max(end - monotonic(), 0)):
            key.data(key.fileobj)
        self._waiting.sweep()
        return True

    def close_inherited(self) -> None:
        """A new worker calls this, since its copies of the master's connections would keep them open."""
        self._waiting.close_by(0)
        self._waiting.sweep()

    def _accept(self, listener: socket.socket) -> bool:
        if len(self._waiting) > self._max_connections:
            self._waiting.evict_one()
        return self._waiting.accept(listener, None)

    def _refuse(self, conn: Connection) -> None:
        self._waiting.close_lingering(conn, self._refusals.response_to(conn.received))
