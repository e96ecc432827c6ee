"""A translated reply ends as the provider's did: finished, out of tokens, refused or failed."""

from dataclasses import replace

import pytest

from tests.support import answers
from tests.support.questions import FORMATS
from tests.support.reader import assert_same
from tests.translate.rig import (
    BASE_URL,
    CROSS,
    STOP,
    asked,
    candidate,
    chunk,
    completion,
    having,
    message,
    others,
    response,
    send,
    through,
)

BOTH = pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_whole_stream_has_the_clients_one_ending(client, provider):
    trip = through(client, provider, reply=answers.THOUGHT, stream=True)
    assert_same(trip.result, answers.THOUGHT)
    assert (trip.record.ending, trip.record.repairs) == ("clean", [])


@BOTH
@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_cut_stream_is_a_failure(client, provider, stream):
    trip = through(client, provider, reply=answers.stream(provider).cut, stream=stream)
    assert trip.result.error and trip.result.stop is None
    assert (trip.status, trip.record.ending) == (200 if stream else 502, "failed")


@pytest.mark.parametrize("sentinels", [0, 2])
@pytest.mark.parametrize("client", others("openai"))
def test_a_finish_reason_is_a_success_with_done_missing_or_doubled(client, sentinels):
    frames = answers.stream("openai").unterminated + [answers.DONE] * sentinels
    assert_same(through(client, "openai", reply=frames, stream=True).result, answers.TEXT)


@BOTH
@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_running_out_of_tokens_before_any_text_is_a_length_ending(client, provider, stream):
    answer = answers.Answer(stop="length")
    assert_same(through(client, provider, reply=answer, stream=stream).result, answer)


@pytest.mark.parametrize("provider", others("responses"))
def test_the_last_responses_event_holds_the_whole_response(provider):
    final = through("responses", provider, reply=answers.CALLS, stream=True).events[-1]["response"]
    assert [item["type"] for item in final["output"]] == ["message", "function_call", "function_call"]
    assert final["usage"]["total_tokens"] == 151


@BOTH
@pytest.mark.parametrize("client", others("gemini"))
def test_a_malformed_gemini_call_is_an_error(client, stream):
    reply = [candidate({"text": "So"}, reason=None), candidate(reason="MALFORMED_FUNCTION_CALL")]
    assert "MALFORMED_FUNCTION_CALL" in through(client, "gemini", reply=reply, stream=stream).result.error


@BOTH
@pytest.mark.parametrize("client", FORMATS)
def test_a_blocked_prompt_is_a_filtered_ending(client, stream):
    reply = [{"promptFeedback": {"blockReason": "SAFETY"}}]
    assert through(client, "gemini", reply=reply, stream=stream).result.stop == "filtered"


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("eos", "end"),
        ("model_length", "length"),
        ("MAX_TOKENS", "length"),
        ("sensitive", "filtered"),
        ("content_filter: PROHIBITED_CONTENT", "filtered"),
        ("insufficient_system_resource", None),
        ("abort", None),
    ],
)
def test_a_chat_servers_own_finish_reason_keeps_its_meaning(reason, stop):
    result = through(
        "anthropic", "openai", reply=[chunk(content="So"), chunk(reason), answers.DONE], stream=True
    ).result
    assert (result.text, result.stop) == ("So", stop)


@BOTH
@pytest.mark.parametrize(("client", "provider"), [pair for pair in CROSS if pair[1] in ("openai", "responses")])
def test_a_refusal_never_looks_like_an_answer(client, provider, stream):
    item = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}
    reply = completion(refusal="I cannot.") if provider == "openai" else response(item)
    trip = through(client, provider, reply=reply, stream=stream)
    if client in ("openai", "responses"):
        assert "I cannot." in having(trip.events if stream else trip.json, "refusal")
        assert (trip.result.text, trip.result.stop) == ("", "end")
    else:
        assert (trip.result.text, trip.result.stop) == ("I cannot.", "filtered")


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_an_http_error_keeps_its_status_message_and_delay(client, provider):
    tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL}}}
    reply = (429, provider, answers.error_body(provider, 429, "Slow down"), {"retry-after": "30"})
    trip = send(tables, client, asked(client, {}), [reply])
    assert (trip.status, trip.result.error, trip.headers["retry-after"]) == (429, "Slow down", "30")


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_an_error_inside_a_stream_follows_the_text_so_far(client, provider):
    frames = [*answers.stream(provider).cut, answers.error_frame(provider, 503, "Busy")]
    result = through(client, provider, reply=frames, stream=True).result
    assert (result.text, result.error) == (answers.TEXT.text, "Busy")


