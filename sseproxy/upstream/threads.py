"""A pool of daemon threads, which serve requests and make calls to providers.

A `ThreadPoolExecutor` would keep a program from exiting while a stream is open, and never lets an idle thread go.
"""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from sseproxy.core.forks import PerProcess

IDLE_SECONDS = 30.0  # longer than most pauses between an agent's turns

_Inbox = SimpleQueue[Callable[[], None] | None]
_idle: PerProcess[dict[_Inbox, threading.Thread]] = PerProcess(dict)


def start(job: Callable[[], None]) -> None:
    try:
        inbox, _ = _idle.get().popitem()
    except KeyError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="sseproxy-pool", daemon=True).start()
    inbox.put(job)


def end_idle() -> None:
    idle = _idle.get()
    for inbox in list(idle):
        if thread := idle.pop(inbox, None):
            inbox.put(None)
            thread.join()


def _serve(inbox: _Inbox) -> None:
    idle = _idle.get()
    job = inbox.get()
    while job:
        job()
        job = None  # an idle thread must not keep the last request in memory
        idle[inbox] = threading.current_thread()
        try:
            job = inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            was_just_chosen = idle.pop(inbox, None) is None
            if was_just_chosen:
                job = inbox.get()
