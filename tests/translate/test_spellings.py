"""What real clients send beside their format's usual shapes, and what a provider's settings do to it."""

import json

import pytest

from tests.support import answers
from tests.support.questions import FORMATS, PAIRS
from tests.translate.rig import BASE_URL, having, others, send, through
from tests.translate.test_parameters import SCHEMA, effort, generation, limit
from tests.translate.transcripts import Called, Returned, Said, System, User, declare, declared, heard, spell

TURN = [System("Be brief."), User("Go."), Called("a", "weather", {"city": None}), Returned("a", "cold")]
NULLABLE = {"type": "object", "properties": {"city": {"default": None}}}
ON_EVERY_OBJECT = ("text", "data", "id", "name", "input", "image_url", "file", "tool_name", "content")


def padded(node, name=""):
    if isinstance(node, list):
        return list(map(padded, node))
    if not isinstance(node, dict) or node in (NULLABLE, {"city": None}) or name == "response":
        return node
    return dict.fromkeys(ON_EVERY_OBJECT) | {key: padded(each, key) for key, each in node.items()}


@pytest.mark.parametrize("client", FORMATS)
def test_null_fields_count_as_absent_except_in_schemas_and_arguments(client):
    fields, provider = spell(client, TURN) | declare(client, {"weather": NULLABLE}), others(client)[-1]
    sent = through(client, provider, {name: padded(value) for name, value in fields.items()}).sent
    assert sent == through(client, provider, fields).sent
    assert having(sent, "city") == [None, {"default": None}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", FORMATS)
@pytest.mark.parametrize("spelling", ["responses", "anthropic", "gemini"])
def test_another_formats_body_on_the_chat_route_gets_a_chat_answer(spelling, provider, stream):
    tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL}}}
    body = spell(spelling, TURN) | declare(spelling, {"weather": SCHEMA}) | {"model": "m", "stream": stream}
    trip = send(tables, "openai", body, [(200, provider, answers.TEXT)], stream=stream)
    assert heard(provider, trip.sent) == TURN and declared(provider, trip.sent) == {"weather": SCHEMA}
    assert trip.result.text == through("openai", provider).result.text


@pytest.mark.parametrize(
    ("choice", "meant"),
    [
        ({"type": "auto"}, "auto"),
        ({"type": "any"}, "required"),
        ({"type": "tool", "name": "a"}, {"type": "function", "function": {"name": "a"}}),
        ({"type": "function", "name": "a"}, {"type": "function", "function": {"name": "a"}}),
    ],
)
@pytest.mark.parametrize("spelling", ["openai", "responses", "anthropic"])
def test_other_formats_tools_and_choices_are_read_on_the_chat_route(spelling, choice, meant):
    sent = through("openai", "openai", declare(spelling, {"a": SCHEMA}) | {"tool_choice": choice}).sent
    assert (sent["tool_choice"], declared("openai", sent)) == (meant, {"a": SCHEMA})


def test_a_chat_servers_own_kinds_of_tool_pass_through():
    fields = {"tools": [{"type": "mcp", "name": "a"}, {"type": "function", "name": "b", "function": {"name": "b"}}]}
    assert through("openai", "openai", fields).sent["tools"] == fields["tools"]


def test_litellms_thinking_is_a_budget():
    fields = {"thinking": {"type": "enabled", "budget_tokens": 3000}}
    assert through("openai", "anthropic", fields).sent["thinking"] == fields["thinking"]


@pytest.mark.parametrize("wrap", [list, lambda formats: formats[0]])
def test_geminis_response_format_is_an_output_schema(wrap):
    schema = {"type": "object", "properties": {"my_name": {"type": "string"}}}
    fields = generation(responseFormat=wrap([{"text": {"mimeType": "APPLICATION_JSON", "schema": schema}}]))
    assert having(through("gemini", "openai", fields).sent, "schema") == [schema]