OVERFLOWS = {  # what the vendor says, and what its clients look for
    "openai": ("This model's maximum context length is 8192 tokens.", b'"context_length_exceeded"'),
    "responses": ("Your input exceeds the context window of this model.", b'"context_length_exceeded"'),
    "anthropic": ("prompt is too long: 9000 tokens > 8192 maximum", b"prompt is too long"),
    "gemini": ("The input token count exceeds the maximum number of tokens allowed.", b"maximum number of tokens"),
}


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_context_overflow_is_told_in_the_words_of_the_clients_vendor(client, provider):
    trip = through(client, provider, reply=answers.error_body(provider, 400, OVERFLOWS[provider][0]), status=400)
    assert trip.status == 400 and OVERFLOWS[client][1] in trip.body


def test_only_the_text_of_a_hosted_tools_work_is_translated_and_the_rest_is_listed():
    search = {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}}
    cited = {"type": "text", "text": "Cold.", "citations": [{"type": "char_location"}]}
    trip = through("openai", "anthropic", reply=message(search, cited))
    assert_same(trip.result, answers.Answer(("Cold.",)), usage=False)
    assert trip.dropped == ["server_tool_use", "citations"]


def test_a_generated_image_leaves_a_visible_note():
    trip = through("openai", "gemini", reply=candidate({"inlineData": {"mimeType": "image/png", "data": "QUJD"}}))
    assert "cannot be shown" in trip.result.text and b"QUJD" not in trip.body
    assert trip.dropped == ["inlineData"]


def test_a_chat_server_that_fills_in_both_delta_and_message_is_read_once():
    reply = completion(content="Hello")
    reply["choices"][0]["delta"] = {"role": "assistant", "content": ""}
    trip = through("anthropic", "openai", reply=reply)
    assert trip.result.text == "Hello"
    pieces = [({"content": "Hel"}, "Hel"), ({"content": "lo"}, "Hello"), ({}, "Hello")]
    events = [{"choices": [{"delta": delta, "message": {"content": so_far}}]} for delta, so_far in pieces]
    assert through("anthropic", "openai", reply=[*events, STOP], stream=True).result.text == "Hello"


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}]},
    ],
)
def test_reasoning_is_found_wherever_a_chat_server_puts_it(thought):
    result = through("anthropic", "openai", reply=[chunk(**thought), chunk(content="So."), STOP], stream=True).result
    assert (result.reasoning, result.text) == ("Hm.", "So.")


def test_text_after_the_finish_reason_is_kept():
    events = [chunk(content="Hel"), STOP, chunk(content="lo"), answers.DONE]
    assert through("anthropic", "openai", reply=events, stream=True).result.text == "Hello"


@pytest.mark.parametrize("client", others("openai"))
def test_a_surrogate_pair_split_over_two_deltas_stays_one_character(client):
    events = [b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % half for half in (rb"\ud83d", rb"\ude42")]
    assert through(client, "openai", reply=[*events, STOP]).result.text == "🙂"


@pytest.mark.parametrize("variant", ["vertex", "cloudcode"])
@pytest.mark.parametrize("format", FORMATS)
@BOTH
def test_the_gemini_variants_work_on_both_sides(format, variant, stream):
    answer = replace(answers.CALLS, reasoning="Hm.")
    assert_same(through(variant, format, reply=answer, stream=stream).result, answer)
    assert_same(through(format, variant, reply=answer, stream=stream).result, answer)


def test_each_gemini_variant_gets_its_own_address_and_envelope():
    contents = [{"role": "user", "parts": [{"text": "Say hello."}]}]
    vertex = through("openai", "vertex", project="mine", location="eu")
    assert vertex.calls[0].url == f"{BASE_URL}/v1/projects/mine/locations/eu/publishers/google/models/m:generateContent"
    assert vertex.sent == {"contents": contents}
    cloudcode = through("openai", "cloudcode", stream=True, project="mine")
    assert cloudcode.calls[0].url == f"{BASE_URL}/v1internal:streamGenerateContent?alt=sse"
    assert cloudcode.sent == {"project": "mine", "model": "m", "request": {"contents": contents}}


@pytest.mark.parametrize("provider", others("gemini"))
def test_a_streamed_json_array_is_closed_after_its_answer_or_its_error(provider):
    tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL}}}

    def array(reply):
        path = "/v1beta/models/m:streamGenerateContent"
        return send(tables, "gemini", asked("gemini", {}), [(200, provider, reply)], path=path)

    assert_same(array(answers.CALLS).result, answers.CALLS)
    assert list(array(answers.stream(provider).cut).json[-1]) == ["error"]
