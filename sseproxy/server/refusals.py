"""Answers for requests that get no thread. They are made from the head alone, and have no record."""

import logging
from time import monotonic

from sseproxy.core.errors import GatewayError
from sseproxy.formats import registry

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
            client, _ = registry.routed(path) or (registry.guessed(path, headers.get), None)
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
