"""Gunicorn's threaded worker, changed where it would stall or cut streams."""

import logging
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from gunicorn.workers.gthread import ThreadWorker

from sseproxy.server.host import STALLED, set_kernel_timeout
from sseproxy.server.pinning import Pin

UPLOAD_WAIT = 5.0  # seconds for the rest of a request that was refused
ACCEPTS_PER_TURN = 32
HEAD_START = 0.002  # seconds that a worker with more connections leaves to the others


class StreamWorker(ThreadWorker):  # type: ignore[misc]
    seat = 0  # its number among the running workers

    def init_process(self) -> None:
        self._busy: set[Any] = set()
        # The number differs between gateways, so that they seldom start on one core.
        self._pin = Pin(self.ppid + self.seat) if self.app.server.pin_workers and sys.platform == "linux" else None
        self.log.error_log.addFilter(_is_no_stalled_client)
        super().init_process()

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGHUP, lambda *_: self.method_queue.defer(self.app.reconfigure))

    def get_thread_pool(self) -> ThreadPoolExecutor:
        """The accepting thread stays unpinned. As one of hundreds on a full core, it would fall far behind."""
        return ThreadPoolExecutor(self.cfg.threads, initializer=self._pin.hold if self._pin else None)

    def notify(self) -> None:
        super().notify()
        if self._pin:
            self._pin.review()
        self._make_room()
        self.app.shares.note(self.seat, self.nr_conns)

    def accept(self, listener: socket.socket) -> None:
        """Takes all who wait, since a turn of the loop is slow in a busy worker, unless another worker has fewer."""
        for _ in range(ACCEPTS_PER_TURN):
            before = self.nr_conns
            if ahead := self.app.shares.is_ahead(self.seat, before):
                time.sleep(HEAD_START)
            super().accept(listener)
            if ahead or self.nr_conns in (before, self.worker_connections):
                return

    def handle_exit(self, sig: int, frame: Any) -> None:
        if self.alive:
            self.method_queue.defer(self._cut_off_after, self.cfg.graceful_timeout - 1)
        super().handle_exit(sig, frame)

    def handle_quit(self, sig: int, frame: Any) -> None:
        self.cfg.set("graceful_timeout", 0)  # Ctrl-C: open streams get their error endings at once
        super().handle_quit(sig, frame)

    def set_accept_enabled(self, enabled: bool) -> None:
        """Gunicorn would keep the port open during the drain, and new clients would wait for nothing."""
        super().set_accept_enabled(enabled)
        if not (enabled or self.alive):
            for listener in self.sockets:
                listener.close()
            for conn in self.pending_conns:
                conn.timeout = 0

    def handle(self, conn: Any) -> Any:
        self._busy.add(conn)
        try:
            if not conn.initialized:  # for its headers, which the app does not see arrive
                set_kernel_timeout(conn.sock, self.app.server.send_timeout)
            if not (keep := super().handle(conn)):
                _wait_out_upload(conn.sock)
            return keep
        finally:
            self._busy.discard(conn)

    def finish_request(self, conn: Any, fs: Future[Any]) -> None:
        """Gunicorn would linger on the closing connection here, in the loop that accepts all others."""
        if fs.cancelled() or fs.exception() or fs.result():
            return super().finish_request(conn, fs)  # type: ignore[no-any-return]
        self.nr_conns -= 1
        conn.close()
        return None

    def _make_room(self) -> None:
        """With every connection taken, gunicorn would accept nobody until an idle one had timed out."""
        if self.nr_conns >= self.worker_connections and (idle := self.keepalived_conns or self.pending_conns):
            idle[0].timeout = 0
            self.murder_keepalived()
            self.murder_pending()

    def _cut_off_after(self, seconds: float) -> None:
        """Free the threads that are stuck on a client before the kill comes, so that their records are kept."""

        def cut_off() -> None:
            for conn in list(self._busy):
                with suppress(OSError):
                    conn.sock.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut_off)
        timer.daemon = True
        timer.start()


def _is_no_stalled_client(entry: logging.LogRecord) -> bool:
    """That needs no traceback: the request's own log line tells it."""
    return not (entry.exc_info and isinstance(entry.exc_info[1], STALLED))


def _wait_out_upload(sock: socket.socket) -> None:
    """Closing with unread data resets the connection, and the client may lose the refusal that it was sent."""
    deadline = time.monotonic() + UPLOAD_WAIT
    with suppress(OSError, ValueError):
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(0.02)
        while sock.recv(1 << 16) and (left := deadline - time.monotonic()) > 0:
            sock.settimeout(left)
