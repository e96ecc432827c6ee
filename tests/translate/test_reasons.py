"""A stop reason gives a success only if it is known to mean one, and a broken call is never clean."""

import json
from itertools import pairwise
from typing import get_args

import pytest
from anthropic.types import StopReason
from anthropic.types.beta import BetaStopReason
from botocore.loaders import Loader
from google.genai.types import FinishReason
from hypothesis import example, given, settings
from hypothesis import strategies as st
from openai.types.chat import chat_completion, chat_completion_chunk
from openai.types.responses.response import IncompleteDetails

from sseproxy.core.jsontext import as_object
from sseproxy.formats import outcome, sequencer
from sseproxy.formats.interfaces import Signal
from sseproxy.formats.openai import decode
from sseproxy.formats.registry import FORMATS
from tests.support import answers
from tests.translate.rig import STOP, candidate, chat_call, chunk, completion, message, others, response, through

BOTH = pytest.mark.parametrize("stream", [False, True], ids=["json", "stream"])


def literals(annotation):
    return {annotation} if isinstance(annotation, str) else set().union(*map(literals, get_args(annotation)))


def bedrocks_reasons():
    return Loader().load_service_model("bedrock-runtime", "service-2")["shapes"]["StopReason"]["enum"]


def chats_reasons():
    choices = (chat_completion.Choice, chat_completion_chunk.Choice)
    return set().union(*(literals(choice.model_fields["finish_reason"].annotation) for choice in choices))


@pytest.mark.parametrize(
    ("table", "listed"),
    [
        ("ANTHROPIC", lambda: literals(StopReason) | literals(BetaStopReason)),
        ("GEMINI", lambda: {each.value for each in FinishReason} - {"FINISH_REASON_UNSPECIFIED"}),
        ("BEDROCK", bedrocks_reasons),
        ("CHAT", chats_reasons),
        ("INCOMPLETE", lambda: literals(IncompleteDetails.model_fields["reason"].annotation)),
    ],
)
def test_every_reason_in_the_installed_sdks_is_known(table, listed):
    assert len(listed()) >= 2
    assert [reason for reason in listed() if not outcome.meaning(getattr(outcome, table), reason)] == []


def stopping(provider, reason):
    """The same short answer, as a body and as a stream."""
    if provider == "gemini":
        return candidate({"text": "So"}, reason=reason), [candidate({"text": "So"}, reason=reason)]
    if provider == "openai":
        return completion(reason, content="So"), [chunk(content="So"), chunk(reason), answers.DONE]
    frames = answers.stream(provider, answers.Answer(("So",))).whole
    body = message({"type": "text", "text": "So"}, stop_reason=reason)
    return body, [frame.replace(b"end_turn", reason.encode()) for frame in frames]


SOUND = [
    ("anthropic", "pause_turn", "length"),
    ("anthropic", "compaction", "length"),
    ("gemini", "CONTINUATION", "length"),
    ("gemini", "ESCALATION", "filtered"),
    ("gemini", "PUP_LIMITED_DISABLED", "filtered"),
    ("openai", "pause_turn", "length"),
    ("openai", "guardrail_intervened", "filtered"),
]
BROKEN = [
    ("anthropic", "server_timeout"),
    ("anthropic", "schema_enforcement_failed"),
    ("anthropic", "not_yet_invented"),
    ("gemini", "OTHER"),
    ("gemini", "NO_IMAGE"),
    ("gemini", "NOT_YET_INVENTED"),
    ("openai", "network_error"),
    ("openai", "MALFORMED_FUNCTION_CALL"),
]


@BOTH
@pytest.mark.parametrize(("provider", "reason", "stop"), SOUND)
def test_a_pause_is_a_length_ending_and_a_block_a_filtered_one(provider, reason, stop, stream):
    trip = through("responses", provider, reply=stopping(provider, reason)[stream], stream=stream)
    assert (trip.result.text, trip.result.stop, trip.record.ending) == ("So", stop, "clean")


