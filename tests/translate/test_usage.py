"""Reported usage is the provider's, in the client's convention. A count may be an estimate."""

import pytest

from tests.support import answers
from tests.support.answers import Usage
from tests.support.questions import FORMATS, VARIANTS, family, route
from tests.translate.rig import (
    BASE_URL,
    STOP,
    asked,
    candidate,
    chunk,
    completion,
    having,
    message,
    others,
    send,
    through,
)
from tests.translate.transcripts import Called, File, Returned, System, User, declare, declared, heard, spell

CHAT = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 20}}
ANTHROPIC = {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20}


def test_cache_counts_are_parts_of_openais_prompt_and_add_up_to_anthropics():
    assert (
        ANTHROPIC.items()
        <= through("anthropic", "openai", reply=completion(content="Hi", usage=CHAT)).json["usage"].items()
    )
    assert CHAT.items() <= through("openai", "anthropic", reply=message(**ANTHROPIC)).json["usage"].items()


@pytest.mark.parametrize(
    ("start", "delta"),
    [
        ({"input_tokens": 3, "cache_read_input_tokens": 5}, {"cache_read_input_tokens": 5}),
        ({"input_tokens": 0}, {"input_tokens": 3, "cache_read_input_tokens": 5}),
        ({"input_tokens": 3, "cache_read_input_tokens": 5}, {"input_tokens": 0, "cache_read_input_tokens": None}),
    ],
    ids=["repeated", "late", "zeroed"],
)
@pytest.mark.parametrize("client", FORMATS)
def test_anthropics_counts_are_cumulative(client, start, delta):
    events = [
        {"type": "message_start", "message": message(stop_reason=None, **start)},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": delta | {"output_tokens": 9}},
    ]
    assert through(client, "anthropic", reply=events).result.usage == Usage(8, 9, cached=5)


@pytest.mark.parametrize("provider", FORMATS)
def test_usage_is_recorded_but_withheld_from_a_chat_client_that_did_not_ask(provider):
    trip = through("openai", provider, {"stream_options": None}, stream=True)
    assert provider != "openai" or trip.sent["stream_options"] == {"include_usage": True}
    assert trip.result.usage is None and all(event["choices"] for event in trip.events)
    assert (trip.record.tokens.input, trip.record.tokens.output) == (11, 7)


@pytest.mark.parametrize("client", ["openai", "responses"])
def test_geminis_thoughts_count_as_output(client):
    usage = {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 60,
        "candidatesTokenCount": 10,
        "thoughtsTokenCount": 40,
    }
    reply = candidate({"text": "Hi"}, usageMetadata=usage)
    assert through(client, "gemini", reply=reply).result.usage == Usage(100, 50, cached=60, reasoning=40)
    back = through("gemini", client, reply=answers.Answer(("Hi",), usage=Usage(100, 50, 60, 40)))
    assert back.json["usageMetadata"] == usage | {"totalTokenCount": 150}


def test_reasoning_that_is_counted_beside_the_completion_is_added_to_it():
    usage = {
        "prompt_tokens": 5,
        "completion_tokens": 2,
        "total_tokens": 37,
        "completion_tokens_details": {"reasoning_tokens": 30},
    }
    assert through("responses", "openai", reply=completion(content="Hi", usage=usage)).result.usage == Usage(
        5, 32, 0, 30
    )


@pytest.mark.parametrize("client", others("openai"))
def test_usage_that_the_provider_did_not_report_is_not_invented(client):
    trip = through(client, "openai", reply=[chunk(content="Hi"), STOP], stream=True)
    assert trip.result.usage == (Usage(0, 0) if client == "anthropic" else None)
    assert trip.record.tokens is None


COUNTING = ["anthropic", "responses", "gemini", *VARIANTS]
HISTORY = [System("Be brief."), User("Go.")]
TOOLS = {"weather": {"type": "object", "properties": {"city": {"type": "string"}}}}


def field(format):
    return "totalTokens" if family(format) == "gemini" else "input_tokens"


def count(client, provider, fields, status=200):
    paths = {"anthropic": "/v1/messages/count_tokens?beta=true", "responses": "/v1/responses/input_tokens"}
    path = paths.get(client) or route(client).replace("generateContent", "countTokens")
    body = asked(client, fields)
    body.pop("max_tokens", None)
    reply = {field(provider): 4242} if status == 200 else answers.error_body(provider, status)
    tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL}}}
    trip = send(tables, client, body, [(status, provider, reply)], path=path)
    assert (trip.record.operation, trip.record.tokens) == ("count", None)
    return trip


@pytest.mark.parametrize("provider", COUNTING)
@pytest.mark.parametrize("client", COUNTING)
def test_a_provider_with_a_counter_counts_system_text_messages_and_tools(client, provider):
    trip = count(client, provider, spell(client, HISTORY) | declare(client, TOOLS))
    assert trip.json[field(client)] == 4242 and "x-sseproxy-estimate" not in trip.headers
    assert trip.calls[0].url.endswith(("/count_tokens", "/input_tokens", ":countTokens"))
    assert not having(trip.sent, "max_tokens")
    wrapper = {"gemini": "generateContentRequest", "cloudcode": "request"}.get(provider)
    assert not wrapper or list(trip.sent) == [wrapper]
    body = trip.sent[wrapper] if wrapper else trip.sent
    assert (heard(family(provider), body), declared(provider, body)) == (HISTORY, TOOLS)


@pytest.mark.parametrize("client", COUNTING)
def test_an_estimate_grows_with_system_text_and_with_tools(client):
    whole = spell(client, HISTORY)
    trips = [
        count(client, "openai", each) for each in (spell(client, HISTORY[1:]), whole, whole | declare(client, TOOLS))
    ]
    bare, with_system, with_tools = (trip.json[field(client)] for trip in trips)
    assert 0 < bare < with_system < with_tools
    assert all(not trip.calls and trip.headers["x-sseproxy-estimate"] == "true" for trip in trips)


def test_an_estimate_reads_googles_wrapped_request():
    fields = spell("gemini", [System("word " * 800), User("Go.")])
    assert count("gemini", "openai", {"contents": None, "generateContentRequest": fields}).json == {"totalTokens": 1005}


LARGE = File("image/png", "QUJD" * 100_000)


@pytest.mark.parametrize(
    "last", [LARGE, Returned("a", "Here.", (LARGE,)), Returned("a", LARGE.url)], ids=["image", "result", "packed"]
)
def test_an_estimate_does_not_count_base64_as_text(last):
    fields = spell("anthropic", [User("Go."), Called("a", "look", {}), last])
    assert 1500 < count("anthropic", "openai", fields).json["input_tokens"] < 1600


@pytest.mark.parametrize("provider", ["anthropic", "gemini"])
def test_a_missing_counter_gives_an_estimate_and_another_failure_does_not(provider):
    assert count("anthropic", provider, {}, status=404).json == {"input_tokens": 7}
    assert count("anthropic", provider, {}, status=401).status == 401
