"""The gateway under gunicorn: `sseproxy serve`, and gunicorn's own command."""

import socket
import sys
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest
from werkzeug.test import Client

from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import PATIENCE, wait_for
from tests.support.provider import HANG, Reply
from tests.support.questions import route
from tests.support.reader import assert_same
from tests.support.serve import run_python
from tests.support.sockets import begin, connect, head, response_on

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs POSIX")

PLAIN = ["gunicorn", "-k", "gthread", "-b", "127.0.0.1:0", "--no-control-socket", "sseproxy:create_app()"]
FLOOD = Reply(*[answers.stream("openai", answers.Answer(("x" * 100_000,))).output[0]] * 10_000)


@pytest.fixture
def start(serve, provider):
    return lambda **server: serve({"server": server, "providers": {"p": provider.table("openai")}})


def test_the_frames_of_one_read_go_out_in_one_write(provider, single):
    frames = answers.stream("openai", usage=False)
    provider.script("m", Reply(b"".join(frames.cut), HANG))
    body = {"model": "m", "messages": [], "stream": True}
    with Client(single().app).post(route("openai"), json=body) as response:
        assert next(iter(response.response)) == b"".join(frames.cut)


def test_only_the_launcher_tunes_the_process_and_it_turns_recycling_and_the_control_socket_off(tmp_path):
    program = """if True:
        import sys
        before = sys.getswitchinterval()
        from gunicorn.arbiter import Arbiter
        from sseproxy.cli.main import main
        from sseproxy.server import launcher

        def report(master):
            print(before == imported, sys.getswitchinterval() > before)
            print(master.cfg.max_requests, master.cfg.control_socket_disable)

        imported, Arbiter.run = sys.getswitchinterval(), report
        main(["serve", "--upstream", "http://127.0.0.1:1", "--format", "openai", "--port", "0"])
    """
    assert run_python("-c", program, folder=tmp_path).stdout.split() == ["True", "True", "0", "True"]


def test_clients_that_linger_after_connection_close_do_not_hold_up_others(start):
    gateway = start()
    with ExitStack() as stack:
        # Gunicorn's own worker would stop accepting for 2 s for each of them, which is longer than a client waits.
        clients = [stack.enter_context(connect(gateway.url)) for _ in range(PATIENCE)]
        for client in clients:
            client.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        assert {response_on(client)[0] for client in clients} == {200}
        assert ask(gateway.url, "openai").read().stop


def test_with_every_stream_taken_healthz_answers_and_the_next_stream_is_refused(provider, start):
    provider.script("m", Reply(before=HANG))
    gateway = start(max_streams=40)
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(begin(gateway.url))
        provider.wait_for_call(40)
        assert send(gateway.url + "/healthz").json == {"status": "ok"}
        assert ask(gateway.url, "openai").status == 503


def test_a_client_that_stops_reading_is_given_up(provider, start):
    provider.script("m", FLOOD)
    gateway = start(send_timeout=1, max_streams=1)
    with begin(gateway.url):
        gateway.wait_for_log("ending=abandoned")
        wait_for(lambda: provider.calls[0].hung_up_at, "the provider's connection to close")
        assert ask(gateway.url, "openai", "other").read().stop
    assert "Traceback" not in gateway.log


def test_a_client_that_never_finishes_its_headers_is_given_up(start):
    gateway = start(send_timeout=0.2)
    with connect(gateway.url) as client:
        client.sendall(b"POST /v1/messages HTTP/1.1\r\n")
        assert client.recv(1) == b""
    assert "Traceback" not in gateway.log


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_client_that_is_still_uploading_gets_its_refusal(start, connection):
    response = send(
        start(max_request_bytes=1000).url + route("openai"), bytes(30 << 20), headers={"connection": connection}
    )
    assert response.status == 413 and "max_request_bytes" in response.json["error"]["message"]


def test_gunicorns_chunked_and_short_bodies_are_checked_too(provider, start):
    gateway, whole = start(max_request_bytes=100), b'{"model": "m", "messages": []}'
    for size, status in ((100, 200), (101, 413)):
        with connect(gateway.url) as client:
            client.sendall(head("Transfer-Encoding: chunked") + b"%x\r\n%b\r\n0\r\n\r\n" % (size, whole.ljust(size)))
            assert response_on(client)[0] == status
    with connect(gateway.url) as client:
        client.sendall(head("Content-Length: 100") + whole)
        client.shutdown(socket.SHUT_WR)
        assert response_on(client)[0] == 400
    assert len(provider.calls) == 1


def test_a_refused_request_leaves_its_connection_fit_for_the_next(start):
    connection = HTTPConnection("127.0.0.1", start().port, timeout=PATIENCE)
    for path, status in (("/unknown", 404), (route("openai"), 200)):
        connection.request("POST", path, b'{"model": "m", "messages": []}')
        response = connection.getresponse()
        assert response.read() and response.status == status
    connection.close()


def test_plain_gunicorn_answers_cancels_and_ends_its_streams_on_sigterm(provider, serve):
    provider.script("silent", Reply(*answers.stream("openai").cut, HANG))
    tables = {"server": {"drain_timeout": 0, "keepalive": 1000}, "providers": {"p": provider.table("openai")}}
    gateway = serve(tables, arguments=PLAIN, env={"SSEPROXY_CONFIG": "sseproxy.toml"})
    assert_same(ask(gateway.url, "anthropic", stream=True).read(), answers.TEXT)
    ask(gateway.url, "openai", "silent", stream=True).close()
    wait_for(lambda: provider.calls[1].hung_up_at, "the provider's connection to close")
    open_stream = ask(gateway.url, "anthropic", "silent", stream=True)
    gateway.process.terminate()
    assert "shutting down" in open_stream.read().error
    assert gateway.process.wait(PATIENCE) == 0 and gateway.log.count(" ending=") == 3
