"""Wherever a provider stalls, keep-alives go out, time-outs fire, and leaving or closing ends the call."""

import socket
import socketserver
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import requests
import responses

import sseproxy
from sseproxy.upstream import client, reader
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import PATIENCE, wait_for
from tests.support.provider import JSON, LoopbackServer, Reply
from tests.support.sockets import begin, response_on, silent_server, table_for
from tests.support.tunnel import Proxy

ANSWER = answers.Answer(("Before", " after"))
FRAMES = answers.stream("openai", ANSWER).whole
_SPLIT = next(number for number, frame in enumerate(FRAMES) if b" after" in frame)
BEFORE, AFTER = b"".join(FRAMES[:_SPLIT]), b"".join(FRAMES[_SPLIT:])
KEEPALIVE = b": keep-alive\n"
ROUTES = ["plain", "gzip", "tls", "tls with gzip", "proxy", "inner tls", "outer tls"]


class Valve(LoopbackServer):
    """Stands before a server. Once it is shut, only the first bytes of the server's next write get through."""

    def __init__(self, server):
        super().__init__(_ValveHandler)
        self.target, self.lets_through = server.server_address, None
        self.has_stalled, self.opened, self.hung_up = threading.Event(), threading.Event(), threading.Event()
        self.address = f"127.0.0.1:{self.server_address[1]}"

    def __exit__(self, *_):
        self.opened.set()
        super().__exit__()


class _ValveHandler(socketserver.BaseRequestHandler):
    def handle(self):
        valve = self.server
        with socket.create_connection(valve.target) as target, suppress(OSError):
            threading.Thread(target=self._upward, args=(target,), daemon=True).start()
            while data := target.recv(1 << 16):
                if (size := valve.lets_through) and not valve.opened.is_set():
                    self.request.sendall(data[:size])
                    valve.has_stalled.set()
                    valve.opened.wait()
                    data = data[size:]
                self.request.sendall(data)

    def _upward(self, target):
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                target.sendall(data)
        self.server.hung_up.set()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def through(provider, secure, ca, ca_file, embed, use_proxy, monkeypatch):
    """Starts a gateway that reaches its provider by one of `ROUTES`, with a valve on the way."""
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ca_file)

    def start(route, **server):
        origin = provider if route in ("plain", "gzip") else secure
        table = origin.table("openai")
        if route == "outer tls":
            valve = stack.enter_context(Valve(stack.enter_context(Proxy(origin, ca=ca))))
            use_proxy(f"https://{valve.address}")
        else:
            valve = stack.enter_context(Valve(origin))
            table["base_url"] = f"{origin.url.partition(':')[0]}://{valve.address}/v1"
        if route in ("proxy", "inner tls"):
            proxy = stack.enter_context(Proxy(valve, ca=ca if route == "inner tls" else None))
            use_proxy(f"{'https' if route == 'inner tls' else 'http'}://{proxy.address}")
        half = 1 if route == "plain" else 6  # of a chunk's header, or else of a TLS record or a deflate block
        return SimpleNamespace(gateway=embed({"p": table}, **server), provider=origin, valve=valve, half=half)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def borrowed(monkeypatch):
    """For each thread that a reader has borrowed, whether it has been given back."""
    jobs, usual = [], reader._start_thread

    def start(job):
        jobs.append(done := threading.Event())
        usual(lambda: (job(), done.set()))

    monkeypatch.setattr(reader, "_start_thread", start)
    return lambda: [done.is_set() for done in jobs]


def stalled_stream(path, route):
    go_on = threading.Event()
    path.provider.script("m", Reply(BEFORE, go_on, AFTER, gzip="gzip" in route))
    response = ask(path.gateway.url, "openai", stream=True)
    response.read_until(b"Before")
    path.valve.lets_through = path.half
    go_on.set()
    assert path.valve.has_stalled.wait(PATIENCE)
    return response


def read_keepalives(response):
    seen = response.read_some().count(KEEPALIVE)
    while (received := response.read_some()).count(KEEPALIVE) < seen + 3:
        assert b" after" not in received


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_that_stalls_in_mid_write_gets_keepalives_and_then_goes_on(through, borrowed, route):
    path = through(route, keepalive=0.03)
    response = stalled_stream(path, route)
    read_keepalives(response)
    wait_for(lambda: borrowed() == ([True, False] if "gzip" in route else [True]), "one thread to be left")
    path.valve.opened.set()
    result = response.read()
    assert result.text == ANSWER.text and result.stop


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("end", ["idle_timeout", "shutting down", "leaving"])
def test_such_a_stream_can_be_ended(through, borrowed, route, end):
    path = through(route, keepalive=1000, idle_timeout=0.7 if end == "idle_timeout" else 1000)
    response = stalled_stream(path, route)
    if end == "leaving":
        response.close()
    else:
        if end == "shutting down":
            path.gateway.app.close()
        assert end in response.read().error
    assert path.valve.hung_up.wait(PATIENCE)
    wait_for(lambda: all(borrowed()), "the threads to be given back")


