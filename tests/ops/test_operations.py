"""Starting, forking and stopping."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sseproxy.accounting.recorder import Recorder
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.storage.keys.directory import Directory
from sseproxy.storage.location import StoreError
from sseproxy.storage.responses.store import Store
from tests.ops import samples
from tests.ops.pages import status_page
from tests.ops.samples import record, stored
from tests.support.environment import made_up_key, wait_for
from tests.support.serve import run_python


def run(program, folder):
    done = run_python("-c", program, folder=folder, env={"TEAM_KEY": made_up_key("TEAM_KEY")})
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("setting", "standalone", "files"),
    [(None, True, ["sseproxy.db"]), (None, False, []), (True, False, ["sseproxy.db"]), (False, True, [])],
)
def test_a_file_is_written_only_if_standalone_or_asked(operations, tmp_path, monkeypatch, setting, standalone, files):
    monkeypatch.chdir(tmp_path)
    ops = operations(setting, standalone=standalone)
    ops.record(record("seen-on-the-page"))
    assert "seen-on-the-page" in status_page(ops)
    ops.close()
    assert [each.name for each in tmp_path.iterdir()] == files


def test_nothing_starts_before_it_is_needed_or_outlives_its_gateway(file):
    before = set(threading.enumerate())
    ops = samples.operations(file)
    assert set(threading.enumerate()) <= before
    assert not file.exists()
    ops.record(record())
    del ops
    gc.collect()
    assert set(threading.enumerate()) <= before
    assert len(stored(file)) == 1


def test_a_request_that_ends_after_close_still_gets_its_row(operations, file):
    ops = operations(file)
    ops.start()
    ops.close()
    ops.record(record())
    ops.close()
    assert len(stored(file)) == 1


def test_one_broken_record_costs_no_other_its_row(operations, file, caplog):
    ops = operations(file)
    for each in record(), record(id="broken", tokens=object()), record():
        ops.record(each)
    ops.close()
    assert len(stored(file)) == 2
    assert "Request broken could not be recorded" in caplog.text


FORKING = """
import os
from tests.ops.samples import operations, record

ops = operations("ledger.db")
ops.record(record("written before"))
ops.flush()
ops.record(record("queued before"))
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
ops.record(record("parent" if child else "child"))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_an_exit_neither_lose_nor_double_a_row(file):
    run(FORKING, file.parent)
    assert sorted(each.model for each in stored(file)) == [
        "child",
        "parent",
        "queued before",
        "written before",
    ]


LOADING = """
import sys
import sseproxy.cli.main
from sseproxy.config import Config
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.accounting.recorder import Recorder
from sseproxy.core.record import Attempt, Record, Tokens

def heavy():
    return sorted(sys.modules.keys() & {"sqlite3", "jinja2", "prometheus_client", "redis", "genai_prices"})

config = Config.from_dict({"providers": {"openai": {"api_key_env": "TEAM_KEY"}}})
ops = Recorder(config.as_program(), Cooldowns())
print(heavy())
ops.record(Record(id="0", started_at=1.77e9, client_format="openai"))
ops.flush()
print(heavy())
attempts = [Attempt(provider="openai", model="gpt-5", tokens=Tokens(input=9))]
ops.record(Record(id="1", started_at=1.77e9, client_format="openai", attempts=attempts))
ops.close()
print(heavy())
"""


def test_importing_loads_none_of_this_and_recording_only_its_own_part(tmp_path):
    assert run(LOADING, tmp_path).splitlines() == ["[]", "['sqlite3']", "['genai_prices', 'sqlite3']"]
    assert stored(tmp_path / "sseproxy.db")[1].usd > 0


KILLED = """
import os, signal
from tests.ops.samples import operations, record

ops = operations({location!r})
for _ in range(5):
    ops.record(record())
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_program_that_sigterm_kills_loses_no_row(location, tmp_path):
    program = KILLED.format(location=str(location))
    done = run_python("-c", program, folder=tmp_path, env={"TEAM_KEY": made_up_key("TEAM_KEY")})
    assert done.returncode == -signal.SIGTERM
    assert len(stored(location)) == 5


@pytest.mark.parametrize(("server", "tries"), [("", 1), ("gunicorn/27.0.0", 0)])
def test_requests_try_a_failing_ledger_once_and_under_gunicorn_never(operations, file, monkeypatch, server, tries):
    def fail(*_):
        threads.append(threading.current_thread())
        raise StoreError("database is locked")

    threads = []
    monkeypatch.setenv("SERVER_SOFTWARE", server)
    monkeypatch.setattr(samples, "shared_folder", lambda: None)
    monkeypatch.setattr("sseproxy.accounting.writer.RowWriter._run", lambda writer: None)
    monkeypatch.setattr("sseproxy.storage.ledger.sqlite.SqliteLedger.append", fail)
    ops = operations(file)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ops.record, [record() for _ in range(40)]))
    assert len(threads) == tries
    assert samples.metric(ops.exposition()[0], "ledger_waiting_rows") == 40


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_nothing_keeps_a_recorder_a_directory_or_a_store_alive(location, tmp_path, closed):
    def alive():
        gc.collect()
        modules = ("sseproxy.accounting", "sseproxy.storage")
        return {id(each) for each in gc.get_objects() if str(type(each).__module__).startswith(modules)}

    config, cooldowns = samples.config(location), Cooldowns()  # these two outlive the parts
    before, threads = alive(), set(threading.enumerate())
    responses = tmp_path / "responses.db" if isinstance(location, Path) else location
    parts = [Recorder(config, cooldowns), Directory(config), Store(responses, config.server)]
    parts[0].record(record())
    parts[1].start()
    parts[2].keep(None, {"id": "resp_a", "output": []}, [])
    assert alive() - before
    while parts and closed:
        parts.pop().close()
    assert not closed or set(threading.enumerate()) <= threads
    parts.clear()
    wait_for(lambda: alive() <= before and set(threading.enumerate()) <= threads)


def test_use_after_close_starts_no_thread(file):
    threads, config = set(threading.enumerate()), samples.config(file)
    recorder, directory = Recorder(config, Cooldowns()), Directory(config)
    recorder.close()
    directory.close()
    recorder.record(record())
    assert directory.find(["unknown"]) is None and not directory.unread
    assert set(threading.enumerate()) <= threads and len(stored(file)) == 1
