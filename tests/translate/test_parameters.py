"""Each field of a request is carried over, dropped and listed, or refused by name."""

import json

import pytest

from tests.support.questions import FORMATS
from tests.translate.rig import CROSS, having, others, through
from tests.translate.transcripts import Said, System, User, declare, declared, heard, spell

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
RICH_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$comment": "as it is",
    "type": "object",
    "propertyNames": {"maxLength": 9},
    "properties": {
        "pattern": {"const": "x"},
        "title": {"type": ["string", "null"]},
        "$id": {"type": "number", "exclusiveMinimum": 0},
        "left_out": {"type": "string"},
    },
    "required": ["pattern", "title", "$id"],
}


def generation(**config):
    return {"generationConfig": config}


def limit(format, tokens):
    if format == "gemini":
        return generation(maxOutputTokens=tokens)
    return {"max_output_tokens" if format == "responses" else "max_tokens": tokens}


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_tools_json_schema_arrives_unchanged(client, provider):
    sent = through(client, provider, declare(client, {"a": RICH_SCHEMA})).sent
    assert declared(provider, sent) == {"a": RICH_SCHEMA}
    assert provider != "gemini" or not having(sent, "parameters")


def test_googles_schema_language_is_recognised_in_the_fields_for_json_schema():
    schema = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}, "additionalProperties": False}
    sent = through("gemini", "openai", declare("gemini", {"a": schema}) | output("gemini", schema)).sent
    assert declared("openai", sent) == {"a": SCHEMA}
    assert sent["response_format"]["json_schema"]["schema"] == SCHEMA


def test_googles_schema_language_becomes_json_schema():
    properties = {
        "nullable": {"type": "STRING", "nullable": True, "enum": ["a"], "description": None},
        "min_items": {
            "type": "ARRAY",
            "min_items": "1",
            "items": {"any_of": [{"type": "INTEGER"}, {"ref": "#/defs/x"}]},
        },
    }
    schema = {
        "type": "OBJECT",
        "properties": properties,
        "propertyOrdering": ["nullable"],
        "defs": {"x": {"type": "BOOLEAN"}},
    }
    sent = through(
        "gemini", "openai", {"tools": [{"function_declarations": [{"name": "a", "parameters": schema}]}]}
    ).sent
    assert declared("openai", sent)["a"] == {
        "type": "object",
        "properties": {
            "nullable": {"type": ["string", "null"], "enum": ["a", None]},
            "min_items": {
                "type": "array",
                "minItems": 1,
                "items": {"anyOf": [{"type": "integer"}, {"$ref": "#/$defs/x"}]},
            },
        },
        "$defs": {"x": {"type": "boolean"}},
    }


@pytest.mark.parametrize("client", others("responses"))
def test_a_tool_is_not_strict_for_responses_unless_the_client_said_so(client):
    assert having(through(client, "responses", declare(client, {"a": RICH_SCHEMA})).sent, "strict") == [False]


def test_a_strict_tool_stays_strict_or_is_listed():
    fields = {"tools": [{"type": "function", "function": {"name": "a", "parameters": SCHEMA, "strict": True}}]}
    assert having(through("openai", "responses", fields).sent, "strict") == [True]
    assert through("openai", "anthropic", fields, model="claude-sonnet-4-0").dropped == ["tools.strict"]
    assert through("openai", "gemini", fields, model="gemini-2.0-flash").dropped == ["tools.strict"]


@pytest.mark.parametrize("provider", ["openai", "responses", "anthropic"])
def test_a_tool_without_parameters_gets_an_empty_object_schema(provider):
    sent = through("gemini", provider, {"tools": [{"functionDeclarations": [{"name": "a"}]}]}).sent
    assert declared(provider, sent) == {"a": {"type": "object", "properties": {}}}


