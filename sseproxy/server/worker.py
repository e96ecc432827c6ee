"""Gunicorn's threaded worker with a loop of our own. A request gets a thread only once its head is whole."""

import logging
import os
import re
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any

from gunicorn.http import RequestParser
from gunicorn.http.errors import NoMoreData
from gunicorn.workers.gthread import ThreadWorker

from sseproxy.server.host import current, set_kernel_timeout
from sseproxy.server.load import FEW, WINDOW, Pin, Saturation
from sseproxy.server.lobby import HEAD_SECONDS, Connection, Lobby
from sseproxy.server.refusals import OUT_OF_DESCRIPTORS, OUT_OF_THREADS, SATURATED, Refusals
from sseproxy.upstream import threads

TICK = 0.5
ACCEPT_SECONDS = 0.02  # of each turn
MAX_STARTING = 2  # or a crowd would be let in before its streams could show that it is too large
HEAD_START = 0.002  # seconds that a worker with more connections leaves to the others
LAST_CALL = 2.0  # seconds for a request that a client may be sending as the worker stops
STRANGER_SECONDS = 1.0  # that a request with no key may hold a thread which another needs


class StreamWorker(ThreadWorker):  # type: ignore[misc]
    seat = 0  # its number among the running workers

    def init_process(self) -> None:
        self._busy: dict[Connection, float] = {}  # since when each has had a thread
        self._starting: set[Connection] = set()  # new ones whose threads have not had a turn yet
        self._saturation, self._refusals = Saturation(), Refusals(OUT_OF_THREADS)
        self._hurry_at, self._ticked_at, self._is_full = inf, 0.0, False
        # The number differs between gateways, so that they seldom start on one core.
        self._pin = Pin(self.ppid + self.seat) if self.app.server.pin_workers and sys.platform == "linux" else None
        self.log.error_log.addFilter(_without_the_request)
        super().init_process()

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGHUP, lambda *_: self.method_queue.defer(self.app.reconfigure))

    def handle_quit(self, sig: int, frame: Any) -> None:
        """Ctrl-C: open streams get their error endings at once. A handler may take no lock, so the loop does it."""
        self.cfg.set("graceful_timeout", 0)
        self._hurry_at = min(self._hurry_at, monotonic())
        self.handle_exit(sig, frame)

    def run(self) -> None:
        self._lobby = Lobby(self.poller, self._dispatch)
        self._addresses = {listener: listener.getsockname() for listener in self.sockets}
        self.poller.register(self.method_queue.fileno(), selectors.EVENT_READ, self.method_queue.run_callbacks)
        patience = self.cfg.graceful_timeout
        while self.alive:
            self._review_load()
            self._turn(WINDOW if self._is_full or len(self._busy) > FEW / 2 else TICK)
        self._drain(monotonic() + patience)

    def accept(self, listener: socket.socket) -> None:
        """Takes several, since a turn of the loop is slow in a busy worker, unless another worker has fewer."""
        end = monotonic() + ACCEPT_SECONDS
        while self.alive and monotonic() < end:
            if ahead := self.app.shares.is_ahead(self.seat, self._connections()):
                sleep(HEAD_START)
            if not self._lobby.accept(listener, self._addresses[listener]):
                return
            if self._connections() > self.app.capacity.connections:
                self._lobby.make_room()
            if ahead:
                break
            while len(self._starting) >= MAX_STARTING and monotonic() < end:
                sleep(0.001)
        self._saturation.left_some_waiting = True

    def _review_load(self) -> None:
        now, was_full = monotonic(), self._is_full
        self._saturation.review(len(self._busy), now)
        self._is_full = self._saturation.saturated or now - self._lobby.no_room_at < TICK
        self.app.shares.note(self.seat, self._connections(), self._is_full)
        self.set_accept_enabled(not self._is_full)
        if self._is_full and not was_full and self.is_parent_alive():
            os.kill(self.ppid, signal.SIGWINCH)  # it only wakes the master, which may have to refuse for us

    def _connections(self) -> int:
        return len(self._busy) + len(self._lobby)

    def _turn(self, timeout: float) -> None:
        if (now := monotonic()) - self._ticked_at >= TICK:
            self._ticked_at = now
            self._tick()
        self.wait_for_and_dispatch_events(timeout)
        self._lobby.sweep()

    def _tick(self) -> None:
        self.notify()
        if not self.is_parent_alive():
            self.alive = False
        if self._pin:
            self._pin.review()
        self._refusals.report()
        self._lobby.head_seconds = min(HEAD_SECONDS, self.app.server.send_timeout)

    def _drain(self, kill_at: float) -> None:
        self.set_accept_enabled(False)
        for listener in self.sockets:  # or new clients would wait for nothing
            listener.close()
        self._lobby.close_by(monotonic() + LAST_CALL)
        while self._connections() and monotonic() < kill_at:
            self._lobby.close_by(self._hurry_at + 0.5)
            if monotonic() > min(kill_at - 1, self._hurry_at + 1):  # free their threads, so that their records are kept
                for conn in self._busy:
                    if conn.is_stuck:
                        conn.cut_off()
            self._turn(0.05)

    def _dispatch(self, conn: Connection) -> None:
        with suppress(RuntimeError):  # the system allows no more threads
            if len(self._busy) < self.app.capacity.threads:
                if not conn.known:
                    self._starting.add(conn)
                self._start_thread(partial(self._serve, conn))
                self._busy[conn] = monotonic()
                return
        self._starting.discard(conn)
        for other, since in self._busy.items():
            if not other.known and monotonic() - since > STRANGER_SECONDS and other.is_stuck:
                other.cut_off()
        self._lobby.see_out(conn, self._refusals.response_to(conn.received))

    def _start_thread(self, job: Callable[[], None]) -> None:
        """The loop's own thread stays unpinned. As one of hundreds on a full core, it would fall far behind."""
        threads.start(partial(self._pin.run, job) if self._pin else job)

    def _serve(self, conn: Connection) -> None:
        """On the request's thread."""
        self._starting.discard(conn)
        then = _close
        parser = RequestParser(self.cfg, conn.sock, conn.client)
        parser.unreader.unread(conn.received)
        current.refusal = partial(self._admit, conn)
        current.note_reads = self._saturation.note_reads
        try:
            if not conn.known:  # from then on the app has set the time-out
                conn.sock.setblocking(True)  # some systems pass the listener's mode on
                set_kernel_timeout(conn.sock, self.app.server.send_timeout)
            conn.request = next(parser)
            keep = self.handle_request(conn.request, conn)
            conn.received, conn.unwanted = parser.unreader.take_buffered(), conn.unread
            then = self._lobby.take_back if keep and conn.unwanted < inf else self._lobby.see_out
        except (OSError, StopIteration, NoMoreData):  # the client left or stalled, which the request's log line tells
            pass
        except Exception as error:
            self.handle_error(conn.request, conn.sock, conn.client, error)
            then = self._lobby.see_out
        finally:
            current.refusal = None
            self.method_queue.defer(self._finish, conn, then)

    def _admit(self, conn: Connection, open_requests: int) -> str | None:
        conn.known = True
        if self._saturation.saturated:
            return SATURATED
        self._saturation.requests += 1
        return OUT_OF_DESCRIPTORS if self.app.server.max_streams > self.app.capacity.streams <= open_requests else None

    def _finish(self, conn: Connection, then: Callable[[Connection], None]) -> None:
        del self._busy[conn]
        conn.request = None
        then(conn)


def _close(conn: Connection) -> None:
    conn.sock.close()


def _without_the_request(entry: logging.LogRecord) -> bool:
    """Gunicorn quotes the URL or the header that it stumbled over, and either may hold a key."""
    if harmless := re.match(r"Invalid request from ip=\S*: [A-Za-z ]*|Error handling request", str(entry.msg)):
        entry.msg, entry.args = harmless[0], ()
    return True
