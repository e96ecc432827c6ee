"""Sends a job over many connections at once, from one thread, so that the cores are left to the gateway."""

import gc
import selectors
import socket
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.benchmark.call import Call
from tests.benchmark.job import Failed, Job

WATCH_INTERVAL = 0.1


@dataclass(frozen=True)
class Load:
    job: Job
    lanes: int = 1  # connections, all busy at once
    repeats: int = 1  # requests on each, one after another
    ramp: float = 0  # seconds over which the lanes start
    pause: float = 0  # seconds for which nothing is read, after the first request
    patience: float = 60

    def run(self, gateway, watch=None):
        """Returns the calls, all verified."""
        calls = self.send(gateway, watch)
        self.verify(calls)
        return calls

    def verify(self, calls):
        self.job.verify(calls)
        if len(calls) != self.lanes * self.repeats:
            raise Failed("not every request was sent in time")

    def requests(self, gateway):
        """A function that gives the bytes of the next request."""
        request = self.job.request(gateway)
        return lambda: request

    def send(self, gateway, watch=None):
        """Returns the calls, however they went. `watch(calls)` runs now and then, and last before the lanes close."""
        request, calls, url = self.requests(gateway), [], urlsplit(gateway.url)
        address = socket.getaddrinfo(url.hostname, url.port or 80, socket.AF_INET)[0][4]
        with ExitStack() as stack:
            gc.disable()  # a collection would show as a delay
            stack.callback(gc.enable)
            selector = stack.enter_context(selectors.DefaultSelector())
            lanes = [Lane(address, request, self.repeats, selector, calls) for _ in range(self.lanes)]
            for lane in lanes:
                stack.callback(lane.close)
            self._drive(lanes, selector, lambda: watch and watch(calls))
        return calls

    def _drive(self, lanes, selector, watch):
        now = start = next_watch = time.monotonic()
        waiting = deque((start + self.ramp * n / len(lanes), lane) for n, lane in enumerate(lanes))
        while (waiting or selector.get_map()) and now < start + self.patience:
            while waiting and waiting[0][0] <= now:
                waiting.popleft()[1].ask()
            if now >= next_watch:
                watch()
                next_watch = time.monotonic() + WATCH_INTERVAL
            timeout = min(waiting[0][0], next_watch) - now if waiting else next_watch - now
            if now < start + self.pause:
                time.sleep(timeout)
            else:
                for key, _ in selector.select(timeout):
                    key.data()
            now = time.monotonic()
        watch()


class Lane:
    """Its socket is in the selector only while a call is under way."""

    def __init__(self, address, request, repeats, selector, calls):
        self._address, self._request, self._left = address, request, repeats
        self._selector, self._calls, self._sock = selector, calls, None

    def ask(self):
        self._left -= 1
        self._call, self._unsent = Call(), memoryview(self._request())
        self._calls.append(self._call)
        if not self._sock:
            self._sock = socket.socket()
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sock.setblocking(False)  # a gateway that is slow to accept must not stall the other lanes
            self._sock.connect_ex(self._address)
        self._selector.register(self._sock, selectors.EVENT_WRITE, self._write)
        self._write()

    def close(self):
        if self._sock:
            self._sock.close()
            self._sock = None

    def _write(self):
        try:
            self._unsent = self._unsent[self._sock.send(self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = b""  # reading will find the refusal, or the end
        if not self._unsent:
            self._selector.modify(self._sock, selectors.EVENT_READ, self._read)

    def _read(self):
        try:
            data = self._sock.recv(1 << 16)
        except OSError:
            data = b""
        if self._call.receive(data) or not data:
            self._selector.unregister(self._sock)
            if not data or self._call.headers.get("connection") == "close":
                self.close()
            if self._left:
                self.ask()


def delays(calls):
    return [arrived - sent for call in calls for sent, arrived in call.events]


def percentile(values, rank):
    """In milliseconds, of values in seconds."""
    return sorted(values)[len(values) * rank // 100] * 1000 if values else float("inf")
