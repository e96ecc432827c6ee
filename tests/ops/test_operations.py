"""Starting, forking and stopping."""

import gc
import os
import threading

import pytest

from tests.ops import samples
from tests.ops.pages import status_page
from tests.ops.samples import record, stored
from tests.support.environment import made_up_key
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
ops.recorder().flush()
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
    ours = {f"sseproxy.accounting.{name}" for name in ("page", "prices", "ledger.rows")}
    return sorted(sys.modules.keys() & {"sqlite3", "jinja2", "prometheus_client", "redis", "genai_prices", *ours})

config = Config.from_dict({"providers": {"openai": {"api_key_env": "TEAM_KEY"}}})
ops = Recorder(config.as_program(), Cooldowns())
print(heavy())
attempts = [Attempt(provider="openai", model="gpt-5", tokens=Tokens(input=9))]
ops.record(Record(id="1", started_at=1.77e9, client_format="openai", attempts=attempts))
ops.close()
print(heavy())
"""


def test_importing_loads_none_of_this_and_recording_only_its_own_part(tmp_path):
    needed = ["sqlite3", "sseproxy.storage.ledger.rows", "sseproxy.accounting.prices"]
    assert run(LOADING, tmp_path).splitlines() == ["[]", str(needed)]
    assert stored(tmp_path / "sseproxy.db")[0].usd > 0
