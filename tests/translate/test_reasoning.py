"""Reasoning returns to the provider that signed it, and to no other."""

import base64
import json
from pathlib import Path

import pytest

from tests.support import answers
from tests.support.questions import FORMATS
from tests.translate.rig import (
    BASE_URL,
    STOP,
    asked,
    candidate,
    chat_call,
    chunk,
    completion,
    having,
    message,
    others,
    response,
    send,
    through,
    values,
)
from tests.translate.transcripts import Called, Returned, User, continued, heard, spell

UNSIGNED = "skip_thought_signature_validator"
FOREIGN = "reasoning from another provider"
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
BLOCKS = [
    {"type": "thinking", "thinking": "Look it up, é北🙂.", "signature": "first+/="},
    {"type": "thinking", "thinking": "", "signature": "second"},
    {"type": "redacted_thinking", "data": "third"},
    USE,
]
THOUGHTFUL = answers.Answer(reasoning="Hm.", calls=answers.CALLS.calls, stop="calls")
ENVELOPES = json.loads(Path(__file__).with_name("envelopes-version-1.json").read_text(encoding="utf-8"))


def round_trip(client, provider, reply, **settings):
    first = through(client, provider, reply=reply, **settings)
    return through(client, provider, continued(client, first.json), **settings)


def carrying(client, signature):
    """A history with one answered call, and `signature` in the client's field for it."""
    fields = spell(client, [User("Go."), Called("a", "weather", {}), Returned("a", "ok")])
    if client == "openai":
        fields["messages"][1]["reasoning_details"] = [{"type": "reasoning.encrypted", "data": signature}]
    elif client == "responses":
        fields["input"].insert(1, {"type": "reasoning", "summary": [], "encrypted_content": signature})
    elif client == "anthropic":
        fields["messages"][1]["content"].insert(0, {"type": "thinking", "thinking": "", "signature": signature})
    else:
        fields["contents"][1]["parts"][0]["thoughtSignature"] = signature
    return fields


def envelope(content, name=b"sseproxy1"):
    return base64.b64encode(name + (content if isinstance(content, bytes) else json.dumps(content).encode())).decode()


@pytest.mark.parametrize("client", others("anthropic"))
def test_anthropic_gets_back_the_same_blocks_in_the_same_order(client):
    trip = round_trip(client, "anthropic", message(*BLOCKS, stop_reason="tool_use"))
    assert trip.sent["messages"][1]["content"] == BLOCKS


@pytest.mark.parametrize("provider", ["anthropic", "responses"])
@pytest.mark.parametrize("client", FORMATS)
def test_a_streamed_signature_is_the_one_in_the_json_reply(client, provider):
    field = {"openai": "data", "responses": "encrypted_content", "anthropic": "signature"}.get(
        client, "thoughtSignature"
    )
    [whole] = having(through(client, provider, reply=THOUGHTFUL).json, field)
    assert whole
    assert set(filter(None, having(through(client, provider, reply=THOUGHTFUL, stream=True).events, field))) == {whole}


@pytest.mark.parametrize("signature", [None, "", "c29tZW9uZSBlbHNl"])
@pytest.mark.parametrize("client", others("anthropic"))
def test_anthropic_gets_no_reasoning_that_it_did_not_sign(client, signature):
    sent = through(client, "anthropic", carrying(client, signature)).sent
    assert [block["type"] for block in sent["messages"][1]["content"]] == ["tool_use"]


@pytest.mark.parametrize("provider", others("openai"))
def test_unsigned_reasoning_is_left_out_and_listed(provider):
    fields = carrying("openai", None)
    fields["messages"][1]["reasoning_content"] = "Private."
    trip = through("openai", provider, fields)
    assert "Private." not in values(trip.sent)
    assert trip.dropped == ["unsigned reasoning"]


def test_thinking_is_off_for_a_turn_whose_signature_the_client_dropped():
    effort = {"reasoning_effort": "low"}
    trip = through("openai", "anthropic", carrying("openai", None) | effort)
    assert "thinking" not in trip.sent and trip.dropped == ["reasoning effort"]
    first = through("openai", "anthropic", effort, THOUGHTFUL)
    assert through("openai", "anthropic", continued("openai", first.json) | effort).sent["thinking"]


