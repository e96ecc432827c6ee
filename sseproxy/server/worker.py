"""The loop of one worker of `serve`. A request gets a thread only once its head is whole."""

import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any, NamedTuple, Protocol

from sseproxy.config.schema import Server
from sseproxy.server.host import current, set_kernel_timeout
from sseproxy.server.internals import BaseWorker, Connection
from sseproxy.server.load import FEW_REQUESTS, WINDOW, Pin, Saturation, WorkerLoads
from sseproxy.server.refusals import OUT_OF_DESCRIPTORS, OUT_OF_THREADS, SATURATED, Refusals
from sseproxy.server.waiting import HEAD_SECONDS, WaitingConnections, abort, is_stuck
from sseproxy.upstream import threads

TICK = 0.5  # seconds between rounds of housekeeping
ACCEPT_SECONDS = 0.02  # of each turn
MAX_STARTING = 2  # more would let a crowd in before its streams could show that it is too large
HEAD_START = 0.002  # seconds that a worker with more connections leaves to the others
LAST_REQUEST_SECONDS = 2.0  # for a request that a client may be sending as the worker stops
ANONYMOUS_SECONDS = 1.0  # for which a request with no key may hold a thread that another needs


class Capacity(NamedTuple):
    """What one worker has room for."""

    streams: int
    threads: int  # that serve requests; a call to a provider may borrow one more
    connections: int  # of clients


class Service(Protocol):
    """What a worker inherits from the master."""

    server: Server
    capacity: Capacity
    loads: WorkerLoads

    def start_worker(self, worker: "StreamWorker") -> None: ...

    def reconfigure(self) -> None: ...


