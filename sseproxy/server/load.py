"""Tells when a worker's streams are all that it can carry.

A count cannot tell, since one core carries hundreds of silent streams and far fewer busy ones. Nor can delay alone:
a burst of new requests causes it too, but is soon worked off. So events must be late, and the streams be the cause.

How many connections each worker has, and whether it is saturated.

Left to the kernel, the worker that slept last would get nearly all connections.

Keeps a worker's request threads together on one core. Linux only.

Only one of them runs Python at a time anyway. Spread over several cores, they find cold caches and wake each other
to hand the interpreter's lock around, which costs a third more CPU for each event.
"""

import mmap
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path

FEW = 100  # with no more open requests than this, each gets its turn soon enough
BEHIND = 0.5  # unless new connections have been queueing for so many seconds
WINDOW = 0.1  # seconds
STRAINED = 3  # windows, so that one alone decides nothing
LATE = 0.003  # seconds from a provider's bytes being read until the request's thread has them
LATE_SHARE = 0.4
BUSY = 6  # reads a second for each open request; `max_streams` is bound enough for slower ones
STREAMS_SHARE = 0.8
READS_PER_REQUEST = 12  # starting a request costs about as much as passing on so many reads


class Saturation:
    """Request threads add to the counts without a lock, since they need not be exact."""

    def __init__(self) -> None:
        self.saturated = False
        self.left_some_waiting = False  # in this turn of the worker's loop
        self.requests = self._reads = self._late = 0
        self._began, self._strain, self._behind_since = 0.0, 0, inf

    def note_reads(self, count: int, waited: float) -> None:
        self._reads += count
        if waited > LATE:
            self._late += count

    def review(self, open_requests: int, now: float) -> None:
        """Called once a turn."""
        self._behind_since = min(self._behind_since, now) if self.left_some_waiting else inf
        self.left_some_waiting = False
        if now - self._began >= WINDOW:
            are_late = self._late > LATE_SHARE * self._reads
            by_streams = self._reads > STREAMS_SHARE * (self._reads + READS_PER_REQUEST * self.requests)
            are_busy = self._reads > BUSY * open_requests * (now - self._began)
            if are_late and by_streams and are_busy:
                windows = 1 if now - self._began < 2 * WINDOW else 2  # the loop's turns are slow under strain
                self._strain = min(self._strain + windows, STRAINED + 1)
            else:
                self._strain = max(self._strain - 1, 0)
            self._began, self.requests, self._reads, self._late = now, 0, 0, 0
        is_crowded = self.saturated or open_requests > FEW or now - self._behind_since > BEHIND
        self.saturated = is_crowded and self._strain >= STRAINED


class Shares:
    """Made before the workers fork, in memory that they share."""

    def __init__(self, workers: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")
        self._saturated = memoryview(mmap.mmap(-1, workers))

    def note(self, seat: int, connections: int, saturated: bool = False) -> None:
        seat %= len(self._counts)
        self._counts[seat], self._saturated[seat] = connections, saturated

    def is_ahead(self, seat: int, connections: int) -> bool:
        """Of a worker that could take more. A small lead is allowed, so that few clients are made to wait."""
        self.note(seat, connections)
        fewest = min(count for count, saturated in zip(self._counts, self._saturated, strict=True) if not saturated)
        return connections > fewest * 1.05 + 1

    def all_saturated(self) -> bool:
        return all(self._saturated)


INTERVAL = 2.0  # seconds between looks at the cores
WORTH_MOVING = 0.3  # of a core


class Pin:
    def __init__(self, number: int) -> None:
        self._allowed = sorted(os.sched_getaffinity(0))
        self._core = self._allowed[number % len(self._allowed)]
        self._thread = threading.local()
        self._looked_at, self._own, self._busy = time.monotonic(), time.process_time(), _busy_seconds()

    def run(self, job: Callable[[], None]) -> None:
        if not hasattr(self._thread, "is_held"):
            self._thread.is_held = True
            self.hold()
        job()

    def hold(self) -> None:
        """Pin the calling thread, and those that it starts."""
        with suppress(OSError):  # a sandbox may not allow it
            os.sched_setaffinity(0, {self._core})
            if os.sched_getscheduler(0) == os.SCHED_OTHER:  # a thread that wakes must not interrupt the lock's holder
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def review(self) -> None:
        """The kernel cannot move a pinned worker off a core that others crowd, so this does."""
        if (elapsed := time.monotonic() - self._looked_at) < INTERVAL:
            return
        own, busy = time.process_time(), _busy_seconds()
        loads = {
            core: (busy[core] - self._busy[core]) / elapsed for core in busy.keys() & self._busy & {*self._allowed}
        }
        core = better_core(self._core, (own - self._own) / elapsed, loads)
        self._looked_at, self._own, self._busy = time.monotonic(), own, busy
        if core != self._core and random.random() < 0.5:  # two workers on one core must not move in step
            self._move(core)

    def _move(self, core: int) -> None:
        left, self._core = {self._core}, core
        for thread in threading.enumerate():
            with suppress(OSError):  # it may have ended
                if thread.native_id and os.sched_getaffinity(thread.native_id) == left:
                    os.sched_setaffinity(thread.native_id, {core})


def better_core(current: int, own_load: float, loads: Mapping[int, float]) -> int:
    """Loads are shares of one core."""
    others = {**loads, current: loads.get(current, 0) - own_load}
    quietest = min(others, key=others.__getitem__)
    return quietest if others[current] - others[quietest] > WORTH_MOVING else current


def _busy_seconds() -> dict[int, float]:
    busy = {}
    with suppress(OSError):
        for line in Path("/proc/stat").read_text().splitlines():
            if line.startswith("cpu") and line[3].isdigit():
                name, user, nice, system, _idle, _waiting, irq, softirq, *_ = line.split()
                busy[int(name[3:])] = sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")
    return busy