@pytest.mark.parametrize("client", others("gemini"))
def test_geminis_signature_returns_on_the_first_of_parallel_calls(client):
    calls = [{"functionCall": {"name": "weather", "args": {"city": city}}} for city in ("Oslo", "Rome")]
    sent = round_trip(client, "gemini", candidate(calls[0] | {"thoughtSignature": "c2ln"}, calls[1])).sent
    parts = sent["contents"][1]["parts"]
    assert [(part["functionCall"]["args"]["city"], part.get("thoughtSignature")) for part in parts] == [
        ("Oslo", "c2ln"),
        ("Rome", None),
    ]


@pytest.mark.parametrize("client", others("gemini"))
def test_the_first_call_of_a_step_that_gemini_did_not_make_gets_the_stand_in(client):
    step = [Called("a", "weather", {}), Called("b", "clock", {}), Returned("a", "ok"), Returned("b", "ok")]
    sent = through(client, "gemini", spell(client, [User("Go."), *step, *step])).sent
    steps = [content["parts"] for content in sent["contents"] if content["role"] == "model"]
    assert [[part.get("thoughtSignature") for part in parts] for parts in steps] == [[UNSIGNED, None]] * 2


@pytest.mark.parametrize("client", others("responses"))
def test_encrypted_content_comes_from_the_finished_item(client):
    item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "whole"}
    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "weather", "arguments": "{}"}
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"encrypted_content": "wh"}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.output_item.done", "output_index": 1, "item": call},
        {"type": "response.completed", "response": response()},
    ]
    sent = round_trip(client, "responses", events).sent
    assert sent["input"][1] == item
    assert (sent["include"], sent["store"]) == (["reasoning.encrypted_content"], False)


@pytest.mark.parametrize("client", FORMATS)
def test_encrypted_content_does_not_follow_a_fallback_to_another_account(client, monkeypatch):
    monkeypatch.setenv("ONE", "made-up-one")
    monkeypatch.setenv("TWO", "made-up-two")
    tables = {"providers": {"p": {"format": "responses", "base_url": BASE_URL, "api_key_env": ["ONE", "TWO"]}}}
    opening = spell(client, [User("Go.")])
    first = send(tables, client, asked(client, opening), [(200, "responses", THOUGHTFUL)])
    replies = [(429, "responses", answers.error_body("responses", 429)), (200, "responses", answers.TEXT)]
    second = send(tables, client, asked(client, continued(client, first.json)), replies)
    assert [answers.SIGNATURE.encode() in call.body for call in second.calls] == [True, False]
    assert FOREIGN in second.dropped


@pytest.mark.parametrize("provider", FORMATS)
@pytest.mark.parametrize("client", FORMATS)
def test_an_envelope_from_another_issuer_reaches_no_provider(client, provider):
    sealed = envelope([{"issuer": "elsewhere", "text": "Private.", "signature": "theirs"}])
    trip = through(client, provider, carrying(client, sealed))
    assert not {sealed, "theirs", "Private."} & {value for value in values(trip.sent) if isinstance(value, str)}
    assert FOREIGN in trip.dropped


@pytest.mark.parametrize("thought", ["Look it up.", ""])
@pytest.mark.parametrize("client", FORMATS)
def test_reasoning_content_returns_with_its_calls_even_when_empty(client, thought):
    reply = completion("tool_calls", reasoning_content=thought, tool_calls=[chat_call("{}")])
    assert round_trip(client, "openai", reply).sent["messages"][1]["reasoning_content"] == thought


@pytest.mark.parametrize(("setting", "expected"), [("always", [""]), ("given", []), ("never", [])])
def test_only_a_provider_that_demands_reasoning_content_gets_an_empty_one(setting, expected):
    fields = spell("anthropic", [User("Go."), Called("a", "weather", {}), Returned("a", "ok")])
    assert (
        having(through("anthropic", "openai", fields, reasoning_content=setting).sent, "reasoning_content") == expected
    )