def output(format, schema):
    named = {"name": "output", "schema": schema, "strict": False}
    return {
        "openai": {"response_format": {"type": "json_schema", "json_schema": named}},
        "responses": {"text": {"format": {"type": "json_schema", **named}}},
        "anthropic": {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        "gemini": generation(responseMimeType="application/json", responseJsonSchema=schema),
    }[format]


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_an_output_schema_carries_over(client, provider):
    [(field, expected)] = output(provider, SCHEMA).items()
    assert expected.items() <= through(client, provider, output(client, SCHEMA)).sent[field].items()


def test_an_output_schemas_objects_are_closed_for_anthropic():
    inner = {"type": "object", "properties": {"properties": {"type": "string"}}}
    schema = {"type": "object", "properties": {"all": {"type": "array", "items": inner}}}
    [sent] = having(through("gemini", "anthropic", output("gemini", schema)).sent, "schema")
    closed = {"additionalProperties": False}
    assert sent == closed | {"type": "object", "properties": {"all": {"type": "array", "items": inner | closed}}}


def test_json_mode_becomes_system_text_for_anthropic():
    trip = through("openai", "anthropic", {"response_format": {"type": "json_object"}})
    assert "JSON" in trip.sent["system"][0]["text"]
    assert trip.dropped == ["JSON mode, sent as system text"]


@pytest.mark.parametrize("provider", ["openai", "responses"])
def test_json_mode_reaches_openai_with_the_word_that_it_demands(provider):
    for prompt, added in (("List three cities.", [System]), ("Three cities, in json.", [])):
        sent = through(
            "gemini", provider, spell("gemini", [User(prompt)]) | generation(responseMimeType="application/json")
        ).sent
        assert {"type": "json_object"} in (sent.get("response_format"), sent.get("text", {}).get("format"))
        assert list(map(type, heard(provider, sent))) == [*added, User]
        assert "json" in json.dumps(sent.get("input") or sent["messages"]).lower()


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_the_output_limit_carries_over(client, provider):
    assert limit(provider, 100).items() <= through(client, provider, limit(client, 100)).sent.items()


@pytest.mark.parametrize("fields", [{}, {"max_tokens": 0}])
def test_only_anthropic_gets_a_limit_that_the_client_did_not_set(fields):
    assert through("openai", "anthropic", fields).sent["max_tokens"] == 8192
    assert through("openai", "anthropic", fields, default_output_tokens=50).sent["max_tokens"] == 50
    assert "generationConfig" not in through("openai", "gemini", fields).sent


def effort(format, level):
    return {
        "openai": {"reasoning_effort": level},
        "responses": {"reasoning": {"effort": level}},
        "anthropic": {"max_tokens": 32000, "thinking": {"type": "adaptive"}, "output_config": {"effort": level}},
        "gemini": generation(thinkingConfig={"thinkingLevel": level.upper()}),
    }[format]


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_reasoning_effort_carries_over_as_a_level_or_a_budget(client, provider):
    field = {"openai": "reasoning_effort", "responses": "effort", "anthropic": "budget_tokens"}.get(
        provider, "thinkingBudget"
    )
    got = [having(through(client, provider, effort(client, level)).sent, field) for level in ("low", "high")]
    assert got == ([["low"], ["high"]] if provider in ("openai", "responses") else [[2048], [24576]])


@pytest.mark.parametrize(("budget", "level"), [(1024, "low"), (10000, "medium"), (20000, "high")])
def test_a_reasoning_budget_carries_over_as_a_budget_or_a_level(budget, level):
    fields = {"max_tokens": 32000, "thinking": {"type": "enabled", "budget_tokens": budget}}
    assert through("anthropic", "openai", fields).sent["reasoning_effort"] == level
    assert having(through("anthropic", "gemini", fields).sent, "thinkingBudget") == [budget]
    fields = generation(thinkingConfig={"thinkingBudget": budget})
    assert through("gemini", "anthropic", fields).sent["thinking"]["budget_tokens"] == budget


def test_a_thinking_budget_fits_under_the_output_limit_or_thinking_is_off():
    high = effort("openai", "high")
    tight = through("openai", "anthropic", high | {"max_tokens": 500})
    assert "thinking" not in tight.sent and tight.dropped == ["reasoning effort"]
    sent = through("openai", "anthropic", high | {"max_tokens": 2000}).sent
    assert 1024 <= sent["thinking"]["budget_tokens"] < sent["max_tokens"] == 2000


def test_a_newer_claude_gets_adaptive_thinking():
    sent = through("openai", "anthropic", effort("openai", "low"), model="claude-opus-4-7").sent
    assert (sent["thinking"], sent["output_config"]) == (
        {"type": "adaptive", "display": "summarized"},
        {"effort": "low"},
    )


@pytest.mark.parametrize(
    ("client", "provider", "model"),
    [
        ("gemini", "openai", "gpt-4o"),
        ("gemini", "responses", "gpt-4.1"),
        ("openai", "gemini", "gemini-2.0-flash"),
        ("openai", "anthropic", "claude-3-5-haiku-latest"),
    ],
)
def test_a_model_that_cannot_reason_is_not_asked_to(client, provider, model):
    trip = through(client, provider, effort(client, "high"), model=model)
    assert not trip.sent.keys() & {"reasoning_effort", "reasoning", "include", "thinking", "generationConfig"}
    assert trip.dropped == ["reasoning effort"]


def test_a_forced_tool_turns_anthropics_thinking_off():
    trip = through(
        "openai", "anthropic", effort("openai", "high") | declare("openai", {"a": SCHEMA}) | {"tool_choice": "required"}
    )
    assert trip.sent["tool_choice"] == {"type": "any"} and "thinking" not in trip.sent
    assert trip.dropped == ["reasoning effort"]


@pytest.mark.parametrize(
    ("model", "fields", "kept", "dropped"),
    [
        ("m", {"temperature": 0, "top_p": 0.5}, {"temperature": 0}, ["top_p"]),
        ("m", {"top_p": 0.5}, {"top_p": 0.5}, []),
        ("m", {"temperature": 1.7}, {"temperature": 1}, ["temperature above 1"]),
        ("m", {"temperature": 0.5, "top_p": 0.5, "reasoning_effort": "low"}, {}, ["temperature", "top_p"]),
        ("claude-opus-4-7", {"temperature": 0.5}, {}, ["temperature"]),
    ],
)
def test_claude_gets_only_the_sampling_that_it_takes(model, fields, kept, dropped):
    trip = through("openai", "anthropic", fields, model=model)
    assert {name: trip.sent[name] for name in ("temperature", "top_p") if name in trip.sent} == kept
    assert trip.dropped == dropped


def test_sampling_knobs_get_the_providers_spelling():
    knobs = {"temperature": 1.5, "top_p": 0.5, "seed": 7, "presence_penalty": 0.1}
    config = through("openai", "gemini", knobs).sent["generationConfig"]
    assert config == {"temperature": 1.5, "topP": 0.5, "seed": 7, "presencePenalty": 0.1}
    trip = through("gemini", "openai", generation(**config, topK=40.0))
    assert knobs.items() <= trip.sent.items() and trip.dropped == ["top_k"]


def test_stop_sequences_carry_over_as_a_list():
    assert through("openai", "anthropic", {"stop": "END"}).sent["stop_sequences"] == ["END"]
    assert through("openai", "gemini", {"stop": "END"}).sent["generationConfig"] == {"stopSequences": ["END"]}
    assert through("anthropic", "openai", {"stop_sequences": list("abcd")}).sent["stop"] == list("abcd")


def test_other_chat_servers_spellings_are_understood():
    fields = declare("openai", {"a": SCHEMA}) | {"tool_choice": "any", "reasoning": {"max_tokens": 3000}}
    fields["response_format"] = {"type": "json_object", "schema": SCHEMA}
    said = {"role": "assistant", "content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hi."}]}
    fields["messages"] = [{"role": "user", "content": "Hi."}, said]
    sent = through("openai", "gemini", fields).sent
    assert [having(sent, name) for name in ("mode", "thinkingBudget", "responseJsonSchema")] == [
        ["ANY"],
        [3000],
        [SCHEMA],
    ]
    assert heard("gemini", sent) == [User("Hi."), Said("Hi.")]


