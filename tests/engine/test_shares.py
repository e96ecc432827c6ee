"""What one owner may hold of a worker's slots and memory, and what a client that is not served to the end sees."""

import json
import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sseproxy.engine import slots
from sseproxy.engine.slots import ORDINARY_BYTES, UNCOUNTED_BYTES
from tests.server.test_serving import PLAIN
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import DROP, HANG, JSON, Reply
from tests.support.questions import question, route
from tests.support.serve import SERVE
from tests.support.sockets import connect, head, response_on

MIB = 1 << 20
TEAM, OTHER = made_up_key("TEAM_KEY"), made_up_key("ADMIN_KEY")
KEYS = {"team": {"key_env": "TEAM_KEY"}, "other": {"key_env": "ADMIN_KEY"}}


@pytest.fixture
def shared(embed, provider):
    return lambda format="openai", **server: embed({"p": provider.table(format)}, keys=KEYS, **server)


@pytest.fixture
def stall():
    """Starts an upload and leaves it unfinished."""

    def start(gateway, key, sent=b"{", *lines, path="/v1/chat/completions"):
        client = stack.enter_context(connect(gateway.url))
        client.sendall(head(f"x-api-key: {key}", f"Content-Length: {60 * MIB}", *lines, path=path) + sent)
        return client

    with ExitStack() as stack:
        yield start


def status(gateway, key, size=0, model="m"):
    try:
        response = ask(gateway.url, "openai", model, key=key, prompt="x" * size or "Hi")
        return response.body and response.status
    except ConnectionError:  # it was refused in mid-upload
        return 503


def test_stalled_uploads_get_half_of_the_slots(shared, stall):
    gateway = shared(max_streams=6)
    clients = [stall(gateway, TEAM) for _ in range(8)]
    assert ["still uploading" in gateway.record(n).error for n in range(1, 6)] == [True] * 5
    assert (status(gateway, TEAM), status(gateway, OTHER)) == (503, 200)
    for client in clients:
        client.close()
    wait_for(lambda: status(gateway, TEAM) == 200, "the slots to be free")


def test_requests_that_have_arrived_may_have_every_slot(shared, provider):
    provider.script("slow", Reply(*answers.stream("openai").cut, HANG))
    gateway = shared(max_streams=4)
    streams = [ask(gateway.url, "openai", "slow", key=TEAM, stream=True) for _ in range(4)]
    assert [each.status for each in streams] == [200] * 4
    for each in streams:
        each.close()


def test_the_only_owner_may_upload_in_every_slot(single, stall):
    gateway = single(max_streams=4)
    for _ in range(5):
        stall(gateway, "none")
    assert gateway.record().error.startswith("All streams are taken")


FORM = b'--B\r\ncontent-disposition: form-data; name="prompt"\r\n\r\n'


@pytest.mark.parametrize("is_form", [False, True])
def test_stalled_uploads_get_half_of_the_allowance(shared, stall, is_form):
    gateway = shared(max_pending_bytes=4 * MIB)
    lines = ["content-type: multipart/form-data; boundary=B"] if is_form else []
    path = "/v1/audio/transcriptions" if is_form else route("openai")
    clients = [stall(gateway, TEAM, FORM + b"x" * 2 * MIB, *lines, path=path) for _ in range(3)]
    wait_for(lambda: len(select.select(clients, [], [], 0)[0]) == 2, "two refusals")
    assert all(b"max_pending_bytes" in response_on(each)[1] for each in select.select(clients, [], [], 0)[0])
    assert status(gateway, OTHER, 2 * MIB) == 200


def test_a_request_that_is_larger_than_the_allowance_is_served_alone(shared):
    assert status(shared(max_pending_bytes=1000), TEAM, MIB) == 200


def test_large_requests_leave_room_for_ordinary_ones(shared, provider):
    provider.script("slow", Reply(HANG))
    gateway = shared(max_pending_bytes=8 * MIB, keepalive=0.01)
    holder = ask(gateway.url, "openai", "slow", key=TEAM, stream=True, prompt="x" * 9 * MIB)
    assert [status(gateway, OTHER, size) for size in (ORDINARY_BYTES + 1, MIB)] == [503, 200]
    assert [status(gateway, TEAM, size) for size in (MIB, 1000)] == [503, 200]
    holder.close()


def test_stored_items_are_weighed_like_a_body(shared, provider, tmp_path):
    provider.script("slow", Reply(HANG))
    gateway = shared(max_pending_bytes=1000, keepalive=0.01, stored_responses=str(tmp_path / "responses.db"))
    url, headers = gateway.url + "/v1/responses", {"x-api-key": TEAM}
    id = send(url, {"model": "m", "input": "x" * 2 * UNCOUNTED_BYTES}, headers=headers).json["id"]
    follow_up = {"model": "m", "input": "More", "previous_response_id": id}
    gateway.record()
    holder = send(url, follow_up | {"model": "slow", "stream": True}, headers=headers)
    tries = [(url, follow_up), (f"{url}/{id}/input_items", None), (f"{url}/{id}", None)]
    responses = [send(*each, headers=headers) for each in tries]
    assert [each.body and each.status for each in responses] == [503, 503, 200]
    holder.close()


