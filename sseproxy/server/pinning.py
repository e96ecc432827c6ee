"""Keeps a worker's request threads together on one core. Linux only.

Only one of them runs Python at a time anyway. Spread over several cores, they find cold caches and wake each other
to hand the interpreter's lock around, which costs a third more CPU for each event.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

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
