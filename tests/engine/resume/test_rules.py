"""What `on_cut` asks for, what it never resumes, and what it records."""

import json
import threading

import pytest

from tests.engine.resume.model import STORY, cut_after, given, last_words, rest_of, run, whole
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import wait_for
from tests.support.provider import HANG, Reply
from tests.support.questions import FORMATS, PAIRS
from tests.translate.rig import chunk, having, through

SAID = "".join(STORY.pieces[:2])


def cut(format, body):
    return cut_after(format, STORY, "ferry")


def rest(format, body):
    return whole(format, rest_of(STORY, body))


def goes_on(format, body):
    return whole(format, rest_of(STORY, body, "goes on"))


@pytest.mark.parametrize("format", FORMATS)
def test_passthrough_is_exact_until_the_cut_and_for_a_whole_answer(format):
    assert run(format, [format], [cut, rest]).body.startswith(cut(format, None))
    for on_cut in ("continue", "hold"):
        assert run(format, [format], [whole(format, answers.CALLS)], on_cut=on_cut).body == whole(format, answers.CALLS)


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_the_further_request_adds_two_turns_and_lowers_the_limit(client, provider):
    limit = {"responses": "max_output_tokens"}.get(client, "max_tokens")
    fields = {"generationConfig": {"maxOutputTokens": 256}} if client == "gemini" else {limit: 256}
    done = run(client, [provider], [cut, rest], fields=fields)
    (_, first), (_, second) = done.calls
    assert given(second, STORY.text) == SAID and SAID.endswith(last_words(second)) and len(last_words(second)) >= 16
    limits = [each for name in ("max_tokens", "max_output_tokens", "maxOutputTokens") for each in having(second, name)]
    assert limits == [256 - 16] and first.keys() == second.keys()
    assert not {"system", "developer"} & set(having(second, "role"))
    assert (done.record.ending, done.record.repairs) == ("repaired", ["continued"])
    assert [(each.ending, each.resumed) for each in done.record.attempts] == [("failed", True), ("clean", False)]


