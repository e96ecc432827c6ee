"""Answers in the shapes that vendors really give, which raise no false alarm, and the flaws next to them."""

import pytest

from tests.flaws.test_judge import ANY_JSON, HERMES, RESULTS, WITH_TOOLS, calling, in_schema
from tests.support import answers
from tests.support.answers import Answer
from tests.support.client import ask
from tests.support.provider import Reply
from tests.support.questions import tool_declarations
from tests.translate.rig import candidate, completion, message, others, response, through

JSON_TEXT = {"text": {"format": {"type": "json_object"}}}
JSON_MIME = {"generationConfig": {"responseMimeType": "application/json"}}
PICTURE = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
CODE = {"executableCode": {"language": "PYTHON", "code": "print(1)"}}
DECLARING = {"messages": [RESULTS[0], {"role": "system", "tools": [{"type": "function", "function": {"name": "sum"}}]}]}
BASH = {"type": "bash_20250124", "name": "bash"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def saying(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


SOUND = {
    "a picture before JSON": ("responses", JSON_TEXT, response({"type": "image_generation_call"}, saying("{}"))),
    "a picture after JSON": ("gemini", JSON_MIME, candidate({"text": "{}"}, PICTURE)),
    "words and code before JSON": ("gemini", JSON_MIME, candidate({"text": "I will run it."}, CODE, {"text": "{}"})),
    **{
        f"words and a {kind} in place of JSON": (
            "responses",
            JSON_TEXT,
            response(saying("First this."), {"type": kind}),
        )
        for kind in ("computer_call", "local_shell_call", "apply_patch_call", "mcp_approval_request")
    },
    "reasoning in tags before JSON": ("openai", in_schema(True), Answer(('<think>Hm.</think>\n{"city": "Oslo"}',))),
    "a refusal as a part": ("openai", ANY_JSON, completion(content=[{"type": "refusal", "refusal": "No."}])),
    "a picture as a part": ("openai", {}, completion(content=[{"type": "image_url", "image_url": {"url": "data:,"}}])),
    "a tool that a message declares": ("openai", WITH_TOOLS | DECLARING, calling("sum")),
    "a tool that an earlier response loaded": (
        "responses",
        {"tools": tool_declarations("responses"), "previous_response_id": "resp_1"},
        calling("sum"),
    ),
    "a search as a call": ("anthropic", {"tools": [*tool_declarations("anthropic"), SEARCH]}, calling("web_search")),
    "a typed tool": ("anthropic", {"tools": [*tool_declarations("anthropic"), BASH]}, calling("bash")),
    "a pause": ("anthropic", {}, message(stop_reason="pause_turn")),
    "a queued response": ("responses", JSON_TEXT, response(status="queued")),
    "an enum": ("gemini", {"generationConfig": {"responseMimeType": "text/x.enum"}}, Answer(("Red",))),
    "JSON up to a stop sequence": ("openai", ANY_JSON | {"stop": "}"}, Answer(('{"a": 1',))),
    "words up to a stop sequence": ("openai", WITH_TOOLS | {"tool_choice": "required", "stop": "."}, Answer(("So",))),
    "markup that the client reads": ("openai", WITH_TOOLS | {"stop": "</tool_call>"}, Answer((HERMES[:-12],))),
}
FLAWED = {
    "call_as_text": ("openai", WITH_TOOLS | {"stop": ["\nUser:", "<|im_end|>"]}, Answer((HERMES,))),
    "bad_json, as words": ("openai", ANY_JSON | {"stop": "END"}, Answer(("Sure!",))),
    "bad_json, by its schema": ("openai", in_schema(True) | {"stop": "END"}, Answer(('{"city": 1}',))),
    "bad_json, after code": ("gemini", JSON_MIME, candidate(CODE, {"text": "It is 1."})),
    "bad_call": ("openai", DECLARING, calling("other")),
    "no_call": ("anthropic", {"tools": [BASH]}, message({"type": "text", "text": "So"}, stop_reason="tool_use")),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_answer_is_left_alone(name):
    format, fields, reply = SOUND[name]
    trip = through(format, format, fields, reply)
    assert (trip.record.flaw, trip.record.ending, len(trip.calls)) == (None, "clean", 1)


@pytest.mark.parametrize("name", FLAWED)
def test_a_flaw_is_not_excused_by_what_cannot_explain_it(name):
    format, fields, reply = FLAWED[name]
    assert through(format, format, fields, reply).record.flaw == name.partition(",")[0]


@pytest.mark.parametrize("stream", [False, True])
def test_translated_json_has_no_reasoning_and_no_note_in_it(stream):
    thought = Answer(("<thi", "nk>Hm.</think>\n```json\n{}", "\n```"))
    assert through("openai", "anthropic", ANY_JSON, thought, stream=stream).result.text == "{}"
    trip = through("openai", "gemini", ANY_JSON, candidate(PICTURE, {"text": "{}"}), stream=stream)
    assert (trip.result.text, trip.record.flaw, trip.record.dropped) == ("{}", None, ["inlineData"])
    assert through("openai", "gemini", ANY_JSON, candidate(PICTURE), stream=stream).result.error


@pytest.mark.parametrize("provider", others("openai"))
def test_a_tool_that_a_message_declares_is_translated(provider):
    trip = through("openai", provider, DECLARING, calling("sum"))
    assert "sum" in str(trip.sent["tools"]) and trip.record.ending == "clean"


@pytest.mark.parametrize(("history", "flaw"), [(RESULTS, None), (RESULTS[:1], "empty")])
def test_silence_is_judged_by_the_history_after_the_request_has_been_freed(provider, chain, history, flaw):
    *opening, ending = answers.stream("openai", Answer(("\n",))).whole
    provider.script("first", Reply(*opening, 0.3, ending))
    gateway = chain()
    ask(gateway.url, "openai", stream=True, messages=history).read()
    assert gateway.record().flaw == flaw


def test_text_calls_takes_any_schema_and_makes_no_number_of_a_word():
    schema = {"properties": {"a": {"anyOf": 1}, "b": {"oneOf": [{"type": "string"}]}, "c": {"type": "number"}}}
    text = "<function=f><parameter=a>1</parameter><parameter=b>1</parameter><parameter=c>NaN</parameter></function>"
    fields = {"tools": [{"name": "f", "input_schema": schema}]}
    trip = through("anthropic", "openai", fields, Answer((text,)), text_calls=True)
    assert trip.result.calls[0].arguments == {"a": 1, "b": "1", "c": "NaN"}