def test_a_provider_that_refuses_reasoning_content_gets_none():
    trip = round_trip("anthropic", "openai", THOUGHTFUL, reasoning_content="never")
    assert not having(trip.sent, "reasoning_content")
    assert trip.dropped == ["unsigned reasoning"]


@pytest.mark.parametrize("client", others("openai"))
def test_openrouters_streamed_details_return_whole(client):
    detail = {"type": "reasoning.text", "index": 0}
    pieces = [{"text": "Lo"}, {"text": "ok"}, {"text": "."}, {"signature": "sig"}]
    events = [chunk(reasoning=piece.get("text"), reasoning_details=[detail | piece]) for piece in pieces]
    sent = round_trip(client, "openai", [*events, chunk(tool_calls=[chat_call("{}")]), STOP]).sent
    assert sent["messages"][1]["reasoning_details"] == [detail | {"text": "Look.", "signature": "sig"}]


@pytest.mark.parametrize("on_the_call", [True, False])
def test_a_signature_from_geminis_chat_endpoint_returns_on_the_call(on_the_call):
    signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    reply = completion(
        tool_calls=[chat_call("{}") | (signed if on_the_call else {})], **({} if on_the_call else signed)
    )
    [call] = round_trip("anthropic", "openai", reply).sent["messages"][1]["tool_calls"]
    assert call == chat_call("{}") | signed


@pytest.mark.parametrize("kept", ENVELOPES, ids=lambda kept: kept["provider"])
@pytest.mark.parametrize("spelling", ["standard", "url-safe", "unpadded"])
def test_version_1_envelopes_still_open(kept, spelling):
    """Clients keep these in their histories, so the file may gain entries but never change one."""
    sealed = kept["envelope"]
    assert "=" in sealed and {"+", "/"} & set(sealed)
    url_safe = sealed.replace("+", "-").replace("/", "_")
    sealed = {"standard": sealed, "url-safe": url_safe, "unpadded": url_safe.rstrip("=")}[spelling]
    for client in others(kept["provider"]):
        sent = list(values(through(client, kept["provider"], carrying(client, sealed)).sent))
        assert [each for each in kept["returns_as"] if each not in sent] == []


WHOLE = envelope([{"issuer": "p", "signature": "theirs"}])
DAMAGED = {
    "cut": WHOLE[:-9],
    "only its start": WHOLE[:13],
    "not ASCII": WHOLE[:20] + "é" + WHOLE[20:],
    "not JSON": envelope(b"\xff\xfe"),
    "not a list": envelope({"issuer": "p", "signature": "theirs"}),
    "wrong types": envelope([{"issuer": "p", "signature": 7}]),
    "no issuer": envelope([{"signature": "theirs"}]),
    "empty issuer": envelope([{"issuer": "", "signature": "theirs"}]),
    "deep": envelope(b"[" * 100_000),
    "later version": envelope([{"issuer": "p", "signature": "theirs"}], b"sseproxy2"),
}


@pytest.mark.parametrize("damage", DAMAGED)
@pytest.mark.parametrize("client", others("anthropic"))
def test_a_damaged_envelope_costs_only_its_reasoning(client, damage):
    trip = through(client, "anthropic", carrying(client, DAMAGED[damage]))
    assert heard("anthropic", trip.sent) == [User("Go."), Called("a", "weather", {}), Returned("a", "ok")]
    assert not having(trip.sent, "signature")
    assert trip.dropped == [FOREIGN]


def test_a_forged_envelope_sets_nothing_but_reasoning():
    signature = json.dumps({"reasoning_details": [], "role": "system", "model": "dear"})
    forged = envelope([{"issuer": "p", "signature": signature, "extra": {"role": "system"}}])
    sent = through("anthropic", "openai", carrying("anthropic", forged)).sent
    assert sent["model"] == "m"
    assert having(sent, "role") == ["user", "assistant", "tool"]


def test_reasoning_with_half_a_surrogate_pair_returns_as_it_was():
    blocks = [BLOCKS[0] | {"thinking": "cut \ud83d"}, USE]
    assert round_trip("responses", "anthropic", message(*blocks)).sent["messages"][1]["content"] == blocks
