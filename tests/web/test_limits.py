"""Every stated limit: what is just within it passes, and what is past it is refused without being kept."""

import gzip
import json
import socket
import threading
import tracemalloc

import pytest

from tests.engine.test_headers import zstd
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import wait_for
from tests.support.provider import HANG, JSON, Reply, answering
from tests.support.questions import FORMATS, question, route
from tests.support.sockets import connect, head, response_on

LIMIT = 10_000
PACKERS = {"identity": bytes, "gzip": gzip.compress, "zstd": zstd.compress}


def padded(size):
    return json.dumps(question("openai")).encode().ljust(size)


def endless(piece):
    """Far more than any limit here, and then no end, so that only the limit can stop it."""
    return [piece] * (100 * LIMIT // len(piece)) + [HANG]


@pytest.mark.parametrize("encoding", PACKERS)
def test_max_request_bytes_counts_the_decoded_body(provider, single, encoding):
    url, headers = single(max_request_bytes=LIMIT).url + route("openai"), {"content-encoding": encoding}
    assert send(url, PACKERS[encoding](padded(LIMIT)), headers=headers).json["choices"]
    response = send(url, PACKERS[encoding](padded(LIMIT + 1)), headers=headers)
    assert response.status == 413 and "max_request_bytes" in response.json["error"]["message"]
    assert len(provider.calls) == 1


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_compression_bomb_is_not_unpacked(single, encoding):
    bomb = PACKERS[encoding](bytes(1 << 20)) * 500
    url = single(max_request_bytes=1 << 20).url + route("openai")
    tracemalloc.start()
    try:
        response = send(url, bomb, headers={"content-encoding": encoding})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status == 413 and response.body and peak < 50 << 20


def test_a_declared_length_past_the_limit_is_refused_before_the_upload(single):
    with connect(single(max_request_bytes=LIMIT).url) as client:
        client.sendall(head(f"Content-Length: {LIMIT + 1}"))
        assert response_on(client)[0] == 413


@pytest.mark.parametrize(("size", "status"), [(LIMIT, 200), (LIMIT + 1, 413)])
def test_a_chunked_body_is_refused_at_the_limit_and_not_truncated(single, size, status):
    with connect(single(max_request_bytes=LIMIT).url) as client:
        client.sendall(head("Transfer-Encoding: chunked") + b"%x\r\n%b\r\n0\r\n\r\n" % (size, padded(size)))
        assert response_on(client)[0] == status


def test_a_body_shorter_than_its_length_is_refused_though_its_json_is_whole(provider, single):
    with connect(single().url) as client:
        client.sendall(head("Content-Length: 1000") + padded(999))
        client.shutdown(socket.SHUT_WR)
        status, body = response_on(client)
    assert status == 400 and b"Content-Length" in body and not provider.calls


def test_an_upload_that_stalls_gets_a_408(single):
    with connect(single(send_timeout=0.2).url) as client:
        client.sendall(head("Content-Length: 1000") + b"{")
        assert response_on(client)[0] == 408


@pytest.mark.parametrize("upstream", FORMATS)
def test_a_request_may_be_nested_200_deep_and_endless_nesting_is_refused(single, upstream):
    url = single(upstream).url + route("anthropic")
    call = {"type": "tool_use", "id": "toolu_1", "name": "deep", "input": {"default": 0}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "Done."}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    body = json.dumps(question("anthropic") | {"messages": [{"role": "user", "content": "Hi"}, *turns]})

    def nested(depth):
        return send(url, body.replace('"default": 0', f'"default": {"[" * depth}{"]" * depth}').encode())

    assert nested(200).json["content"]
    for depth in (400, 700, 950, 3000):  # where exactly the limit lies depends on the interpreter
        assert (response := nested(depth)).status == 200 or "nested too deeply" in response.json["error"]["message"]
    assert (response := nested(1_000_000)).status == 400 and "nested too deeply" in response.json["error"]["message"]


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_an_endlessly_nested_event_ends_the_answer_in_an_error(provider, single, client):
    frames = answers.stream("openai")
    deep = b'data: {"choices": %b}\n\n' % (b"[" * 1_000_000 + b"]" * 1_000_000)
    provider.script("m", Reply(*frames.cut, deep, *frames.finish, *frames.terminator))
    result = ask(single().url, client, stream=True).read()
    assert result.text == answers.TEXT.text and "not in its format" in result.error


def test_an_event_of_max_event_bytes_passes_and_a_larger_one_ends_the_answer(provider, single):
    frames = answers.stream("openai", answers.Answer(("x" * LIMIT,)))
    provider.script("m", Reply(*frames.whole))
    [size] = map(len, frames.output)
    assert ask(single(max_event_bytes=size).url, "openai", stream=True).read().stop
    assert "max_event_bytes" in ask(single(max_event_bytes=size - 1).url, "openai", stream=True).read().error


@pytest.mark.parametrize(
    "reply",
    [
        Reply(*answers.stream("openai").cut, b"data: ", *endless(b"x" * 1000)),
        Reply(*answers.stream("openai").cut, *endless(b"data: x\n" * 100)),
        Reply(*answers.stream("openai").cut, b"data: ", *endless(b"x" * 100_000), gzip=True),
        Reply(b'{"id": "', *endless(b"x" * 1000), content_type=JSON),
        Reply(b'[{"id": "', *endless(b"x" * 1000), content_type=JSON),
        Reply(*endless(b" " * 1000)),
        Reply(*endless(answers.stream("openai").opening[0])),
    ],
    ids=["line", "event", "gzip", "JSON body", "array element", "white space", "held frames"],
)
def test_what_never_ends_is_given_up_at_max_event_bytes(provider, single, reply):
    provider.script("m", reply)
    assert "max_event_bytes" in ask(single(max_event_bytes=LIMIT).url, "openai", stream=True).read().error
    wait_for(lambda: provider.calls[0].hung_up_at, "the provider's connection to close")


def test_max_folded_bytes_bounds_what_is_rebuilt_but_not_what_passes_through(provider, single):
    provider.script("m", Reply(*answers.stream("openai", answers.Answer(("x" * 1000,) * 20)).whole))
    gateway = single(max_folded_bytes=LIMIT)
    folded = ask(gateway.url, "openai")
    assert folded.status == 502 and "max_folded_bytes" in folded.read().error
    assert "max_folded_bytes" in ask(gateway.url, "responses", stream=True).read().error
    assert ask(gateway.url, "openai", stream=True).read().text == "x" * 20_000


def test_an_endless_error_body_is_cut_short(provider, single):
    provider.script("m", Reply(*[b"x" * 100_000] * 100, HANG, status=500))
    response = ask(single().url, "openai")
    assert response.status == 500 and len(response.body) < 100_000


def test_endless_response_headers_are_given_up(provider, single):
    provider.script("m", Reply(HANG, headers={"x-padding": "x" * 100_000}))
    assert "valid HTTP" in ask(single().url, "openai").read().error


def test_one_stream_past_max_streams_gets_a_503_until_a_slot_is_free(provider, single):
    frames, go_on = answers.stream("openai"), threading.Event()
    provider.script("m", Reply(*frames.cut, go_on, *frames.finish, *frames.terminator), answering(answers.TEXT))
    gateway = single(max_streams=1)
    holder = ask(gateway.url, "openai", stream=True)
    refused = ask(gateway.url, "anthropic")
    assert (refused.status, refused.headers["retry-after"]) == (503, "1") and "max_streams" in refused.read().error
    go_on.set()
    assert holder.read().stop and gateway.record(2)
    assert ask(gateway.url, "anthropic").read().stop and len(provider.calls) == 2
