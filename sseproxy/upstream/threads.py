"""The threads that read replies.

A `ThreadPoolExecutor` would keep a program from exiting while a stream is open, and never lets an idle thread go.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

IDLE_SECONDS = 30.0  # longer than most pauses between an agent's turns

_Inbox = SimpleQueue[Callable[[], None] | None]
_idle: dict[_Inbox, threading.Thread] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start(job: Callable[[], None]) -> None:
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="sseproxy-reader", daemon=True).start()
    inbox.put(job)


def end_idle() -> None:
    for inbox in list(_idle):
        if thread := _idle.pop(inbox, None):
            inbox.put(None)
            thread.join()


def _serve(inbox: _Inbox) -> None:
    job = inbox.get()
    while job:
        job()
        job, _idle[inbox] = None, threading.current_thread()
        try:
            job = inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            job = None if _idle.pop(inbox, None) else inbox.get()  # it was chosen just now
