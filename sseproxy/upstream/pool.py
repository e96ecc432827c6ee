"""Connections to one provider: opened without blocking the request, and kept for the next one."""

import socket
import ssl
import threading
import time
from collections import deque
from concurrent.futures import Future

from urllib3 import HTTPConnectionPool

from sseproxy.upstream import internals

MAX_IDLE_SECONDS = 60  # gateways on the way forget idle connections without a word
NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def via(proxy: object) -> str:
    """The words that name a proxy in an error: its host and port, and never its credentials."""
    address = str(proxy or "").rpartition("@")[2].rpartition("://")[2].partition("/")[0]
    return f" through the proxy {address}" if address else ""


class Pool:
    def __init__(self, factory: HTTPConnectionPool, connect_timeout: float, size: int, *, secure: bool) -> None:
        self.connect_timeout, self.via = connect_timeout, via(factory.proxy)
        self._factory, self._size = factory, size
        self._tunnel = secure and bool(factory.proxy)  # so that the proxy never sees the key
        self._idle: deque[tuple[float, socket.socket]] = deque()
        self._lock = threading.Lock()

    def dial(self) -> Future[socket.socket]:
        """Name lookup, a proxy and the TLS handshake all block, so a short-lived thread does them."""
        dialing: Future[socket.socket] = Future()

        def connect() -> None:
            try:
                dialing.set_result(internals.connect(self._factory, self.connect_timeout, self._tunnel))
            except Exception as error:
                dialing.set_exception(error)

        threading.Thread(target=connect, name="sseproxy-dial", daemon=True).start()
        return dialing

    def take(self) -> socket.socket | None:
        while True:
            with self._lock:
                self._expire()
                if not self._idle:
                    return None
                _, sock = self._idle.pop()
            try:
                sock.recv(1)
            except NOT_YET:
                return sock
            except OSError:
                pass
            sock.close()  # the provider has closed it, or said something unasked

    def keep(self, sock: socket.socket) -> None:
        with self._lock:
            self._idle.append((time.monotonic(), sock))
            self._expire()

    def close(self) -> None:
        with self._lock:
            self._size = 0
            self._expire()

    def _expire(self) -> None:
        oldest = time.monotonic() - MAX_IDLE_SECONDS
        while self._idle and (len(self._idle) > self._size or self._idle[0][0] < oldest):
            self._idle.popleft()[1].close()