@BOTH
@pytest.mark.parametrize(("provider", "reason"), BROKEN)
def test_a_breakdown_is_an_error_that_names_it(provider, reason, stream):
    for client in others(provider):
        assert reason in through(client, provider, reply=stopping(provider, reason)[stream], stream=stream).result.error


@BOTH
@pytest.mark.parametrize("streamed", [False, True], ids=["from json", "from a stream"])
@pytest.mark.parametrize(("provider", "reason"), BROKEN)
def test_passthrough_hands_on_a_breakdown_and_records_it(provider, reason, streamed, stream):
    trip = through(provider, provider, reply=stopping(provider, reason)[streamed], stream=stream)
    assert trip.status == 200 and f'"{reason}"'.encode() in trip.body and b'"error"' not in trip.body
    assert trip.record.ending == "failed" and reason in trip.record.error


@BOTH
def test_a_chat_servers_unknown_reason_passes_and_is_recorded(stream):
    reply = stopping("openai", "all_done")[stream]
    trip = through("anthropic", "openai", reply=reply, stream=stream)
    assert (trip.result.stop, trip.record.repairs) == ("end", ["unknown_finish_reason"])
    assert trip.dropped == ["finish_reason all_done"]
    trip = through("openai", "openai", reply=reply, stream=stream)
    assert b'"all_done"' in trip.body and trip.record.repairs == ["unknown_finish_reason"]


def test_a_routers_stop_does_not_hide_the_vendors_breakdown():
    reply = completion(content="So")
    reply["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    assert "MALFORMED_FUNCTION_CALL" in through("anthropic", "openai", reply=reply).result.error
    reply["choices"][0]["native_finish_reason"] = "end_turn"
    assert through("anthropic", "openai", reply=reply).result.stop == "end"


def test_a_later_stop_does_not_undo_running_out_of_tokens():
    events = [chunk(content="So"), chunk("length"), STOP, answers.DONE]
    assert through("anthropic", "openai", reply=events, stream=True).result.stop == "length"


def test_the_word_null_is_no_finish_reason():
    assert through("anthropic", "openai", reply=[chunk("null", content="So")], stream=True).result.error


@pytest.mark.parametrize("reason", ["steered", "not_yet_invented", None])
def test_an_incomplete_response_is_never_whole(reason):
    reply = response(status="incomplete", incomplete_details={"reason": reason})
    assert through("openai", "responses", reply=reply).result.stop == "length"


def test_a_cancelled_response_is_a_failure():
    events = [{"type": "response.completed", "response": response(status="cancelled")}]
    assert "cancelled" in through("openai", "responses", reply=events, stream=True).result.error
    assert through("responses", "responses", reply=events, stream=True).record.ending == "failed"


TEXT_DELTA = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}}
END_TURN = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


@pytest.mark.parametrize(
    ("format", "finish", "more", "nothing_more"),
    [
        ("openai", STOP, chunk(content="a"), chunk("stop", content="")),
        ("openai", chunk("stop", content="a"), chunk("stop", content="a"), chunk("stop", annotations=[{}])),
        ("anthropic", END_TURN, TEXT_DELTA, {"type": "content_block_stop", "index": 0}),
        ("gemini", candidate({"text": "a"}), candidate({"text": "b"}), candidate({"thoughtSignature": "x"})),
    ],
)
def test_only_real_output_after_a_finish_reason_reopens_the_answer(format, finish, more, nothing_more):
    signals = list(map(FORMATS[format].classifier(1).frame, [finish, nothing_more, more]))
    assert signals == [Signal.FINISH, Signal.FINISH, Signal.MORE]


@pytest.mark.parametrize("format", ["openai", "responses", "anthropic", "gemini"])
def test_a_classifier_knows_from_the_first_frame_of_a_call_that_one_has_begun(format):
    classifier, seen = FORMATS[format].classifier(1), b""
    for frame in answers.stream(format, answers.CALLS).cut:
        seen += frame
        classifier.frame(json.loads(frame.partition(b"data: ")[2]))
        assert classifier.calling == (b"weather" in seen)


def with_a_broken_call(provider, streamed, stop="calls"):
    answer = answers.Answer(calls=(answers.Call("a", "weather", {"n": 777}),), stop=stop)
    raw = b"".join(answers.stream(provider, answer).whole) if streamed else answers.body(provider, answer)
    assert b"777" in raw
    return raw.replace(b"777", b"seven")


