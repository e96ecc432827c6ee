"""Which answers are flawed, however they are split, and which only look so."""

import json
import random
from itertools import pairwise

import pytest

from sseproxy.engine import validation
from sseproxy.engine.validation import Checker
from sseproxy.gate.transcript import LoopWatch
from sseproxy.translate.demands import Demands
from tests.support import answers
from tests.support.answers import Answer, Call
from tests.support.questions import FORMATS, TOOLS, tool_declarations
from tests.translate.rig import chat_call, chunk, completion, through

HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
DSML = '<|DSML|invoke name="weather"><|DSML|parameter name="city" string="true">Oslo</|DSML|parameter></|DSML|invoke>'
MARKUPS = [
    HERMES,
    HERMES.removesuffix("</tool_call>"),
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    "<function=weather><parameter=city>Oslo</parameter>",
    "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
    DSML,
    f"<|DSML|tool_calls>\n{DSML}\n</|DSML|tool_calls>".replace("|", "\uff5c\uff5c"),
    '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    '<minimax:tool_call><invoke name="weather"><parameter name="city">Oslo</parameter></invoke></minimax:tool_call>',
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    '{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|>',
    '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>',
]
BROKEN_MARKUPS = [HERMES[:50], '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>']
MENTIONS = [
    f"```\n{HERMES}\n```",
    f"Like this:\n```xml\n{HERMES}",
    f"{HERMES}\nThat is how a call looks.",
    "> " + MARKUPS[4],
    f"Write `{MARKUPS[4]}`",
    "The tag is <function=weather>",
    HERMES.replace("weather", "other"),
]
WITH_TOOLS = {"tools": tool_declarations("openai")}
STRICT = {
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": TOOLS["weather"], "strict": True}}]
}
ANY_JSON = {"response_format": {"type": "json_object"}}
RESULTS = [
    {"role": "user", "content": "Go"},
    {"role": "assistant", "tool_calls": [chat_call("{}")]},
    {"role": "tool", "tool_call_id": "a", "content": "Done"},
]