def test_anthropics_system_messages_change_tools_and_effort():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
    ]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "system", "content": "For one turn.", "clear_at": "next_user_message"},
        {"role": "user", "content": "More."},
        {"role": "system", "content": changes, "output_config": {"effort": "low"}},
    ]
    fields = declare("anthropic", {"a": SCHEMA, "b": SCHEMA}) | effort("anthropic", "high") | {"messages": messages}
    sent = through("anthropic", "openai", fields).sent
    assert (list(declared("openai", sent)), sent["reasoning_effort"]) == (["b", "c"], "low")
    assert heard("openai", sent) == [User("Go.\n\nMore.")]


def test_a_configuration_update_holds_from_then_on():
    a, b, c = ({"type": "function", "name": name} for name in "abc")
    fields = spell("responses", [User("Go.")]) | effort("responses", "low") | {"tools": [a, b]}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": {"add": [c], "remove": [a]}}
    fields["input"].append(update)
    sent = through("responses", "openai", fields).sent
    assert (list(declared("openai", sent)), sent["reasoning_effort"]) == (["b", "c"], "high")
    fields["input"].append({"type": "configuration_update", "tools": {"replace": [a]}})
    assert list(declared("openai", through("responses", "openai", fields).sent)) == ["a"]


def test_a_configuration_update_removes_a_whole_namespace():
    a = {"type": "function", "name": "a"}
    fields = spell("responses", [User("Go.")]) | {"tools": [a, {"type": "namespace", "name": "n", "tools": [a]}]}
    fields["input"].append({"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "n"}]}})
    assert list(declared("openai", through("responses", "openai", fields).sent)) == ["a"]


def test_a_presets_quirks_hold_in_passthrough():
    fields = spell("openai", [*TURN, Said("Cold."), User("Oh.")])
    fields["messages"][-2]["reasoning_content"] = "Hm."
    assert having(through("openai", "openai", fields, preset="deepseek").sent, "reasoning_content") == ["", "Hm."]
    trip = through("openai", "openai", fields, preset="mistral")
    assert not having(trip.sent, "reasoning_content") and trip.dropped == ["unsigned reasoning"]
    call, result = heard("openai", trip.sent)[2:4]
    assert call.id == result.id and len(call.id) == 9


@pytest.mark.parametrize("preset", ["deepseek", "mistral", "openai"])
def test_a_history_that_needs_no_quirk_keeps_its_bytes(preset):
    fields = spell("openai", [User("Zürich")])
    assert json.dumps(fields["messages"]).encode() in through("openai", "openai", fields, preset=preset).calls[0].body


def test_a_null_limit_does_not_hide_the_other():
    fields = {"max_tokens": 100, "max_completion_tokens": None}
    assert through("openai", "openai", fields, preset="openai").sent["max_completion_tokens"] == 100


THINKS = {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 4000}}}


@pytest.mark.parametrize("client", [client for client, provider in PAIRS if provider == "anthropic"])
@pytest.mark.parametrize(("tokens", "budget"), [(300, []), (3000, [1500]), (9000, [4000])])
def test_a_configured_budget_fits_the_requests_limit(client, tokens, budget):
    trip = through(client, "anthropic", limit(client, tokens), **THINKS)
    assert (trip.sent["max_tokens"], having(trip.sent, "budget_tokens")) == (tokens, budget)
    assert bool(trip.dropped) == (budget != [4000])


def test_configured_thinking_gives_way_to_a_forced_tool_and_sampling_to_it():
    forced = declare("openai", {"a": SCHEMA}) | {"tool_choice": "required"}
    assert "thinking" not in through("openai", "anthropic", forced, **THINKS).sent
    assert through("openai", "anthropic", {"temperature": 0}, **THINKS).dropped == ["temperature"]


def test_configured_thinking_replaces_another_kind():
    high = effort("openai", "high")
    sent = through("openai", "anthropic", high, extra_body={"thinking": {"type": "disabled"}}).sent
    assert sent["thinking"] == {"type": "disabled"}
    extra = generation(thinkingConfig={"thinkingBudget": 500})
    sent = through("openai", "gemini", high, model="gemini-3-pro", extra_body=extra).sent
    assert having(sent, "thinkingBudget") == [500] and not having(sent, "thinkingLevel")