@pytest.mark.parametrize("route", ["plain", "tls", "inner tls"])
def test_a_client_that_does_not_read_holds_up_the_provider(through, route):
    path, written = through(route), []
    event = FRAMES[_SPLIT].replace(b" after", b"x" * 50_000)
    reply = Reply()
    reply.steps = (written.append(1) or each for each in [BEFORE, *[event] * 1000, AFTER])
    path.provider.script("m", reply)
    response = ask(path.gateway.url, "openai", stream=True)
    so_far = None
    while so_far != (so_far := len(written)):
        time.sleep(0.3)
    assert so_far < 1000
    assert response.body.count(b"x" * 50_000) == 1000 and response.body.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("step", ["connecting", "uploading", "waiting for the status line"])
@pytest.mark.parametrize("end", ["first_output_timeout", "shutting down", "leaving"])
def test_so_can_a_stream_that_has_no_status_line_yet(embed, borrowed, step, end):
    limits = {"connect_timeout": 1000, "first_output_timeout": 1.5 if end == "first_output_timeout" else 1000}
    with silent_server() as server:
        gateway = embed({"p": table_for(server, "https" if step == "connecting" else "http")}, keepalive=0.03, **limits)
        response = ask(gateway.url, "openai", stream=True, prompt="y" * (8_000_000 if step == "uploading" else 1))
        read_keepalives(response)
        if end == "leaving":
            response.close()
        else:
            if end == "shutting down":
                gateway.app.close()
            assert end in response.read().error
        assert gateway.record()
        if step != "connecting":  # only `connect_timeout` ends a handshake
            wait_for(lambda: borrowed() == [True], "the thread to be given back")


def with_a_pooled_connection(path):
    assert ask(path.gateway.url, "openai").read().stop and path.gateway.record()
    return path


@pytest.mark.parametrize("route", ["plain", "tls", "inner tls"])
@pytest.mark.parametrize("end", ["answer", "first_output_timeout", "shutting down", "leaving"])
def test_a_small_json_call_borrows_no_thread_even_with_half_a_status_line(through, borrowed, route, end):
    path = with_a_pooled_connection(through(route, first_output_timeout=2 if end == "first_output_timeout" else 1000))
    path.valve.lets_through = path.half
    with begin(path.gateway.url, stream=False) as caller:
        assert path.valve.has_stalled.wait(PATIENCE)
        if end == "answer":
            time.sleep(0.3)
            path.valve.opened.set()
            assert response_on(caller)[0] == 200
        elif end != "leaving":
            if end == "shutting down":
                path.gateway.app.close()
            assert end.encode() in response_on(caller)[1]
    assert end == "answer" or path.valve.hung_up.wait(PATIENCE)
    assert path.gateway.record(2) and len(borrowed()) == 1 and len(path.provider.calls) == 2


@pytest.mark.parametrize("route", ["plain", "tls", "inner tls"])
def test_a_body_that_does_not_fit_the_socket_is_sent_again_from_a_thread(through, borrowed, monkeypatch, route):
    path = with_a_pooled_connection(through(route))
    monkeypatch.setattr(client, "SMALL_BODY", 1 << 30)
    monkeypatch.setattr(client, "STALE_SECONDS", PATIENCE)
    assert ask(path.gateway.url, "openai", prompt="y" * 16_000_000).read().stop
    assert len(path.provider.calls) == 2 and [each.ending for each in path.gateway.record(2).attempts] == ["clean"]


def test_a_views_own_response_gets_keepalives_and_is_cancelled(provider, monkeypatch):
    monkeypatch.setattr("sseproxy.web.relay._DEFAULTS", sseproxy.config.schema.Server(keepalive=0.03))
    go_on = threading.Event()
    provider.script("m", Reply(BEFORE, go_on, AFTER))
    with Valve(provider) as valve:
        upstream = requests.post(f"http://{valve.address}/v1/chat/completions", json={"model": "m"}, stream=True)
        relayed = sseproxy.relay(upstream, "openai", stream=True)
        writes = iter(relayed.response)
        assert any(b"Before" in write for write in writes)
        valve.lets_through = 1
        go_on.set()
        assert valve.has_stalled.wait(PATIENCE) and all(next(writes) == KEEPALIVE for _ in range(3))
        relayed.close()
        assert valve.hung_up.wait(PATIENCE)


def test_a_mock_that_blocks_is_timed_too(embed):
    gateway = embed({"p": {"format": "openai", "base_url": "http://mock.invalid/v1"}}, first_output_timeout=0.2)
    released = threading.Event()
    with responses.RequestsMock() as mock:
        answer = 200, {"content-type": JSON}, answers.body("openai")
        mock.add_callback(
            "POST", "http://mock.invalid/v1/chat/completions", lambda _: released.wait(PATIENCE) and answer
        )
        assert "first_output_timeout" in ask(gateway.url, "openai").read().error
        released.set()
        wait_for(lambda: mock.calls, "the mock to answer")


def test_a_stream_that_waits_for_memory_gets_keepalives(provider, single, monkeypatch):
    has_room = threading.Event()
    monkeypatch.setattr("sseproxy.engine.slots._Allowance.wait_for", lambda *_: has_room.wait(PATIENCE))
    provider.script("m", Reply(BEFORE, FRAMES[_SPLIT].replace(b" after", b"x" * 500_000), AFTER))
    response = ask(single(keepalive=0.03).url, "openai", stream=True)
    read_keepalives(response)
    has_room.set()
    assert response.read().text == "Before" + "x" * 500_000 + " after"