def in_schema(strict):
    schema = {"name": "city", "schema": TOOLS["weather"], "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def calling(name, **arguments):
    return Answer(calls=(Call("a", name, arguments),), stop="calls")


def split(text, rng):
    places = sorted({0, len(text), *(rng.randint(0, len(text)) for _ in range(rng.choice([0, 3, len(text)])))})
    return tuple(text[start:end] for start, end in pairwise(places))


TEXTS = [
    *((WITH_TOOLS, "Let me look.\n" + markup, "call_as_text") for markup in MARKUPS + BROKEN_MARKUPS),
    *((WITH_TOOLS, mention, None) for mention in MENTIONS),
    ({}, HERMES, None),
    (WITH_TOOLS | {"tool_choice": "none"}, HERMES, None),
    (WITH_TOOLS | {"tool_choice": "required"}, "No need.", "no_call"),
    ({}, " \n\n", "empty"),
    (ANY_JSON, ' {"a": [1, "```"]}\n', None),
    (ANY_JSON, 'Sure! {"a": 1}', "bad_json"),
    (ANY_JSON, '```json\n{"a": 1\n```', "bad_json"),
    (ANY_JSON, '{"a": NaN}', "bad_json"),
    (ANY_JSON, "", "bad_json"),
    (in_schema(True), '{"city": "Oslo"}', None),
    (in_schema(True), '{"city": 1}', "bad_json"),
    (in_schema(False), '{"city": 1}', None),
]


@pytest.mark.parametrize(("fields", "text", "flaw"), TEXTS)
def test_the_verdict_does_not_depend_on_how_the_answer_is_split(fields, text, flaw):
    rng = random.Random(text)
    for provider in FORMATS:
        trip = through("openai", provider, fields, Answer(split(text, rng)), stream=rng.random() < 0.8)
        assert (trip.record.flaw, trip.record.ending) == (flaw, "failed" if flaw else "clean")


@pytest.mark.parametrize("provider", FORMATS)
@pytest.mark.parametrize(
    ("fields", "answer", "flaw"),
    [
        ({}, Answer(), "empty"),
        ({}, Answer(reasoning="Hm."), "empty"),
        ({}, Answer(stop="length"), None),
        ({}, Answer(stop="filtered"), None),
        ({"max_tokens": 16}, Answer(), None),
        ({"messages": RESULTS}, Answer(), None),
        ({"messages": [*RESULTS, {"role": "user", "content": "A reminder"}]}, Answer(), None),
        ({"messages": RESULTS}, Answer(reasoning="Hm."), "empty"),
        ({"messages": [*RESULTS, {"role": "assistant", "content": "So"}, RESULTS[0]]}, Answer(), "empty"),
        (ANY_JSON | {"messages": [RESULTS[0], {"role": "assistant", "content": "{"}]}, Answer(('"a": 1}',)), None),
        (ANY_JSON | WITH_TOOLS, calling("weather"), None),
        (WITH_TOOLS, calling("other"), "bad_call"),
        (WITH_TOOLS, calling("weather", city=1), None),
        (STRICT, calling("weather", city=1), "bad_call"),
        (STRICT, calling("weather", city="Oslo"), None),
        (
            WITH_TOOLS | {"tool_choice": {"type": "function", "function": {"name": "clock"}}},
            calling("weather"),
            "no_call",
        ),
    ],
)
def test_flaws_and_what_is_left_alone(provider, fields, answer, flaw):
    for stream in (False, True):
        assert through("openai", provider, fields, answer, stream=stream).record.flaw == flaw


def test_a_stop_for_tools_needs_a_call_and_a_stop_sequence_excuses_silence():
    assert through("openai", "openai", WITH_TOOLS, completion("tool_calls", content="So")).record.flaw == "no_call"
    assert through("openai", "openai", {"stop": ["\n"]}, completion(content="")).record.flaw is None


def test_silence_after_a_result_is_empty_if_no_output_tokens_are_reported():
    assert through("openai", "openai", {"messages": RESULTS}, completion(content="")).record.flaw == "empty"


def test_media_and_unknown_output_are_answers():
    for delta in ({"audio": {"data": "AAAA"}}, {"hologram": "AAAA"}):
        trip = through("openai", "openai", reply=[chunk(**delta), chunk("stop"), answers.DONE], stream=True)
        assert trip.record.ending == "clean"


def test_tools_that_the_provider_or_the_history_holds_are_declared():
    held = {"tools": tool_declarations("gemini"), "cachedContent": "cachedContents/a"}
    assert through("gemini", "gemini", held, calling("other")).record.flaw is None
    added = {"type": "additional_tools", "tools": [{"type": "function", "name": "other"}]}
    fields = {"input": [added, RESULTS[0]], "tools": tool_declarations("responses")}
    for name, flaw in (("other", None), ("third", "bad_call")):
        assert through("responses", "responses", fields, calling(name), stream=True).record.flaw == flaw


def test_a_sound_text_parses_nothing_and_a_sound_call_no_history(monkeypatch):
    parsed, parse = [], Demands._parsed
    monkeypatch.setattr(
        Demands, "_parsed", lambda self, fields, turns: parsed.append(turns) or parse(self, fields, turns)
    )
    through("openai", "openai", WITH_TOOLS | {"messages": RESULTS}, stream=True)
    assert parsed == []
    through("openai", "openai", WITH_TOOLS | {"messages": RESULTS}, answers.CALLS, stream=True)
    assert parsed == [[]]


@pytest.mark.parametrize("client", FORMATS)
@pytest.mark.parametrize("markup", MARKUPS)
def test_text_calls_makes_a_call_of_each_markup_however_it_is_split(client, markup):
    rng = random.Random(client + markup)
    before, provider = rng.choice(["", "\n", "If a < b, look.\n"]), rng.choice(FORMATS)
    reply, fields = Answer(split(before + markup, rng)), {"tools": tool_declarations(client)}
    result = through(client, provider, fields, reply, stream=rng.random() < 0.7, text_calls=True).result
    assert [call[1:] for call in result.calls] == [("weather", {"city": "Oslo"})]
    assert (result.text, result.stop) == (before.lstrip(), "calls")


@pytest.mark.parametrize("text", MENTIONS + BROKEN_MARKUPS)
def test_text_calls_leaves_what_is_not_certain(text):
    result = through("openai", "openai", WITH_TOOLS, Answer(tuple(text)), stream=True, text_calls=True).result
    assert (result.text, list(result.calls)) == (text, [])


def test_text_calls_takes_types_from_the_schema():
    schema = {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {"type": "boolean"}}}
    text = "<function=f><parameter=a>1</parameter><parameter=b>1</parameter><parameter=c>True</parameter></function>"
    trip = through(
        "anthropic", "openai", {"tools": [{"name": "f", "input_schema": schema}]}, Answer((text,)), text_calls=True
    )
    assert trip.result.calls[0].arguments == {"a": "1", "b": 1, "c": True}


