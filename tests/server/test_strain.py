"""`sseproxy serve` with slow callers, too few descriptors or threads, and a worker that is killed."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.server.test_serving import FLOOD, PLAIN
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import PATIENCE, ROOT, made_up_key, wait_for
from tests.support.process import workers
from tests.support.provider import HANG, Reply
from tests.support.questions import question
from tests.support.serve import SERVE
from tests.support.sockets import begin, connect, head, response_on

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

KEY = made_up_key("TEAM_KEY")
KEYS = {"keys": {"team": {"key_env": "TEAM_KEY"}}}
EXAMPLE = ["gunicorn", "-c", ROOT / "examples/gunicorn.conf.py", "-b", "127.0.0.1:0"]


@pytest.fixture
def start(serve, provider, tmp_path):
    def start(tables=None, *, first=None, arguments=SERVE, **server):
        """`first` is code that runs before the server."""
        env = {"SSEPROXY_CONFIG": "sseproxy.toml", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
        if first:
            (tmp_path / "prepared.py").write_text(f"{first}\nfrom sseproxy.cli.main import main\nmain()")
            arguments = ["prepared", *SERVE[1:]]
        tables = {"server": server, "providers": {"p": provider.table("openai")}} | (tables or {})
        return serve(tables, arguments=arguments, env=env)

    return start


def few_files(count):
    return f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({count}, {count}))"


def rest_of(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


def test_more_slow_callers_than_there_are_threads_or_descriptors_keep_nobody_out(start):
    gateway = start(KEYS, first=few_files(128), max_streams=4)
    with ExitStack() as stack:
        for sent in (b"", b"POST /v1/messages HTTP/1.1\r\nx-a: ", head("Content-Length: 9999") + b"{"):
            for _ in range(150):
                stack.enter_context(connect(gateway.url)).sendall(sent)
            assert send(gateway.url + "/healthz").status == 200
            wait_for(lambda: ask(gateway.url, "openai", key=KEY).status == 200, "an answer")
    assert "Traceback" not in gateway.log


def test_callers_with_no_key_who_do_not_read_lose_their_threads(start):
    prepare = """if True:
        from sseproxy.server import launcher, worker
        from sseproxy.web.gateway import Gateway
        launcher.SPARE_THREADS, worker.ANONYMOUS_SECONDS, usual = 1, 0, Gateway.__call__

        def app(self, environ, start_response):
            if environ["PATH_INFO"] != "/large":
                return usual(self, environ, start_response)
            start_response("200 OK", [])
            return [bytes(50 << 20)]

        Gateway.__call__ = app"""
    gateway = start(first=prepare, max_streams=1, send_timeout=1000)
    with connect(gateway.url) as first, connect(gateway.url) as second:
        for client in (first, second):
            client.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
            client.recv(1)
        wait_for(lambda: ask(gateway.url, "openai").status == 200, "a free thread")


@pytest.mark.parametrize("arguments", [SERVE, PLAIN], ids=["serve", "plain gunicorn"])
@pytest.mark.parametrize("framing", ["Content-Length: 99999", "Transfer-Encoding: chunked"])
def test_an_upload_that_drips_gets_a_408(start, arguments, framing):
    with connect(start(arguments=arguments, send_timeout=0.5).url) as client:
        client.sendall(head(framing) + b"ffff\r\n")
        client.settimeout(0.05)

        def drip():
            client.sendall(b" ")
            with suppress(TimeoutError):
                return client.recv(1, socket.MSG_PEEK)

        wait_for(drip, "the refusal")
        client.settimeout(PATIENCE)
        assert response_on(client)[0] == 408


def test_pipelined_requests_are_answered_in_order_and_a_refused_body_is_no_request(start):
    smuggled = b"GET /smuggled HTTP/1.1\r\nHost: localhost\r\n\r\n"
    refused = head(f"Content-Length: {len(smuggled)}", path="/unknown") + smuggled
    with connect(start().url) as client:
        client.sendall(refused + b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        assert [part[:3] for part in rest_of(client).split(b"HTTP/1.1 ")[1:]] == [b"404", b"200"]


def test_with_few_descriptors_the_start_warns_and_further_streams_get_a_503(provider, start):
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    gateway = start(first=few_files(128))
    assert "room for 20 streams" in gateway.wait_for_log("128 open files")
    with ExitStack() as stack:
        responses = [ask(gateway.url, "openai", stream=True) for _ in range(22)]
        for response in responses:
            stack.callback(response.close)
        assert [response.status for response in responses] == [200] * 20 + [503] * 2
        assert "file descriptors" in responses[-1].read().error and send(gateway.url + "/healthz").status == 200


def test_a_worker_that_cannot_even_accept_leaves_the_refusal_to_the_master(start):
    import resource  # needs POSIX

    gateway = start()
    [worker] = workers(gateway)
    usual = resource.prlimit(worker, resource.RLIMIT_NOFILE)
    resource.prlimit(worker, resource.RLIMIT_NOFILE, (3, usual[1]))
    assert ask(gateway.url, "openai").status == 503 and send(gateway.url + "/healthz").status == 200
    resource.prlimit(worker, resource.RLIMIT_NOFILE, usual)
    wait_for(lambda: ask(gateway.url, "openai").status == 200, "the worker to serve again")
    assert workers(gateway) == [worker]


def test_with_few_threads_the_start_warns_and_further_streams_get_a_503(provider, start):
    prepare = """if True:
        import threading
        from sseproxy.server import launcher
        usual, launcher._thread_limit = threading.Thread.start, lambda: 16

        def start(thread):
            if threading.active_count() >= 16:
                raise RuntimeError("can't start new thread")
            usual(thread)

        threading.Thread.start = start"""
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    gateway = start(first=prepare)
    gateway.wait_for_log("limit of 16 threads")
    with ExitStack() as stack:
        responses = [ask(gateway.url, "openai", stream=True) for _ in range(20)]
        for response in responses:
            stack.callback(response.close)
        assert {response.status for response in responses} == {200, 503}
        assert "out of threads" in responses[-1].read().error and send(gateway.url + "/healthz").status == 200
    wait_for(lambda: ask(gateway.url, "openai", "other").status == 200, "a free thread")


def test_sigint_while_connections_arrive_ends_and_records_every_stream_that_began(provider, start):
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    gateway, received = start(), []
    with ExitStack() as stack:
        clients = [stack.enter_context(begin(gateway.url)) for _ in range(100)]
        provider.wait_for_call(10)
        gateway.signal(signal.SIGINT)
        assert gateway.process.wait(PATIENCE) == 0
        for client in clients:
            with suppress(ConnectionResetError):  # it was still in the system's queue
                received.append(rest_of(client))
    answered = [each for each in received if each]
    assert all(b"shutting down" in each for each in answered) and len(answered) >= 10
    assert gateway.log.count(" ending=") == len(answered)


def over_http10(gateway, model="m"):
    body, client = json.dumps(question("openai", model, stream=True)).encode(), connect(gateway.url)
    client.sendall(head(f"Content-Length: {len(body)}").replace(b"HTTP/1.1", b"HTTP/1.0") + body)
    return client


@pytest.mark.parametrize("arguments", [SERVE, PLAIN], ids=["serve", "plain gunicorn"])
def test_over_http10_only_a_whole_answer_closes_cleanly(provider, start, arguments):
    provider.script("cut", Reply(*answers.stream("openai").cut, HANG))
    gateway = start(arguments=arguments)
    with over_http10(gateway) as client:
        assert rest_of(client).endswith(b"data: [DONE]\n\n")
    with over_http10(gateway, "cut") as client:
        client.recv(1)
        os.kill(workers(gateway)[0], signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            rest_of(client)


def test_over_http10_a_client_that_was_given_up_sees_a_reset(provider, start):
    provider.script("m", FLOOD)
    gateway = start(send_timeout=0.3)
    with over_http10(gateway) as client:
        gateway.wait_for_log("ending=abandoned")
        with pytest.raises(ConnectionResetError):
            rest_of(client)


@pytest.mark.parametrize("arguments", [SERVE, EXAMPLE], ids=["serve", "the example for gunicorn"])
def test_a_malformed_request_leaves_no_key_in_the_log(start, arguments):
    gateway = start(KEYS, arguments=arguments)
    heads = [f"POST /a b?key={KEY} HTTP/1.1", f"GET / HTTP/1.1\r\nAuthorization Bearer {KEY}", f"{KEY} / HTTP/1.1"]
    for text in heads:
        with connect(gateway.url) as client:
            client.sendall(f"{text}\r\n\r\n".encode())
            assert response_on(client)[0] == 400
    wait_for(lambda: gateway.log.count("Invalid request") == len(heads), "the warnings")
    assert KEY not in gateway.log
