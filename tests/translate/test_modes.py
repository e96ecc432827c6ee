"""The client alone decides between a stream and JSON; the gateway folds or unfolds to match."""

from dataclasses import replace

import pytest

from tests.support import answers
from tests.support.questions import FORMATS, PAIRS
from tests.support.reader import assert_same
from tests.translate.rig import (
    BASE_URL,
    CROSS,
    STOP,
    asked,
    candidate,
    chunk,
    having,
    message,
    others,
    response,
    send,
    through,
)

RICH = replace(answers.CALLS, reasoning="Hm.")


@pytest.mark.parametrize("fields", [{}, {"stream": False}])
@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_an_accept_header_does_not_make_a_stream(client, provider, fields):
    tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL}}}
    trip = send(tables, client, asked(client, fields), [(200, provider, RICH)], headers={"accept": "text/event-stream"})
    assert trip.headers["content-type"] == "application/json"
    assert not trip.sent.keys() & {"stream", "stream_options"} and "stream" not in trip.calls[0].url
    assert_same(trip.result, RICH)


@pytest.mark.parametrize("forced", [True, False], ids=["force_stream", "unasked"])
@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_a_stream_is_folded_for_a_json_client(client, provider, forced):
    trip = through(client, provider, reply=answers.stream(provider, RICH).whole, force_stream=forced)
    assert bool(trip.sent.get("stream") or "alt=sse" in trip.calls[0].url) == forced
    assert trip.headers["content-type"] == "application/json"
    assert_same(trip.result, RICH)
    assert trip.record.repairs == ([] if forced else ["stream_instead_of_json"])


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_a_json_body_is_unfolded_for_a_streaming_client(client, provider):
    trip = through(client, provider, reply=answers.body(provider, RICH), stream=True)
    assert trip.headers["content-type"].startswith("text/event-stream")
    assert_same(trip.result, RICH)


@pytest.mark.parametrize(
    "reply", [b"<html><h1>Bad gateway</h1></html>", answers.error_body("openai", 500, "Bad gateway")]
)
@pytest.mark.parametrize("client", FORMATS)
def test_an_error_or_a_web_page_is_not_unfolded(client, reply):
    trip = through(client, "openai", reply=reply, stream=True)
    assert trip.status >= 500 and "Bad gateway" in trip.result.error


@pytest.mark.parametrize("items_done", [True, False])
@pytest.mark.parametrize("client", FORMATS)
def test_an_empty_final_output_is_built_from_the_earlier_events(client, items_done):
    frames = [frame for frame in answers.stream("responses", RICH).cut if items_done or b"item.done" not in frame]
    reply = [*frames, {"type": "response.completed", "response": response()}]
    assert_same(through(client, "responses", reply=reply, force_stream=True).result, RICH, usage=False)


def test_several_choices_are_refused_before_a_provider_that_only_streams():
    through("openai", "openai", {"n": 2}, force_stream=True).assert_refused("n")
    trip = through("gemini", "gemini", {"generationConfig": {"candidateCount": 2}}, force_stream=True)
    assert (trip.status, trip.calls) == (400, [])


def test_several_choices_that_were_streamed_unasked_are_not_mixed_into_one():
    events = [{"choices": [{"index": n, "delta": {"content": "Hi"}, "finish_reason": "stop"}]} for n in (0, 1)]
    trip = through("openai", "openai", {"n": 2}, events)
    assert trip.status == 502 and "several choices" in trip.result.error


def test_folding_keeps_what_only_chat_completions_knows():
    events = [
        chunk(content=text, audio={"id": "a", "transcript": text}) | {"system_fingerprint": "fp"} for text in "abc"
    ]
    for event, text in zip(events, "abc", strict=True):
        event["choices"][0]["logprobs"] = {"content": [{"token": text}]}
    folded = through("openai", "openai", reply=[*events, STOP]).json
    [choice] = folded["choices"]
    assert (folded["system_fingerprint"], having(choice["logprobs"], "token")) == ("fp", list("abc"))
    assert choice["message"]["audio"] == {"id": "a", "transcript": "abc"}


def own_reply(format):
    if format == "anthropic":
        return message(
            {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
            {"type": "redacted_thinking", "data": "opaque"},
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
            {"type": "text", "text": "Cold.", "citations": [{"type": "web_search_result_location"}]},
            stop_reason="pause_turn",
        )
    if format == "responses":
        text = {"type": "output_text", "text": "Cold.", "annotations": [{"type": "url_citation"}]}
        said = {"type": "message", "id": "msg", "role": "assistant", "content": [text, text]}
        return response({"type": "web_search_call", "id": "ws"}, said, service_tier="flex")
    reply = candidate(
        {"executableCode": {"code": "1"}}, {"text": "Cold.", "thoughtSignature": "c2ln"}, createTime="now"
    )
    reply["candidates"][0] |= {"index": 0, "groundingMetadata": {"webSearchQueries": ["Oslo"]}}
    return reply


@pytest.mark.parametrize("format", others("openai"))
def test_unfolding_and_folding_again_keeps_what_only_the_format_knows(format):
    reply = own_reply(format)
    unfolded = through(format, format, reply=reply, stream=True).body
    folded = through(format, format, reply=unfolded).json
    for counts in ("cache_creation_input_tokens", "cache_read_input_tokens") if format == "anthropic" else ():
        assert folded["usage"].pop(counts) == 0  # every message_start that the gateway writes has them
    if format == "anthropic":
        folded["usage"] = {name: value for name, value in folded["usage"].items() if value is not None}
    assert {name: folded[name] for name in reply} == reply


def test_anthropics_streamed_server_calls_and_citations_are_folded():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    blocks = [
        (search, [{"type": "input_json_delta", "partial_json": half} for half in ('{"query"', ':"Oslo"}')]),
        (
            {"type": "text", "text": ""},
            [{"type": "citations_delta", "citation": {"url": "u"}}, {"type": "text_delta", "text": "Cold."}],
        ),
    ]
    events = [{"type": "message_start", "message": message(stop_reason=None)}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    assert through("anthropic", "anthropic", reply=[*events, {"type": "message_stop"}]).json["content"] == [
        search | {"input": {"query": "Oslo"}},
        {"type": "text", "text": "Cold.", "citations": [{"url": "u"}]},
    ]
