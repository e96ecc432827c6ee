"""Measures a worker's load, and spreads load over workers and cores."""

import itertools
import mmap
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from pathlib import Path

FEW_REQUESTS = 100  # with no more open requests than this, each gets its turn soon enough
BACKLOG_SECONDS = 0.7  # for which new connections may queue before that counts
WINDOW = 0.1  # seconds
STRAINED_WINDOWS = 3  # one slow window alone decides nothing
READS_PER_SAMPLE = 16
LATE_SECONDS = 0.02  # that a ready thread waits for its turn; a group of spaced reads takes less
LATE_SHARE = 0.4
BUSY_READS = 6  # reads a second for each open request; `max_streams` is bound enough for slower ones
STREAMS_SHARE = 0.8
READS_PER_REQUEST = 6  # starting a request counts as so many reads
INTERVAL = 2.0  # seconds between looks at the cores
WORTH_MOVING = 0.3  # of a core


class Saturation:
    """Tells when a worker's streams are all that it can carry.

    A count cannot tell, since one core carries hundreds of silent streams and far fewer busy ones. Nor can waiting
    alone: a burst of new requests causes it too, but is soon worked off. So events or new connections must be waiting,
    and streams be the cause.

    Request threads add to the counts without a lock, since the counts need not be exact.
    """

    def __init__(self) -> None:
        self.saturated = False
        self.has_backlog = False  # in this turn of the worker's loop
        self.requests = self._reads = self._late = 0
        self._read_numbers = itertools.count(1)
        self._began = 0.0  # when this window did
        self._strain = 0  # rises with each strained window, and falls with each calm one
        self._backlog_since = inf

    def note_read(self) -> None:
        """A thread cannot see how long a provider's bytes have waited for it. So now and then it gives up its turn,
        and times how long the next takes to come.
        """
        if next(self._read_numbers) % READS_PER_SAMPLE == 0:
            began = time.monotonic()
            time.sleep(1e-6)
            self.note_reads(READS_PER_SAMPLE, time.monotonic() - began)

    def note_reads(self, count: int, waited: float) -> None:
        self._reads += count
        if waited > LATE_SECONDS:
            self._late += count

    def review(self, open_requests: int, now: float) -> None:
        """The worker calls this once in each turn of its loop."""
        self._backlog_since = min(self._backlog_since, now) if self.has_backlog else inf
        self.has_backlog = False
        if (seconds := now - self._began) < WINDOW:
            return
        are_late = open_requests > FEW_REQUESTS and self._late > LATE_SHARE * self._reads
        are_queueing = now - self._backlog_since > BACKLOG_SECONDS
        mostly_streaming = self._reads > STREAMS_SHARE * (self._reads + READS_PER_REQUEST * self.requests)
        are_busy = self._reads > BUSY_READS * open_requests * seconds
        if (are_late or are_queueing) and mostly_streaming and are_busy:
            windows = 1 if seconds < 2 * WINDOW else 2  # the loop's turns are slow under strain
            self._strain = min(self._strain + windows, STRAINED_WINDOWS + 1)
        else:
            self._strain = max(self._strain - 1, 0)
        self.saturated = self._strain >= STRAINED_WINDOWS
        self._began = now
        self.requests = self._reads = self._late = 0


class WorkerLoads:
    """Each worker's connections and saturation, in memory that the workers share.

    Left to the kernel, the worker that slept last would get nearly all connections.
    """

    def __init__(self, workers: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")
        self._saturated = memoryview(mmap.mmap(-1, workers))

    def publish(self, index: int, connections: int, saturated: bool = False) -> None:
        index %= len(self._counts)
        self._counts[index], self._saturated[index] = connections, saturated

    def is_ahead(self, index: int, connections: int) -> bool:
        """Whether an unsaturated worker has fewer connections. A small lead is allowed, so that few clients wait."""
        self.publish(index, connections)
        fewest = min(count for count, saturated in zip(self._counts, self._saturated, strict=True) if not saturated)
        return connections > fewest * 1.05 + 1

    def all_saturated(self) -> bool:
        return all(self._saturated)


class Pin:
    """Keeps a worker's request threads together on one core. It needs Linux.

    Only one of them runs Python at a time anyway. Spread over several cores, they find cold caches and wake each other
    to hand the interpreter's lock around, which costs a third more CPU for each event.
    """

    def __init__(self, number: int) -> None:
        self._allowed = sorted(os.sched_getaffinity(0))
        self._core = self._allowed[number % len(self._allowed)]
        self._thread = threading.local()
        self._looked_at, self._own, self._busy = time.monotonic(), time.process_time(), _busy_seconds()

    def run(self, job: Callable[[], None]) -> None:
        if not hasattr(self._thread, "is_pinned"):
            self._thread.is_pinned = True
            self.pin_thread()
        job()

    def pin_thread(self) -> None:
        """Pins the calling thread, and those that it starts."""
        with suppress(OSError):  # a sandbox may not allow it
            os.sched_setaffinity(0, {self._core})
            if os.sched_getscheduler(0) == os.SCHED_OTHER:  # a thread that wakes must not interrupt the lock's holder
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def review(self) -> None:
        """The kernel cannot move a pinned worker off a core that others crowd, so this does."""
        if (elapsed := time.monotonic() - self._looked_at) < INTERVAL:
            return
        own, busy = time.process_time(), _busy_seconds()
        cores = busy.keys() & self._busy.keys() & set(self._allowed)
        loads = {core: (busy[core] - self._busy[core]) / elapsed for core in cores}
        core = better_core(self._core, (own - self._own) / elapsed, loads)
        self._looked_at, self._own, self._busy = time.monotonic(), own, busy
        if core != self._core and random.random() < 0.5:  # two workers on one core must not move in step
            self._move(core)

    def _move(self, core: int) -> None:
        old_cores = {self._core}
        self._core = core
        for thread in threading.enumerate():
            with suppress(OSError):  # it may have ended
                if thread.native_id and os.sched_getaffinity(thread.native_id) == old_cores:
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