LARGE = answers.Answer(("x" * 2 * MIB,))


@pytest.mark.parametrize("stream", [False, True])
def test_large_replies_take_turns(shared, provider, stream):
    whole = b"".join(answers.stream("openai", LARGE).whole) if stream else answers.body("openai", LARGE)
    provider.script("m", Reply(whole[:MIB], 0.1, whole[MIB:], **{} if stream else {"content_type": JSON}))
    url = shared(max_pending_bytes=1000).url
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: ask(url, "openai", key=TEAM, stream=stream).read(), range(4)))
    assert [len(each.text) for each in replies] == [2 * MIB] * 4


def test_a_large_reply_that_finds_no_room_is_refused(shared, provider, monkeypatch):
    monkeypatch.setattr(slots, "REPLY_WAIT", 0.05)
    whole, rest = answers.body("openai", LARGE), threading.Event()
    provider.script("m", Reply(whole[:MIB], rest, whole[MIB:], content_type=JSON))
    gateway = shared(max_pending_bytes=1000)
    with ThreadPoolExecutor(2) as pool:
        statuses = pool.map(lambda _: status(gateway, TEAM), range(2))
        assert "large answers" in gateway.record().error
        assert status(gateway, OTHER, model="small") == 200
        rest.set()
        assert sorted(statuses) == [200, 503]


def test_what_a_stream_has_passed_on_holds_no_room(shared, provider, monkeypatch):
    monkeypatch.setattr(slots, "REPLY_WAIT", 0.5)
    frames = answers.stream("openai", answers.Answer(("x" * MIB, "last")))
    provider.script("long", Reply(*frames.opening, *frames.output, HANG))
    url = shared(max_pending_bytes=1000).url
    streams = []
    for _ in range(3):
        streams.append(ask(url, "openai", "long", key=TEAM, stream=True))
        assert b"error" not in streams[-1].read_until(b"last")
    for each in streams:
        each.close()


def rest_of(client):
    """All that comes, and whether the connection then closed in good order."""
    received = b""
    try:
        while data := client.recv(1 << 16):
            received += data
    except ConnectionResetError:
        return received, False
    return received, True


@pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs POSIX")
@pytest.mark.parametrize("server", [SERVE, PLAIN], ids=["serve", "gunicorn"])
def test_an_answer_that_stops_early_never_ends_as_http_ends_a_whole_one(provider, serve, server):
    provider.script("chat", Reply(*answers.stream("openai").cut, HANG))
    provider.script("audio", Reply(b"\1" * 5000, HANG, content_type="audio/mpeg"))
    provider.script("cut", Reply(b"\1" * 5000, 0.1, DROP, content_type="audio/mpeg"))
    provider.script("whole", Reply(b"\1" * 5000, content_type="audio/mpeg"))
    tables = {"providers": {"p": provider.table("openai")}}
    gateway = serve(tables, arguments=server, env={"SSEPROXY_CONFIG": "sseproxy.toml"})

    def looks_whole(model, version):
        body = question("openai", model, stream=True) if model == "chat" else {"model": model, "input": "Hi"}
        path, data = route("openai") if model == "chat" else "/v1/audio/speech", json.dumps(body).encode()
        with connect(gateway.url) as client:
            client.sendall(
                head(f"Content-Length: {len(data)}", "Connection: close", path=path).replace(b"1.1", version) + data
            )
            assert b" 200 " in client.recv(20, socket.MSG_PEEK)
            if model in ("chat", "audio"):
                client.shutdown(socket.SHUT_WR)
            received, in_good_order = rest_of(client)
        return in_good_order if version == b"1.0" else received.endswith(b"\r\n0\r\n\r\n")

    for version in (b"1.0", b"1.1"):
        assert [model for model in ("chat", "audio", "cut", "whole") if looks_whole(model, version)] == ["whole"]


def test_a_translated_stream_keeps_the_room_for_its_large_events(shared, provider, monkeypatch):
    monkeypatch.setattr(slots, "REPLY_WAIT", 0.05)
    frames = answers.stream("anthropic", answers.Answer(("x" * 2 * MIB, "last")))
    provider.script("m", Reply(*frames.opening, *frames.output, HANG))
    url = shared("anthropic", max_pending_bytes=1000).url
    first = ask(url, "openai", key=TEAM, stream=True)
    first.read_until(b"last")
    assert b"large answers" in ask(url, "openai", key=TEAM, stream=True).body
    first.close()


@pytest.mark.parametrize(("field", "expected"), [("instructions", 503), ("input", 200)])
def test_what_an_answer_repeats_stays_counted_after_its_first_output(shared, provider, field, expected):
    provider.script("long", Reply(*answers.stream("openai").cut, HANG))
    gateway = shared(max_pending_bytes=1000)
    body = {"model": "long", "input": "Hi", "stream": True} | {field: "x" * 2 * UNCOUNTED_BYTES}
    holder = send(gateway.url + "/v1/responses", body, headers={"x-api-key": TEAM})
    holder.read_until(b"output_text.delta")
    assert status(gateway, OTHER, UNCOUNTED_BYTES + 2000) == expected
    holder.close()
