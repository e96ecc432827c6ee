"""Where the workers of `sseproxy serve` run, and how they share clients."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sseproxy.server import load as pinning
from sseproxy.server.load import WorkerLoads
from tests.support.client import ask
from tests.support.process import workers

needs_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


@pytest.mark.parametrize(
    ("own", "loads", "core"),
    [
        (0.95, {0: 1.0, 1: 0.0}, 0),  # its own load is no reason to move
        (0.5, {0: 1.0, 1: 0.9, 2: 0.1}, 2),
        (0.5, {0: 1.0, 1: 0.4}, 0),
        (0.5, {}, 0),
    ],
)
def test_a_worker_moves_only_off_a_core_that_others_crowd(own, loads, core):
    assert pinning.better_core(0, own, loads) == core


@needs_cores
def test_a_move_takes_the_pinned_threads_and_no_others(monkeypatch):
    allowed = os.sched_getaffinity(0)
    first, second = sorted(allowed)[:2]
    pin = pinning.Pin(0)
    monkeypatch.setattr(pinning, "INTERVAL", 0)
    monkeypatch.setattr(pinning, "better_core", lambda *_: second)
    with ThreadPoolExecutor(1, initializer=pin.pin_thread) as pool:
        thread = pool.submit(threading.get_native_id).result()
        assert os.sched_getaffinity(thread) == {first}
        for _ in range(60):  # each look moves it with a chance of one half
            pin.review()
        assert (os.sched_getaffinity(thread), os.sched_getaffinity(0)) == ({second}, allowed)


@needs_cores
@pytest.mark.parametrize("pinned", [True, False])
def test_pin_workers_decides_whether_requests_run_on_one_core(provider, serve, pinned):
    gateway = serve({"server": {"pin_workers": pinned}, "providers": {"p": provider.table("openai")}})
    assert ask(gateway.url, "openai").read().stop
    [worker] = workers(gateway)
    sizes = {len(os.sched_getaffinity(int(task.name))) for task in Path(f"/proc/{worker}/task").iterdir()}
    assert sizes == {len(os.sched_getaffinity(0))} | ({1} if pinned else set())


def test_only_a_worker_with_more_connections_than_another_holds_back():
    shares = WorkerLoads(2)
    shares.publish(1, 100)
    assert [shares.is_ahead(0, connections) for connections in (0, 100, 105, 110)] == [False, False, False, True]
    assert not WorkerLoads(1).is_ahead(0, 500)
