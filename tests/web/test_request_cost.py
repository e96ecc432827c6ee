"""What one request, and all large ones together, may cost."""

import gzip
import json
import threading
import tracemalloc

import pytest

from sseproxy.core.errors import CallerError
from sseproxy.core.jsontext import MAX_CONTAINERS, MAX_VALUES, check_size, dumps, raw_object
from sseproxy.engine.slots import UNCOUNTED_BYTES
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import wait_for
from tests.support.provider import Reply
from tests.support.questions import question, route


def array(item, count):
    return b"[" + b",".join([item] * count) + b"]"


@pytest.mark.parametrize(
    ("item", "most", "named"),
    [
        (b"{}", MAX_CONTAINERS - 1, "250,000 messages, parts"),
        (b"0", MAX_VALUES - 1, "1,000,000 JSON values"),
        (b'"\\\\"', MAX_VALUES - 1, "1,000,000 JSON values"),
        (b'"\\"[,"', MAX_VALUES - 1, "1,000,000 JSON values"),
    ],
)
def test_each_limit_is_exact(item, most, named):
    check_size(array(item, most))
    with pytest.raises(CallerError, match=named):
        check_size(array(item, most + 1))


@pytest.mark.parametrize("shift", range(8))
def test_what_is_inside_a_string_does_not_count(shift):
    check_size(b" " * shift + json.dumps('\\"[{,:' * 400_000).encode())


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("tail", ["", "\ud83d", float("nan")], ids=["plain", "half a pair", "NaN"])
def test_values_weigh_but_the_commas_and_colons_of_quoted_code_do_not(indent, tail):
    turns = [{"text": 'f(a, b="c\\", d): e\n' * 20}] * 500
    assert check_size(json.dumps([*turns, tail], indent=indent).encode()) == 1 + 3 * len(turns) + 1


def test_nested_lists_weigh_though_no_comma_is_in_them():
    assert check_size(array(b"[" * 50 + b"0" + b"]" * 50, 200)) == 1 + 51 * 200


def test_a_request_past_the_limits_is_refused_without_being_parsed(provider, single):
    url = single("anthropic").url + route("openai")
    body = b'{"model": "m", "messages": %b}' % array(b"[]", 3_000_000)
    packed = gzip.compress(body)
    tracemalloc.start()
    try:
        response = send(url, packed, headers={"content-encoding": "gzip"})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status == 413 and peak < 3 * len(body) and not provider.calls


@pytest.mark.parametrize("number", ["1e999", "-1e999", "NaN", "Infinity", "9" * 5000], ids=lambda text: text[:8])
@pytest.mark.parametrize("upstream", ["responses", "anthropic", "gemini"])
def test_a_number_that_translation_would_lose_is_refused(provider, single, upstream, number):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "number", "maximum": 12345}}}
    url = single(upstream).url + route("openai")
    for fields in ({"tools": [tool]}, {"temperature": 12345}, {"n": 12345}):
        response = send(url, json.dumps(question("openai") | fields).replace("12345", number).encode())
        assert response.status == 400 and "cannot be carried" in response.json["error"]["message"]
    assert not provider.calls


def test_passthrough_keeps_the_digits_of_a_number_that_it_does_not_read(provider, single):
    url = single().url + route("openai")
    assert send(url, b'{"model": "m", "messages": [], "x": 1e999}').status == 200
    assert b'"x":1e999' in provider.calls[0].body
    assert send(url, b'{"model": "m", "messages": [], "x": NaN}').status == 400


@pytest.mark.parametrize("text", ['{"a": 1e999}', ' {"a": [1, "\\ud83d"]} ', '{"a": "é"}'])
def test_an_object_in_a_string_is_carried_unparsed(text):
    assert dumps([raw_object(text)]) == f"[{text.strip()}]".encode()


@pytest.mark.parametrize("text", ["", "[]", "{", '{"a": 1} 2', '{"a":' * 5000])
def test_any_other_string_is_no_object(text):
    assert raw_object(text) is None


def test_large_requests_share_one_allowance_until_their_first_output(provider, single):
    frames, output, end = answers.stream("openai"), threading.Event(), threading.Event()
    provider.script("slow", Reply(*frames.opening, output, *frames.output, end, *frames.finish, *frames.terminator))
    url = single(max_pending_bytes=1000, keepalive=0.01).url
    large = "x" * (UNCOUNTED_BYTES + 2000)

    def ask_large(model, stream=False):
        return send(url + route("openai"), json.dumps(question("openai", model, prompt=large, stream=stream)).encode())

    holder = ask_large("slow", stream=True)
    refused = ask_large("m")
    assert (holder.status, refused.status, refused.headers["retry-after"]) == (200, 503, "1")
    dense = json.dumps(question("openai") | {"x": [0] * 50_000}).encode()
    assert len(dense) < UNCOUNTED_BYTES and send(url + route("openai"), dense).status == 503
    assert "max_pending_bytes" in refused.json["error"]["message"] and ask(url, "openai").read().stop
    output.set()
    wait_for(lambda: ask_large("m").status == 200, "the allowance to be free")
    end.set()
    assert b"[DONE]" in holder.body
