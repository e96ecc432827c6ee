"""SIGTERM, SIGINT and SIGHUP to `sseproxy serve`."""

import os
import signal
import sys
import threading

import pytest

from tests.server.test_serving import FLOOD
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import PATIENCE, made_up_key, wait_for
from tests.support.provider import HANG, Reply, refusal
from tests.support.questions import FORMATS
from tests.support.sockets import begin, connect, response_on

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

FRAMES = answers.stream("openai")
NEVER = 1000


@pytest.fixture
def tables(provider):
    def tables(*targets, **server):
        models = {"m": [f"p/{name}" for name in targets or ["m"]]}
        return {"server": server, "providers": {"p": provider.table("openai")}, "models": models}

    return tables


def paused(provider, model):
    go_on = threading.Event()
    provider.script(model, Reply(*FRAMES.cut, go_on, *FRAMES.finish, *FRAMES.terminator))
    return go_on


def refuses_connections(gateway):
    try:
        connect(gateway.url).close()
    except ConnectionError:
        return True
    return False


def target_of(gateway):
    response = ask(gateway.url, "openai")
    return response.body and response.headers["x-sseproxy-target"]


def test_sigterm_stops_accepting_and_lets_open_streams_finish(provider, serve, tables):
    go_on = paused(provider, "m")
    gateway = serve(tables(drain_timeout=NEVER))
    stream = ask(gateway.url, "anthropic", stream=True)
    with connect(gateway.url):  # a client that has asked nothing is not waited for
        gateway.signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(gateway), "the port to close")
        go_on.set()
        assert stream.read().stop
        assert gateway.process.wait(PATIENCE) == 0 and "ending=clean" in gateway.log


def test_after_drain_timeout_every_open_request_gets_an_error_and_its_record(provider, serve, tables):
    provider.script("m", Reply(*FRAMES.cut, HANG))
    provider.script("flood", FLOOD)
    gateway = serve(tables("m", "spare", drain_timeout=0.2, workers=2, send_timeout=NEVER))
    streams = [ask(gateway.url, format, stream=True) for format in FORMATS]
    with begin(gateway.url, stream=False) as json_client, begin(gateway.url, model="p/flood"):
        provider.wait_for_call(6)
        gateway.signal(signal.SIGTERM)
        for result in (stream.read() for stream in streams):
            assert result.text == answers.TEXT.text and "shutting down" in result.error
        assert response_on(json_client)[0] == 503
        assert gateway.process.wait(PATIENCE) == 0
    assert gateway.log.count(" ending=") == len(provider.calls) == 6 and "Traceback" not in gateway.log


@pytest.mark.parametrize("how", ["to the master", "to the group, as Ctrl+C does", "during a drain"])
def test_sigint_gives_open_streams_their_error_ending_without_a_drain(provider, serve, tables, how):
    provider.script("m", Reply(*FRAMES.cut, HANG))
    gateway = serve(tables(drain_timeout=NEVER))
    stream = ask(gateway.url, "anthropic", stream=True)
    if how == "during a drain":
        gateway.signal(signal.SIGTERM)
        wait_for(lambda: refuses_connections(gateway), "the port to close")
    (os.killpg if "group" in how else os.kill)(gateway.process.pid, signal.SIGINT)
    assert "shutting down" in stream.read().error
    assert gateway.process.wait(PATIENCE) == 0
    assert "ending=failed" in gateway.log and "Traceback" not in gateway.log


def test_sighup_loads_the_new_file_without_cutting_a_stream(provider, serve, tables):
    go_on = paused(provider, "old")
    gateway = serve(tables("old", drain_timeout=0), env={"TEAM_KEY": made_up_key("TEAM_KEY")})
    stream = ask(gateway.url, "responses", stream=True)
    gateway.configure(tables("new", drain_timeout=0, max_streams=7) | {"keys": {"team": {"key_env": "TEAM_KEY"}}})
    gateway.signal(signal.SIGHUP)
    assert "max_streams will change at a restart" in gateway.wait_for_log("reloaded")
    wait_for(lambda: ask(gateway.url, "openai", "p/other").read().error, "the new keys to apply")
    assert ask(gateway.url, "openai", key=made_up_key("TEAM_KEY")).headers["x-sseproxy-target"] == "p/new"
    go_on.set()
    assert stream.read().stop


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"server": {"prot": 1}}, "server.prot"),
        ({"server": {"ca_file": "missing.pem"}}, "ca_file"),
        (None, "cannot be read"),
    ],
    ids=["unknown key", "missing ca_file", "missing file"],
)
def test_sighup_keeps_the_old_configuration_if_the_new_one_is_invalid(serve, tables, change, named):
    gateway = serve(tables("old"))
    if change:
        gateway.configure(tables("invalid") | change)
    else:
        (gateway.folder / "sseproxy.toml").unlink()
    gateway.signal(signal.SIGHUP)
    assert named in gateway.wait_for_log("keeps its old configuration")
    assert target_of(gateway) == "p/old"
    gateway.configure(tables("new"))
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: target_of(gateway) == "p/new", "a later, valid file to apply")


def test_cool_downs_outlast_a_reload(provider, serve, tables):
    provider.script("busy", refusal("openai", 429, headers={"retry-after": "3000"}))
    gateway = serve(tables("busy", "old"))
    assert target_of(gateway) == "p/old"
    gateway.configure(tables("busy", "new"))
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: target_of(gateway) == "p/new", "the new file to apply")
    assert [call.model for call in provider.calls].count("busy") == 1