def test_mends_are_made_only_in_translation():
    fenced = Answer(tuple('```json\n{"a": 1}\n```'))
    trip = through("openai", "anthropic", ANY_JSON, fenced, stream=True)
    assert (trip.result.text, trip.record.repairs) == ('{"a": 1}', ["json_unfenced"])
    assert through("openai", "openai", ANY_JSON, fenced).record.flaw == "bad_json"
    for name in ("Weather", "weather<|channel|>commentary"):
        assert through("openai", "gemini", WITH_TOOLS, calling(name), stream=True).result.calls[0].name == "weather"
        assert through("openai", "openai", WITH_TOOLS, calling(name)).record.flaw == "bad_call"
    trip = through("responses", "openai", {"tools": [{"type": "custom", "name": "edit"}]}, calling("edit", patch="+a"))
    assert trip.json["output"][0]["input"] == "+a"


LONG_LOOP = "".join(f"Then I should look at step {number} of the plan once more.\n" for number in range(92))
REPEATS = {
    "a sentence": ("Now I will check the file again. " * 600, True),
    "92 lines": (LONG_LOOP * 32, True),
    "after code": ("```\ncode\n```\n" + "我再检查一下文件。" * 2000, True),
    "a hundred times": ("I will not talk in class.\n" * 100, False),
    "code": ("```\n" + "print this line again\n" * 3000, False),
    "a table": ("| same words | same words |\n" * 3000, False),
    "a list": ("- the same item again\n" * 3000, False),
    "data": (json.dumps([[0] * 100] * 300), False),
    "base64": ("A" * 50_000, False),
    "counting": ("".join(f"This is line {number}.\n" for number in range(3000)), False),
}


@pytest.mark.parametrize("name", REPEATS)
def test_only_prose_that_repeats_is_a_loop_however_it_is_split(name):
    (text, is_loop), rng = REPEATS[name], random.Random(name)
    for _ in range(3):
        assert any(map(LoopWatch().finds_loop, split(text, rng))) == is_loop


@pytest.mark.parametrize(
    ("schema", "value", "fits"),
    [
        ({"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}}, [1, "a"], False),
        ({"pattern": "^(a+)+$"}, "a" * 5000 + "b", False),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, "pattern": "^(a+)+$"},
            ["a" * 99 + "b"],
            False,
        ),
        ({"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False}, {"a" * 99 + "b": 1}, False),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"ab": 1}, True),
        ({"uniqueItems": True}, [{"a": 1}, {"a": 1}], False),
        ({"pattern": "^(?=a)"}, "a", True),
        ({"multipleOf": 0.01}, 19.99, True),
        ({"type": "string", "nullable": True}, None, True),
        ({"type": "integer", "enum": ["101"]}, 101, True),
        ({"$ref": "#"}, 1, True),
        ({"type": "no such type"}, 1, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_schemas(schema, value, fits):
    assert (Checker().problem(value, schema) is None) == fits


def test_no_reference_is_fetched(provider):
    schema = {"$ref": provider.table("openai")["base_url"] + "/schema.json", "type": "string"}
    assert Checker().problem(1, schema) == "`type`" and not provider.calls


def test_a_schema_that_would_take_for_ever_is_given_up(monkeypatch):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.02)
    levels = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}] * 4} for level in range(30)}
    assert Checker().problem(1, {"$defs": levels | {"30": {"type": "string"}}, "$ref": "#/$defs/0"}) is None
