"""What crosses the gateway besides the answer: headers, encodings, cookies and redirects."""

import gzip
import json
import sys
import threading
from pathlib import Path

import pytest

from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key
from tests.support.provider import JSON, Provider, Reply, answering, refusal
from tests.support.questions import question, route
from tests.support.reader import assert_same

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

QUESTION = json.dumps(question("openai")).encode()


@pytest.mark.parametrize("status", [200, 404])
def test_a_gzip_reply_arrives_without_the_providers_encoding_or_length(provider, single, status):
    body = answers.body("openai") if status == 200 else answers.error_body("openai", 404)
    packed = gzip.compress(body)
    headers = {"content-encoding": "gzip", "content-length": str(len(packed))}
    provider.script("m", Reply(packed, status=status, content_type=JSON, headers=headers, chunked=False))
    response = ask(single().url, "openai")
    assert (response.status, response.body) == (status, body)
    assert (response.headers["content-encoding"], response.headers["content-length"]) == (None, str(len(body)))


def test_the_gateway_chooses_its_own_accept_encoding(provider, single):
    ask(single().url, "openai", headers={"accept-encoding": "br"}).read()
    assert provider.calls[0].headers["accept-encoding"] == "identity"


def test_a_gzip_event_arrives_before_the_next_is_sent(provider, single):
    frames, seen = answers.stream("anthropic"), threading.Event()
    provider.script("m", Reply(*frames.whole[:3], seen, *frames.whole[3:], gzip=True))
    response = ask(single("anthropic").url, "anthropic", stream=True)
    response.read_until(b"Hello")
    seen.set()
    assert response.body == b"".join(frames.whole)


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
def test_a_compressed_request_is_decoded(provider, single, encoding, pack):
    packed = pack(QUESTION[:20]) + pack(QUESTION[20:])
    response = send(single().url + route("openai"), packed, headers={"content-encoding": encoding}, format="openai")
    assert_same(response.read(), answers.TEXT)
    assert (provider.calls[0].json, provider.calls[0].headers["content-encoding"]) == (question("openai"), None)


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("br", QUESTION, 415),
        ("gzip", QUESTION, 400),
        ("zstd", QUESTION, 400),
        ("gzip", gzip.compress(QUESTION)[:-9], 400),
        ("zstd", zstd.compress(QUESTION)[:-9], 400),
    ],
    ids=["unknown", "not gzip", "not zstd", "cut gzip", "cut zstd"],
)
def test_an_encoding_that_cannot_be_undone_is_named_and_not_taken_for_bad_json(single, encoding, body, status):
    response = send(single().url + route("openai"), body, headers={"content-encoding": encoding})
    message = response.json["error"]["message"]
    assert response.status == status and encoding in message and "JSON" not in message


@pytest.mark.parametrize("format", ["anthropic", "openai", "responses", "gemini"])
def test_anthropics_headers_and_unknown_fields_reach_only_anthropic(provider, single, format):
    headers = {"anthropic-beta": "made-up-2030-01-01", "anthropic-version": "2030-01-01"}
    unknown = {"made_up": {"field": 1}} if format == "anthropic" else {}
    assert ask(single(format).url, "anthropic", headers=headers, **unknown).read().stop
    [call] = provider.calls
    assert {name: call.headers[name] for name in headers} == (headers if unknown else dict.fromkeys(headers))
    assert call.json.get("made_up") == unknown.get("made_up")


@pytest.mark.parametrize("stream", [True, False])
def test_a_final_429_keeps_its_retry_and_rate_limit_headers(provider, single, stream):
    headers = {"retry-after": "30", "anthropic-ratelimit-unified-status": "rejected"}
    provider.script("m", refusal("anthropic", 429, headers=headers))
    response = ask(single("anthropic").url, "anthropic", stream=stream)
    assert response.status == 429 and response.read().error
    assert {name: response.headers[name] for name in headers} == headers


def test_cookies_cross_in_neither_direction(provider, single):
    provider.script("m", answering(answers.TEXT, headers={"set-cookie": "session=first-caller"}))
    gateway = single()
    for _ in range(2):
        response = ask(gateway.url, "openai", headers={"cookie": "own=1"})
        assert response.read().stop and "set-cookie" not in response.headers
    assert [call.headers["cookie"] for call in provider.calls] == [None, None]


def test_netrc_does_not_replace_the_key(provider, single, monkeypatch, tmp_path):
    Path(tmp_path, "netrc").write_text("machine 127.0.0.1 login someone password something\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    ask(single().url, "openai").read()
    assert provider.calls[0].headers["authorization"] == f"Bearer {made_up_key('KEY_A')}"


def test_a_redirect_is_never_followed(provider, single):
    with Provider() as elsewhere:
        provider.script("m", Reply(status=307, headers={"location": elsewhere.url + "/v1/messages"}))
        response = ask(single("anthropic").url, "anthropic")
        assert response.status == 502 and "redirect" in response.read().error
        assert "location" not in response.headers and not elsewhere.calls


def test_a_history_keeps_its_bytes_when_only_the_model_changes(provider, chain):
    history = b'[ {"role":"user",  "content": "caf\\u00e9", "weight": 1.50} ]'
    assert send(chain().url + route("openai"), b'{"model": "m", "messages": %b}' % history).json["choices"]
    assert history in provider.calls[0].body and provider.calls[0].model == "first"