@pytest.mark.parametrize(
    ("prefill", "on_message", "on_body"),
    [
        ("plain", {}, {}),
        ("prefix", {"prefix": True}, {}),
        ("partial", {"partial": True}, {}),
        ("continue_final_message", {}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_a_prefill_has_its_targets_flags_and_no_last_space(client, prefill, on_message, on_body):
    done = run(client, ["openai"], [cut, goes_on], profiles={"*": {"prefill": prefill}})
    body = done.calls[1][1]
    assert body["messages"][-1] == {"role": "assistant", "content": SAID.rstrip(), **on_message}
    assert on_body.items() <= body.items() and done.result.text == STORY.text


@pytest.mark.parametrize("fields", [{"tools": True}, {"reasoning_effort": "low"}])
def test_no_prefill_with_tools_or_reasoning(fields):
    done = run("openai", ["openai"], [cut, rest], fields=fields, profiles={"*": {"prefill": "plain"}})
    assert done.calls[1][1]["messages"][-1]["role"] == "user" and done.result.text == STORY.text


def test_a_refused_prefill_is_followed_by_the_other_form():
    refusal = 400, answers.error_body("anthropic", 400, "This model does not support assistant message prefill.")
    done = run("anthropic", ["anthropic"], [cut, refusal, rest], profiles={"*": {"prefill": "plain"}})
    assert [body["messages"][-1]["role"] for _, body in done.calls] == ["user", "assistant", "user"]
    assert done.result.text == STORY.text


def test_further_attempts_go_round_the_targets_and_the_first_failure_is_named():
    melted = cut("openai", None) + answers.error_frame("openai", 500, "Melted")
    done = run("openai", ["openai", "gemini"], [melted, (503, b"Busy")], server={"max_resumes": 3})
    assert [format for format, _ in done.calls] == ["openai", "gemini", "openai", "gemini"]
    assert (done.result.text, done.result.error, done.record.ending, done.record.repairs) == (
        SAID,
        "Melted",
        "failed",
        [],
    )


@pytest.mark.parametrize("on_cut", ["continue", "hold"])
def test_a_callers_own_error_is_never_resumed(on_cut):
    done = run(
        "openai", ["openai"], [cut("openai", None) + answers.error_frame("openai", 400, "No"), rest], on_cut=on_cut
    )
    assert (done.result.error, len(done.calls)) == ("No", 1)


@pytest.mark.parametrize(
    ("format", "frame"),
    [
        ("openai", chunk(refusal="I cannot")),
        ("openai", chunk(audio={"data": "AAAA"})),
        ("gemini", {"candidates": [{"content": {"parts": [{"inlineData": {"data": "AAAA"}}]}}]}),
        ("anthropic", {"type": "content_block_start", "index": 1, "content_block": {"type": "server_tool_use"}}),
        ("responses", {"type": "response.output_item.added", "output_index": 1, "item": {"type": "web_search_call"}}),
    ],
)
def test_a_refusal_media_or_a_hosted_tool_gets_the_error_ending(format, frame):
    done = run(format, [format], [cut(format, None) + answers.frame(frame, frame.get("type")), rest])
    assert (len(done.calls), done.record.ending) == (1, "failed") and b"before the answer was complete" in done.body


@pytest.mark.parametrize("client", FORMATS)
def test_a_call_that_was_held_does_not_show_in_the_error_ending(client):
    half = b"".join(answers.stream("anthropic", answers.CALLS).cut)
    done = run(client, ["anthropic"], [half, (500, b"")])
    assert done.result.error and done.result.text == answers.CALLS.text and b"weather" not in done.body


@pytest.mark.parametrize(
    ("client", "fields"),
    [
        ("openai", {"tools": True, "tool_choice": "required"}),
        ("openai", {"response_format": {"type": "json_object"}}),
        ("responses", {"tools": True, "tool_choice": {"type": "function", "name": "weather"}}),
        ("anthropic", {"tools": True, "tool_choice": {"type": "any"}}),
        ("gemini", {"tools": True, "tool_config": {"function_calling_config": {"mode": "ANY"}}}),
        ("gemini", {"generation_config": {"response_mime_type": "application/json"}}),
    ],
)
def test_json_and_forced_tools_are_held(client, fields):
    done = run(client, [client], [cut, whole(client, answers.CALLS)], fields=fields)
    assert done.body == whole(client, answers.CALLS) and done.calls[0] == done.calls[1]
    assert done.record.repairs == ["restarted"]


@pytest.mark.parametrize("on_cut", ["continue", "hold"])
def test_past_max_folded_bytes_nothing_is_kept_and_nothing_lost(on_cut):
    options = {"on_cut": on_cut, "server": {"max_folded_bytes": 300}}
    assert run("openai", ["openai"], [whole("openai", STORY)], **options).body == whole("openai", STORY)
    done = run("openai", ["openai"], [cut, rest], **options)
    assert (done.result.text, len(done.calls)) == (SAID, 1) and done.result.error


@pytest.mark.parametrize("client", FORMATS)
def test_the_client_is_shown_the_first_input_and_each_attempt_has_its_own(client):
    second = answers.Answer(STORY.pieces[2:], usage=answers.Usage(90, 5))
    done = run(client, ["anthropic"], [cut, whole("anthropic", second)])
    assert done.result.usage[:2] == (STORY.usage.input, 16 + 5)
    first, further = done.record.attempts
    assert (first.tokens.input, further.tokens.input, done.record.tokens.input) == (11, 90, 101)
    assert first.estimate.output > first.tokens.output and further.estimate is None


def test_text_that_repeats_itself_goes_on_if_the_model_repeats_what_it_was_asked_to():
    answer = answers.Answer(("Rows:" + " 0," * 40, " 0," * 10 + " end."))
    plays = [cut_after("openai", answer, "Rows"), lambda format, body: whole(format, rest_of(answer, body))]
    assert run("openai", ["openai"], plays).result.text == answer.text


def next_turn(done):
    """The fields of a request that sends back all that the client got."""
    if done.client == "responses":
        return {"input": [*done.events[-1]["response"]["output"], {"role": "user", "content": "Go on."}]}
    blocks = [event["content_block"] for event in done.events if "content_block" in event]
    for event in done.events:
        if event["type"] == "content_block_delta":
            blocks[event["index"]] |= {
                name: blocks[event["index"]].get(name, "") + text
                for name, text in event["delta"].items()
                if name != "type"
            }
    turns = [("user", "Hello"), ("assistant", blocks), ("user", "Go on.")]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.mark.parametrize("format", ["anthropic", "responses"])
def test_reasoning_that_broke_off_never_goes_back_to_the_provider(format):
    half = cut_after(format, answers.Answer(("No",), reasoning="Half a thought"), "Half")
    done = run(format, [format], [half, whole(format, answers.THOUGHT)])
    assert done.result.text == answers.THOUGHT.text and done.calls[0] == done.calls[1]
    sent = json.dumps(through(format, format, next_turn(done)).sent)
    assert "Four." in sent and "Half" not in sent and "c3NlcHJveH" not in sent


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_reasoning_behind_the_hidden_message_does_not_reach_the_client(client, provider):
    second = answers.Answer(STORY.pieces[2:], reasoning="They want the rest.")
    done = run(client, [provider], [cut, whole(provider, second)])
    assert (done.result.text, done.result.reasoning) == (STORY.text, "")
    assert answers.SIGNATURE.encode() not in done.body and b"c3NlcHJveH" not in done.body


@pytest.mark.parametrize("on_cut", ["error", "continue"])
def test_a_target_that_cuts_cools_down(provider, chain, on_cut, monkeypatch):
    monkeypatch.setattr("sseproxy.routing.cooldowns.FIRST_DELAY", 1000)
    provider.script("first", Reply(cut("openai", None)))
    gateway = chain(on_cut=on_cut)
    for _ in range(2):
        ask(gateway.url, "openai", stream=True).read()
    assert [call.model for call in provider.calls].count("first") == 1


@pytest.mark.parametrize("how", ["leaves", "shutdown"])
def test_a_client_that_left_and_a_shutdown_are_never_resumed(provider, single, how):
    provider.script("m", Reply(cut("openai", None), HANG))
    gateway = single(on_cut="continue")
    response = ask(gateway.url, "openai", stream=True)
    response.close() if how == "leaves" else gateway.app.close()
    assert len(gateway.record().attempts) == len(provider.calls) == 1


@pytest.mark.parametrize("upstream", ["anthropic", "responses"])
@pytest.mark.parametrize("client", FORMATS)
def test_keep_alives_fit_in_while_a_call_is_held_and_between_attempts(provider, single, client, upstream):
    frames, heard = answers.stream(upstream, answers.CALLS), [threading.Event() for _ in range(3)]
    calls_only = answers.Answer(calls=answers.CALLS.calls, stop="calls")
    begun = cut_after(upstream, answers.CALLS, "Let me")
    first = Reply(begun, heard[0], b"".join(frames.cut).removeprefix(begun), heard[1])
    provider.script("m", first, Reply(whole(upstream, calls_only), before=heard[2]))
    response = ask(single(upstream, on_cut="continue", keepalive=0.02).url, client, stream=True)
    for number, event in enumerate(heard):
        wait_for(lambda: len(provider.calls) > number // 2, "the call")  # noqa: B023
        threading.Event().wait(0.08)
        event.set()
    result = response.read()
    assert (result.text, len(result.calls), result.stop) == (answers.CALLS.text, 2, "calls")


def test_a_json_client_is_served_by_fallback_alone(provider, chain):
    provider.script("first", Reply(cut("openai", None)))
    gateway = chain(on_cut="continue")
    assert ask(gateway.url, "openai").read().text == answers.TEXT.text
    assert gateway.record().repairs == []