TEXT_ARGUMENTS = [("openai", False), ("openai", True), ("responses", False), ("responses", True), ("anthropic", True)]


@BOTH
@pytest.mark.parametrize("client", ["openai", "responses", "anthropic", "gemini"])
@pytest.mark.parametrize(("provider", "streamed"), TEXT_ARGUMENTS)
def test_a_call_with_invalid_arguments_is_recorded_as_failed_on_every_path(provider, streamed, client, stream):
    record = through(client, provider, reply=with_a_broken_call(provider, streamed), stream=stream).record
    assert record.ending == "failed" and "weather with arguments that are not a JSON object" in record.error


@pytest.mark.parametrize(("provider", "stream"), TEXT_ARGUMENTS)
def test_passthrough_keeps_the_bytes_of_a_broken_call_and_excuses_one_that_ran_out_of_tokens(provider, stream):
    reply = with_a_broken_call(provider, stream)
    assert through(provider, provider, reply=reply, stream=stream).body == reply
    cut = with_a_broken_call(provider, stream, "length")
    assert through(provider, provider, reply=cut, stream=stream).record.ending == "clean"


@BOTH
def test_a_free_text_call_needs_no_json(stream):
    item = {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+ a"}
    reply = [{"type": "response.completed", "response": response(item)}] if stream else response(item)
    assert through("responses", "responses", reply=reply, stream=stream).record.ending == "clean"


OSLO = '{"city": "Oslo"}'
REPEATS = {
    "all so far in each delta": [OSLO[:1], OSLO[:5], OSLO[:12], OSLO],
    "all again at the end": [OSLO[:5], OSLO[5:], OSLO],
    "twice": [OSLO, OSLO],
    "an empty object first": ["{}", OSLO[:5], OSLO[5:]],
}


def call_in(pieces):
    return [*(chunk(tool_calls=[chat_call(piece) | {"index": 0}]) for piece in pieces), STOP, answers.DONE]


@pytest.mark.parametrize("kind", REPEATS)
def test_repeated_arguments_reach_a_translated_client_once_and_spoil_a_passthrough(kind):
    for client in others("openai"):
        trip = through(client, "openai", reply=call_in(REPEATS[kind]), stream=True)
        assert [call.arguments for call in trip.result.calls] == [{"city": "Oslo"}]
        assert trip.record.repairs == ["repeated_arguments_dropped"]
    assert through("openai", "openai", reply=call_in(REPEATS[kind]), stream=True).record.ending == "failed"


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.recursive(st.text('a{}"\\', max_size=3), lambda inner: st.fixed_dictionaries({"a": inner}), max_leaves=4),
    st.lists(st.integers(0, 30)),
)
@example({"a": 1}, [6])
def test_pieces_that_only_look_like_repeats_are_all_kept(value, cuts):
    text = json.dumps({"a": value})
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    trip = through("anthropic", "openai", reply=call_in(pieces), stream=True)
    assert ([call.arguments for call in trip.result.calls], trip.record.repairs) == ([{"a": value}], [])


@pytest.mark.parametrize("client", ["openai", "anthropic"])
@pytest.mark.parametrize("between", [[], [chunk(content="a"), chunk(reasoning="b")]], ids=["alone", "interleaved"])
def test_arguments_are_not_parsed_again_for_each_delta(monkeypatch, client, between):
    parsed = []
    for module in (sequencer, decode):
        monkeypatch.setattr(module, "as_object", lambda text: parsed.append(len(text)) or as_object(text))
    pieces = ['{"a":[', *['{"k":1}', ","] * 200, "1]}"]
    deltas = [chunk(tool_calls=[chat_call(piece, None) | {"index": 0}]) for piece in pieces]
    events = [event for delta in deltas for event in (delta, *between)]
    assert through(client, "openai", reply=[*events, STOP, answers.DONE], stream=True).record.ending == "clean"
    assert 0 < sum(parsed) <= 2 * len("".join(pieces))