class StreamWorker(BaseWorker):
    def __init__(self, service: Service, worker: Any) -> None:
        super().__init__(worker)
        self._service = service
        self._poller = selectors.DefaultSelector()
        self._waiting = WaitingConnections(self._poller, self._dispatch)
        self._busy: dict[Connection, float] = {}  # since when each has had a thread
        self._starting: set[Connection] = set()  # new ones whose threads have not run yet
        self._saturation = Saturation()
        self._refusals = Refusals(OUT_OF_THREADS)
        self._is_accepting = self._is_full = False
        self._interrupted_at = inf
        self._ticked_at = 0.0
        is_pinned = service.server.pin_workers and sys.platform == "linux"
        # The master's id differs between gateways, so that they seldom start on one core.
        self._pin = Pin(self.master_pid + self.index) if is_pinned else None

    def start(self) -> None:
        self._service.start_worker(self)

    def on_reload(self) -> None:
        self._service.reconfigure()

    def on_interrupt(self) -> None:
        """After Ctrl-C, open streams get their error endings at once."""
        self.cfg.set("graceful_timeout", 0)
        self._interrupted_at = min(self._interrupted_at, monotonic())
        self.stop()

    def run(self) -> None:
        self.watch_deferred(self._poller)
        grace_seconds = self.cfg.graceful_timeout  # an interrupt sets it to 0
        while self.alive:
            self._review_load()
            may_saturate = self._is_full or len(self._busy) > FEW_REQUESTS / 2
            self._turn(WINDOW if may_saturate else TICK)
        self._drain(monotonic() + grace_seconds)

    def _turn(self, timeout: float) -> None:
        if (now := monotonic()) - self._ticked_at >= TICK:
            self._ticked_at = now
            self._tick()
        for key, _ in self._poller.select(timeout):
            key.data(key.fileobj)
        self._waiting.sweep()

    def _tick(self) -> None:
        self.heartbeat()
        if not self._has_master():
            self.stop()
        if self._pin:
            self._pin.review()
        self._refusals.report()
        self._waiting.head_seconds = min(HEAD_SECONDS, self._service.server.send_timeout)

    def _has_master(self) -> bool:
        return os.getppid() == self.master_pid

    def _connections(self) -> int:
        return len(self._busy) + len(self._waiting)

    def _review_load(self) -> None:
        now, was_full = monotonic(), self._is_full
        self._saturation.review(len(self._busy), now)
        lacks_descriptors = now - self._waiting.out_of_descriptors_at < TICK
        self._is_full = self._saturation.saturated or lacks_descriptors
        self._service.loads.publish(self.index, self._connections(), self._is_full)
        self._set_accepting(not self._is_full)
        if self._is_full and not was_full and self._has_master():
            os.kill(self.master_pid, signal.SIGWINCH)  # it only wakes the master, which may have to refuse for us

    def _set_accepting(self, accepting: bool) -> None:
        if accepting == self._is_accepting:
            return
        self._is_accepting = accepting
        for listener in self.listeners:
            if accepting:
                listener.setblocking(False)
                self._poller.register(listener, selectors.EVENT_READ, partial(self._accept, listener.getsockname()))
            else:
                self._poller.unregister(listener)

    def _accept(self, address: object, listener: socket.socket) -> None:
        """Takes several connections, since a busy worker's turns are slow, unless another worker has fewer."""
        end = monotonic() + ACCEPT_SECONDS
        while self.alive and monotonic() < end:
            is_ahead = self._service.loads.is_ahead(self.index, self._connections())
            if is_ahead:
                sleep(HEAD_START)
            if not self._waiting.accept(listener, address):
                return
            if self._connections() > self._service.capacity.connections:
                self._waiting.evict_one()
            if is_ahead:
                break
            while len(self._starting) >= MAX_STARTING and monotonic() < end:
                sleep(0.001)
        self._saturation.has_backlog = True

    def _dispatch(self, conn: Connection) -> None:
        """Gives a thread to a connection whose head is whole, or refuses its request."""
        if len(self._busy) < self._service.capacity.threads:
            if not conn.authenticated:
                self._starting.add(conn)
            with suppress(RuntimeError):  # the system allows no more threads
                self._start_thread(partial(self._serve, conn))
                self._busy[conn] = monotonic()
                return
            self._starting.discard(conn)
        for other, since in self._busy.items():
            if not other.authenticated and monotonic() - since > ANONYMOUS_SECONDS and is_stuck(other):
                abort(other)
        self._waiting.close_lingering(conn, self._refusals.response_to(conn.received))

    def _start_thread(self, job: Callable[[], None]) -> None:
        """The loop's own thread stays unpinned. As one of hundreds on a full core, it would fall far behind."""
        threads.start(partial(self._pin.run, job) if self._pin else job)

    def _serve(self, conn: Connection) -> None:
        """Runs on the request's thread."""
        self._starting.discard(conn)
        current.refusal = partial(self._admit, conn)
        current.note_read = self._saturation.note_read
        next_step: Callable[[Connection], None] = _close
        try:
            if not conn.authenticated:  # the app has set the time-out of an authenticated one
                conn.sock.setblocking(True)  # some systems pass the listener's mode on
                set_kernel_timeout(conn.sock, self._service.server.send_timeout)
            next_step = self._waiting.keep_alive if self.respond(conn) else self._waiting.close_lingering
        except OSError:  # the client left or stalled, which the request's log line tells
            pass
        finally:
            current.refusal = None
            self.defer(self._finish, conn, next_step)

    def _admit(self, conn: Connection, open_requests: int) -> str | None:
        """The app calls this once it has accepted the caller. Returns why the request must be refused, if it must."""
        conn.authenticated = True
        if self._saturation.saturated:
            return SATURATED
        self._saturation.requests += 1
        room = self._service.capacity.streams
        descriptors_are_the_limit = room < self._service.server.max_streams
        if descriptors_are_the_limit and open_requests >= room:
            return OUT_OF_DESCRIPTORS
        return None

    def _finish(self, conn: Connection, next_step: Callable[[Connection], None]) -> None:
        del self._busy[conn]
        conn.request = None
        next_step(conn)

    def _drain(self, kill_at: float) -> None:
        self._set_accepting(False)
        for listener in self.listeners:  # new clients would otherwise wait for nothing
            listener.close()
        self._waiting.close_by(monotonic() + LAST_REQUEST_SECONDS)
        while self._connections() and monotonic() < kill_at:
            self._waiting.close_by(self._interrupted_at + 0.5)
            abort_at = min(kill_at - 1, self._interrupted_at + 1)
            if monotonic() > abort_at:
                for conn in filter(is_stuck, self._busy):
                    abort(conn)  # its thread can then still record the request
            self._turn(0.05)


def _close(conn: Connection) -> None:
    conn.sock.close()
