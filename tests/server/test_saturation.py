"""When a worker counts as saturated, and what new clients get then."""

import json
import sys
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from sseproxy.server.load import FEW_REQUESTS, READS_PER_SAMPLE, Saturation, WorkerLoads
from sseproxy.server.refusals import SATURATED, Refusals
from tests.support.client import ask, send
from tests.support.environment import PATIENCE, ROOT, wait_for
from tests.support.questions import FORMATS, question, route

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs POSIX")


class Worker:
    def __init__(self):
        self.saturation, self.now = Saturation(), 0

    def run(self, windows=8, open_requests=2 * FEW_REQUESTS, reads=600, waited=0.05, requests=0, queueing=False):
        for _ in range(windows):
            for _ in range(reads):
                self.saturation.note_reads(1, waited)
            self.saturation.requests += requests
            self.saturation.has_backlog = queueing
            self.now += 0.125
            self.saturation.review(open_requests, self.now)
        return self.saturation.saturated


@pytest.mark.parametrize(
    ("load", "saturated"),
    [
        ({}, True),
        ({"requests": 5}, True),
        ({"open_requests": 40, "queueing": True, "windows": 12}, True),
        ({"waited": 0.005, "queueing": True, "windows": 12}, True),
        ({"open_requests": FEW_REQUESTS}, False),
        ({"waited": 0.005}, False),
        ({"waited": 0.005, "queueing": True}, False),
        ({"reads": 0, "open_requests": 500}, False),
        ({"reads": 200, "requests": 20, "queueing": True, "windows": 12}, False),
        ({"reads": 250, "open_requests": 500, "queueing": True, "windows": 12}, False),
        ({"windows": 2}, False),
    ],
    ids=[
        "late",
        "late, with arrivals",
        "a slow machine",
        "a lasting queue",
        "few",
        "on time",
        "a short queue",
        "silent",
        "a burst",
        "slow streams",
        "a hiccup",
    ],
)
def test_only_busy_streams_that_keep_others_waiting_saturate_a_worker(load, saturated):
    assert Worker().run(**load) == saturated


@pytest.mark.parametrize(("wait", "saturated"), [(0.05, True), (0.005, False)])
def test_reads_are_late_when_their_threads_wait_long_for_a_turn(monkeypatch, wait, saturated):
    worker, waits = Worker(), []
    clock = SimpleNamespace(sleep=lambda _: waits.append(wait), monotonic=lambda: sum(waits))
    monkeypatch.setattr("sseproxy.server.load.time", clock)
    for _ in range(8):
        for _ in range(640):
            worker.saturation.note_read()
        worker.run(1, reads=0)
    assert worker.saturation.saturated == saturated and len(waits) == 8 * 640 / READS_PER_SAMPLE


def test_a_slow_turn_of_the_loop_counts_double_but_decides_nothing_alone():
    worker = Worker()
    worker.now += 0.2
    assert [worker.run(1), worker.run(1)] == [False, True]


def test_saturation_outlasts_one_calm_moment_but_not_two():
    worker = Worker()
    assert [worker.run(), worker.run(1, waited=0), worker.run(1, waited=0)] == [True, True, False]


def test_a_saturated_worker_is_nobody_to_hold_back_for():
    shares = WorkerLoads(2)
    shares.publish(1, 100, saturated=True)
    assert not shares.is_ahead(0, 300) and not shares.all_saturated()
    shares.publish(0, 300, saturated=True)
    assert shares.all_saturated()


def test_a_refusal_of_a_head_request_has_no_body_and_refusals_are_counted_in_one_line(caplog):
    refusals = Refusals(SATURATED)
    for _ in range(2):
        for _ in range(3):
            assert refusals.response_to(b"HEAD / HTTP/1.1\r\n\r\n").endswith(b"connection: close\r\n\r\n")
        refusals.report()
    assert [entry.getMessage()[-3:] for entry in caplog.records] == [": 3"]


SATURATED_BY_A_FILE = """
from pathlib import Path
from sseproxy.cli.main import main
from sseproxy.server.load import Saturation

Saturation.review = lambda self, *_: setattr(self, "saturated", Path("saturated").exists())
main(["serve", "--config", "sseproxy.toml", "--port", "0"])
"""


@needs_posix
def test_while_every_worker_is_saturated_the_master_refuses_and_answers_healthz(provider, serve, tmp_path):
    (tmp_path / "saturated_by_a_file.py").write_text(SATURATED_BY_A_FILE)
    tables = {"server": {"workers": 2}, "providers": {"p": provider.table("openai")}}
    gateway = serve(tables, arguments=["saturated_by_a_file"], env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    kept = HTTPConnection("127.0.0.1", gateway.port, timeout=PATIENCE)

    def status_on_the_kept_connection():
        kept.request("POST", route("openai"), json.dumps(question("openai")))
        response = kept.getresponse()
        return response.read() and response.status

    assert status_on_the_kept_connection() == 200
    (gateway.folder / "saturated").touch()
    wait_for(lambda: status_on_the_kept_connection() == 503, "the worker to refuse")
    wait_for(lambda: "x-sseproxy-request-id" not in ask(gateway.url, "openai").headers, "the master to refuse")
    for format in FORMATS:
        refused = ask(gateway.url, format)
        assert (refused.status, refused.headers["retry-after"]) == (503, "1") and SATURATED in refused.read().error
    assert send(gateway.url + route("openai"), bytes(10 << 20)).status == 503
    assert send(gateway.url + "/healthz").json == {"status": "ok"}
    gateway.wait_for_log("Requests refused with 503")
    (gateway.folder / "saturated").unlink()
    wait_for(lambda: ask(gateway.url, "openai").status == 200, "the workers to serve again")
    kept.close()
    assert gateway.stop() == 0
