"""`Gateway.close`, and the exit of a program that embeds a gateway."""

import sqlite3
import sys
import threading
from contextlib import closing

import pytest

from tests.support import answers
from tests.support.client import ask
from tests.support.provider import HANG, Reply
from tests.support.serve import Served

PROGRAM = """
import signal, sys, flask, sseproxy
app = flask.Flask(__name__)
app.wsgi_app = sseproxy.Gateway(sseproxy.Config.from_file("sseproxy.toml"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
app.run(port=0)
"""


def endings(path):
    with closing(sqlite3.connect(path)) as ledger:
        return [ending for (ending,) in ledger.execute("SELECT ending FROM requests ORDER BY ending")]


def test_close_ends_open_streams_writes_every_row_and_frees_its_threads(provider, single, tmp_path):
    provider.script("slow", Reply(*answers.stream("openai").cut, HANG))
    before = set(threading.enumerate())
    gateway = single(ledger=str(tmp_path / "ledger.db"))
    assert ask(gateway.url, "openai").read().stop
    response = ask(gateway.url, "openai", "slow", stream=True)
    gateway.app.close()
    assert endings(tmp_path / "ledger.db") == ["clean", "failed"]
    assert "shutting down" in response.read().error
    gateway.app.close()
    assert not [each for each in set(threading.enumerate()) - before if each.name.startswith("sseproxy")]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_program_that_exits_on_sigterm_loses_no_row(provider, tmp_path):
    provider.script("slow", Reply(*answers.stream("openai").cut, HANG))
    (tmp_path / "program.py").write_text(PROGRAM)
    tables = {"server": {"ledger": "ledger.db"}, "providers": {"p": provider.table("openai")}}
    with Served(tables, arguments=["program"], env={"PYTHONPATH": str(tmp_path)}) as program:
        response = ask(program.url, "openai", "slow", stream=True)
        assert all(ask(program.url, "openai").read().stop for _ in range(41))
        program.stop()
        assert endings(program.folder / "ledger.db") == ["clean"] * 41 + ["failed"]
        assert "shutting down" in response.read().error
