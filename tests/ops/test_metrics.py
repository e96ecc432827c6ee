import os
import tempfile

import pytest

from sseproxy.core.record import Attempt, Tokens
from sseproxy.monitoring.metrics import MAX_UNNAMED_MODELS
from sseproxy.server.folder import shared_between_workers
from tests.ops.samples import HOSTILE, TOKENS, USD, metric, record


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Makes this process look like a gunicorn worker, and names the folder that it would share."""
    monkeypatch.setenv("SERVER_SOFTWARE", "gunicorn/27")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"sseproxy-workers-{os.getppid()}"


def test_a_request_is_counted_under_the_providers_it_tried(operations):
    ops = operations(False)
    attempts = [Attempt(provider="down", model="m", ending="failed"), Attempt(provider="paid", model="m")]
    tokens = Tokens(input=100, output=20, cached=30, reasoning=5)
    ops.record(record(ending="repaired", attempts=attempts, repairs=["mended"], tokens=tokens))
    ops.record(record(provider="unpriced", first_output_seconds=1))
    text, content_type = ops.exposition()
    assert content_type.startswith("text/plain")
    assert metric(text, "requests_total", provider="paid", format="openai", status="200", ending="repaired") == 1
    assert metric(text, "attempts_total", provider="down", ending="failed") == 1
    assert metric(text, "fallbacks_total") == metric(text, "fallbacks_total", provider="down") == 1
    assert metric(text, "repairs_total", provider="paid", repair="mended") == 1
    kinds = ("input", "output", "cached", "cache_write", "reasoning")
    assert [metric(text, "tokens_total", provider="paid", kind=kind) for kind in kinds] == [100, 20, 30, 0, 5]
    assert metric(text, "cost_usd_total") == 0.1
    assert metric(text, "unpriced_requests_total", provider="unpriced") == 1
    bounds = ("0.1", "0.25", "0.5", "1.0", "+Inf")
    assert [metric(text, "first_output_seconds_bucket", le=bound) for bound in bounds] == [0, 1, 1, 2, 2]
    assert metric(text, "first_output_seconds_sum") == 1.2


def test_model_names_add_only_so_many_series(operations):
    ops = operations(False)
    for name in [*HOSTILE, *map(str, range(MAX_UNNAMED_MODELS))]:
        ops.record(record(name))
    lines = ops.exposition()[0].count(b"\n")
    for number in range(100):
        ops.record(record(f"more-{number}"))
    assert ops.exposition()[0].count(b"\n") == lines


def test_workers_add_up_and_a_dead_one_keeps_its_counters_only(operations, folder):
    dead, living = operations(False), operations(False)
    dead.record(record())
    dead.add_streams(1)
    dead.close()
    [file] = folder.iterdir()
    living.record(record())
    for change in 1, 1, -1:
        living.add_streams(change)
    assert [metric(living.exposition()[0], name) for name in ("requests_total", "open_streams")] == [2, 2]
    os.utime(file, (0, 0))
    assert [metric(living.exposition()[0], name) for name in ("requests_total", "open_streams")] == [2, 1]


def test_a_folder_that_others_can_write_to_is_not_used(operations, folder, caplog):
    folder.mkdir()
    folder.chmod(0o777)
    ops = operations(False)
    ops.record(record())
    assert metric(ops.exposition()[0], "requests_total") == 1
    assert not list(folder.iterdir())
    assert "is not private" in caplog.text


def test_an_embedded_gateway_shares_nothing(operations, folder):
    operations(None, standalone=False).exposition()
    assert not folder.exists()


def test_a_master_starts_afresh_and_leaves_nothing(folder):
    own = folder.with_name(f"sseproxy-workers-{os.getpid()}")
    own.mkdir(mode=0o700)
    (own / "earlier.json").touch()
    with shared_between_workers():
        assert not list(own.iterdir())
        (own / "worker.json").touch()
    assert not own.exists()


def test_each_attempt_counts_for_its_own_provider(operations):
    ops = operations(False, prices={"openai/*": {"input": 1e6, "output": 0}})
    cut = Attempt(provider="openai", model="m", ending="failed", resumed=True, tokens=Tokens(input=7, output=3))
    ops.record(record(attempts=[cut, Attempt(provider="paid", model="m", ending="clean", tokens=TOKENS)]))
    text = ops.exposition()[0]
    assert [metric(text, "tokens_total", provider=name, kind="input") for name in ("openai", "paid")] == [7, 100]
    assert [metric(text, "cost_usd_total", provider=name) for name in ("openai", "paid")] == [7, USD]
    assert metric(text, "resumes_total") == metric(text, "resumes_total", provider="openai") == 1