MARKED = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
HINTS = [
    ("openai", {"logprobs": True, "top_logprobs": 2, "logit_bias": {}}, ["logprobs", "top_logprobs", "logit_bias"]),
    ("openai", {"modalities": ["text", "audio"], "audio": {"voice": "alloy"}}, ["audio", "modalities: audio"]),
    ("openai", {"user": "u", "made_up": 1, "unset": None, "n": 1}, ["user", "made_up"]),
    ("openai", declare("openai", {"a": SCHEMA}) | {"web_search_options": {}}, ["web_search_options: web_search"]),
    ("responses", {"top_logprobs": 2, "text": {"verbosity": "low"}}, ["top_logprobs", "text.verbosity"]),
    (
        "responses",
        {"tools": [{"type": "web_search"}, {"type": "function", "name": "a"}], "previous_response_id": None},
        ["tools[0]: web_search"],
    ),
    ("anthropic", {"metadata": {"user_id": "u"}, "system": MARKED}, ["metadata", "cache_control"]),
    ("anthropic", {"tools": [{"name": "a", "input_schema": SCHEMA, "defer_loading": True}]}, ["tools.defer_loading"]),
    (
        "anthropic",
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}, {"name": "a"}]},
        ["tools[0]: web_search_20250305"],
    ),
    ("gemini", generation(responseLogprobs=True, logprobs=2), ["responseLogprobs", "logprobs"]),
    ("gemini", generation(responseModalities=["TEXT", "IMAGE"]), ["generationConfig.responseModalities: image"]),
    (
        "gemini",
        {
            "safetySettings": [],
            "tools": [{"googleSearch": {}, "urlContext": None, "functionDeclarations": [{"name": "a"}]}],
        },
        ["safetySettings", "tools[0]: googleSearch"],
    ),
]


