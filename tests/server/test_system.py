"""What the server needs of the system, and what it leaves there."""

import os
import signal
import sys
import tempfile
import tomllib

import pytest

from sseproxy.core.errors import GatewayError
from sseproxy.upstream.bodies import IN_MEMORY, Upload
from tests.server.test_serving import PLAIN
from tests.support.client import ask
from tests.support.environment import PATIENCE, ROOT, wait_for
from tests.support.serve import SERVE, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs POSIX")


@pytest.fixture
def temporary(tmp_path):
    (folder := tmp_path / "temporary").mkdir()
    return folder


@pytest.fixture
def start(serve, provider, temporary):
    def start(arguments):
        env = {"SSEPROXY_CONFIG": "sseproxy.toml", "TMPDIR": str(temporary)}
        gateway = serve({"providers": {"p": provider.table("openai")}}, arguments=arguments, env=env)
        assert ask(gateway.url, "openai").read().stop
        wait_for(lambda: list(temporary.glob(f"*-{gateway.process.pid}/*.json")), "the worker's metrics")
        return gateway

    return start


@pytest.mark.parametrize(
    "arguments", [SERVE, [*PLAIN, "-w", "2"], [*PLAIN, "--preload"]], ids=["serve", "plain", "preloaded"]
)
def test_a_server_that_stops_leaves_no_folder(start, temporary, arguments):
    gateway = start(arguments)
    assert ask(gateway.url, "openai").read().stop  # which the worker publishes as it exits
    assert gateway.stop() == 0
    assert not list(temporary.iterdir())


def test_a_start_removes_the_folder_of_a_killed_server_but_not_of_a_running_one(start, temporary):
    running, killed = start(PLAIN), start(PLAIN)
    os.killpg(killed.process.pid, signal.SIGKILL)
    killed.process.wait(PATIENCE)
    new = start(PLAIN)
    assert {each.name for each in temporary.iterdir()} == {f"sseproxy-workers-{g.process.pid}" for g in (running, new)}


@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        ("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))", "set TMPDIR"),
        ("import tempfile; tempfile.tempdir = 'missing'", "set TMPDIR"),
        ("from gunicorn.arbiter import Arbiter; del Arbiter.wait_for_signals", "(arbiter.wait_for_signals); run pip"),
        ("from gunicorn.http.unreader import Unreader; del Unreader.take_buffered", "take_buffered); run pip"),
        ("import gunicorn.http; del gunicorn.http.RequestParser", "RequestParser"),
    ],
)
def test_a_system_on_which_serve_cannot_run_gets_one_line(tmp_path, damage, advice):
    (tmp_path / "sseproxy.toml").write_text("[server]\nledger = false\n[providers.ollama]\n")
    program = f"{damage}\nfrom sseproxy.cli.main import main\nmain(['serve', '--config=sseproxy.toml', '--port=0'])"
    result = run_python("-c", program, folder=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert advice in result.stderr.splitlines()[-1]


def test_the_advice_names_the_gunicorn_that_the_package_requires():
    from sseproxy.server.launcher import GUNICORN

    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert GUNICORN in [each.partition(";")[0] for each in required]


def test_an_upload_with_no_temporary_folder_is_the_gateways_fault(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    upload = Upload()
    upload.begin_file("file", "speech.wav", None)
    with pytest.raises(GatewayError, match="TMPDIR"):
        upload.write(bytes(IN_MEMORY + 1))
    upload.close()