@pytest.mark.parametrize(("client", "fields", "dropped"), HINTS)
def test_a_hint_is_dropped_and_listed(client, fields, dropped):
    for provider in others(client):
        trip = through(client, provider, fields)
        assert trip.dropped == dropped
        assert not any(having(trip.sent, name) for name in dropped)


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_plain_question_drops_nothing(client, provider):
    assert through(client, provider, stream=True).dropped == []


def user(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


STORED = {"fileData": {"mimeType": "application/pdf", "fileUri": "gs://bucket/a.pdf"}}
REFUSED = [
    ("openai", "anthropic", {"n": 2}, "n"),
    ("openai", "anthropic", {"modalities": ["audio"]}, "modalities"),
    ("openai", "anthropic", {"functions": [{"name": "a"}]}, "functions"),
    ("openai", "anthropic", user({"type": "file", "file": {"file_id": "file-1"}}), "messages[0].content[0]"),
    ("openai", "anthropic", user({"type": "hologram"}), "messages[0].content[0]"),
    ("openai", "anthropic", user({"type": "text", "text": 7}), "messages[0].content[0].text"),
    ("openai", "anthropic", {"temperature": "warm"}, "temperature"),
    ("openai", "anthropic", {"logit_bias": {"7": 1}}, "logit_bias"),
    ("openai", "responses", {"stop": "x" * 257}, "stop"),
    ("responses", "openai", {"conversation": {"id": "conv_1"}}, "conversation"),
    ("responses", "openai", {"background": True}, "background"),
    ("responses", "openai", {"input": [{"type": "hologram"}]}, "input[0]"),
    ("responses", "openai", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tools[0]"),
    ("responses", "openai", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools[0]"),
    ("anthropic", "openai", {"stop_sequences": list("abcde") * 13}, "stop_sequences"),
    ("anthropic", "openai", {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    (
        "anthropic",
        "openai",
        user({"type": "image", "source": {"type": "file", "file_id": "f"}}),
        "messages[0].content[0]",
    ),
    ("anthropic", "openai", {"messages": [{"role": "narrator", "content": "Hi."}]}, "messages[0].role"),
    ("gemini", "openai", {"cachedContent": "cachedContents/1"}, "cachedContent"),
    ("gemini", "openai", generation(candidateCount=2), "generationConfig.candidateCount"),
    ("gemini", "openai", generation(responseModalities=["AUDIO"]), "generationConfig.responseModalities"),
    ("gemini", "openai", {"contents": [{"parts": [STORED]}]}, "contents[0].parts[0]"),
    ("gemini", "responses", generation(stopSequences=["END"] * 65), "generationConfig.stopSequences"),
]


@pytest.mark.parametrize(("client", "provider", "fields", "field"), REFUSED, ids=[f"{c}-{f}" for c, *_, f in REFUSED])
def test_what_would_change_the_answer_is_refused_by_name(client, provider, fields, field):
    through(client, provider, fields).assert_refused(field)


@pytest.mark.parametrize("format", FORMATS)
def test_passthrough_refuses_and_drops_none_of_that(format):
    fields = {"previous_response_id": "resp_1", "cachedContent": "c", "functions": [{}], "mcp_servers": [{}]}
    trip = through(format, format, fields)
    assert fields.items() <= trip.sent.items() and trip.dropped == []
