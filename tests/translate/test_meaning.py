"""What a provider is sent means what the client asked, and what is left out is listed."""

import base64
import json
import random
import sys

import pytest

from sseproxy.core.errors import CallerError
from sseproxy.core.model import JsonOutput, Request, Tool
from sseproxy.formats import schemas
from sseproxy.formats.failures import is_about_the_target
from sseproxy.formats.gemini.wire import json_schema
from sseproxy.upstream.client import broken
from tests.support import answers
from tests.support.questions import FORMATS
from tests.translate.rig import (
    BASE_URL,
    asked,
    candidate,
    chat_call,
    completion,
    having,
    message,
    send,
    through,
    values,
)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
MAP = {"type": "object", "additionalProperties": {"type": "integer"}}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(12)).decode()
CLAUDE = "claude-sonnet-4-6"
JSON_REPLY = message({"type": "text", "text": '{"a": 1}'})
CONVERSE = {"output": {"message": {"content": [{"text": '{"city": "x"}'}]}}, "stopReason": "end_turn"}


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def output(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "o", "schema": schema, **more}}}


def function(schema=CITY, **more):
    return {"tools": [{"type": "function", "function": {"name": "weather", "parameters": schema, **more}}]}


def after_a_call(result, *beside):
    call = {"type": "tool_use", "id": "t", "name": "weather", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "t", "content": [result]}
    turns = [user(text("Go.")), {"role": "assistant", "content": [call]}, user(answer, *beside)]
    return {"messages": turns, "tools": [{"name": "weather", "input_schema": CITY}]}


def attachment(kind, mime, data=PNG):
    return {"type": kind, "source": {"type": "base64", "media_type": mime, "data": data}}


# Every object in these bodies is the format's own, not the user's data.
BODIES = {
    "openai": {
        "messages": [user(text("Hi."), {"type": "image_url", "image_url": {"url": "https://a.invalid/a.png"}})],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "reasoning": {"effort": "low"},
        "response_format": {"type": "text", "json_schema": {"name": "o"}},
    },
    "anthropic": {
        "system": [text("Be brief.")],
        "messages": [user(text("Hi."), attachment("document", "application/pdf", "AAAA"))],
        "tools": [{"name": "f"}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
    },
    "responses": {
        "input": [user({"type": "input_text", "text": "Hi."})],
        "tools": [{"type": "function", "name": "f"}],
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "text"}},
    },
    "gemini": {
        "contents": [{"parts": [{"text": "Hi."}, {"inlineData": {"mimeType": "image/png", "data": PNG}}]}],
        "tools": [{"functionDeclarations": [{"name": "f"}]}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        "generationConfig": {"thinkingConfig": {"thinkingBudget": 2000}},
    },
}


@pytest.mark.parametrize("client", BODIES)
def test_an_unknown_field_of_any_object_is_listed(client):
    body = json.loads(json.dumps(BODIES[client]))
    objects = [each for each in values(body) if isinstance(each, dict)]
    for number, each in enumerate(objects):
        each[f"novel{number}x"] = True
    trip = through(
        client, "anthropic" if client == "openai" else "openai", body, completion(content="Hi.") | JSON_REPLY
    )
    assert [number for number in range(len(objects)) if f"novel{number}x" not in str(trip.record.dropped)] == []
    assert "novel" not in str(trip.sent)


@pytest.mark.parametrize(
    ("client", "field", "value"),
    [
        ("anthropic", "thread", {"type": "create"}),
        ("anthropic", "resumption", {"type": "enabled", "token": "t"}),
        ("anthropic", "compaction", {"type": "summarize"}),
        ("anthropic", "inference_geo", "us"),
        ("gemini", "continuationToken", "dA=="),
        ("openai", "guided_regex", "a+"),
    ],
)
def test_state_and_restrictions_are_refused(client, field, value):
    through(client, "responses", {field: value}).assert_refused(field)


def test_a_summary_replaces_what_came_before_it():
    blocks = [
        {"type": "compaction", "content": "Tides."},
        {"type": "fallback"},
        {"type": "mcp_tool_listing"},
        text("So."),
    ]
    turns = [user(text("Long ago.")), {"role": "assistant", "content": blocks}, user(text("Now?"))]
    trip = through("anthropic", "openai", {"messages": turns})
    assert [each["content"] for each in trip.sent["messages"]] == ["Tides.", "So.", "Now?"]
    assert trip.dropped == ["fallback", "mcp_tool_listing"]


@pytest.mark.parametrize("schema", [{"type": "object"}, MAP, {"type": "object", "properties": {"a": {}}}])
def test_a_schema_that_claude_cannot_hold_goes_in_words(schema):
    trip = through("openai", "anthropic", output(schema), JSON_REPLY, model=CLAUDE)
    assert "output_config" not in trip.sent
    assert json.dumps(schema, separators=(",", ":")) in trip.sent["system"][0]["text"]


def test_converse_gets_its_subset_and_the_description():
    sent = through("openai", "converse", output(CITY, description="In French."), CONVERSE).sent
    [schema] = having(sent, "schema")
    assert json.loads(schema) == CITY | {"additionalProperties": False, "description": "In French."}


def test_strict_tools_stay_strict():
    assert through("openai", "anthropic", function(strict=True), model=CLAUDE).sent["tools"][0]["strict"] is True
    assert having(through("openai", "gemini", function(strict=True)).sent, "mode") == ["VALIDATED"]
    assert through("openai", "anthropic", function(MAP, strict=True), model=CLAUDE).dropped == ["tools.strict"]


@pytest.mark.parametrize(
    ("provider", "model", "name", "value", "dropped"),
    [
        ("gemini", "gemini-2.5-flash", "thinkingBudget", 0, []),
        ("gemini", "gemini-3-pro", "thinkingLevel", "LOW", ["reasoning effort, sent as low"]),
        ("responses", "gpt-5.6", "effort", "none", []),
        ("responses", "gpt-5.6", "temperature", 0.5, []),
        ("openai", "deepseek-chat", "thinking", {"type": "disabled"}, []),
    ],
)
def test_thinking_is_turned_off_as_far_as_it_can_be(provider, model, name, value, dropped):
    trip = through("anthropic", provider, {"thinking": {"type": "disabled"}, "temperature": 0.5}, model=model)
    assert (having(trip.sent, name), trip.dropped) == ([value], dropped)


def test_what_a_model_takes_is_carried():
    assert having(
        through("openai", "converse", {"reasoning_effort": "high"}, CONVERSE, model="qwen.qwen3-32b-v1:0").sent,
        "reasoning_config",
    ) == ["high"]
    assert having(
        through("openai", "gemini", {"reasoning_effort": "xhigh"}, model="gemini-2.5-pro").sent, "thinkingBudget"
    ) == [32768]
    assert having(through("openai", "anthropic", {"reasoning": {"enabled": True}}, model=CLAUDE).sent, "effort") == [
        "medium"
    ]
    wanted = {"output_config": {"format": {"type": "json_schema", "schema": CITY}}}
    sent = through(
        "anthropic", "openai", wanted, completion(content='{"city": "x"}'), model="deepseek-ai/DeepSeek-V4-Pro"
    ).sent
    assert sent["response_format"]["type"] == "json_schema"


def test_a_search_keeps_its_domains_or_is_refused():
    search = {"tools": [{"type": "web_search", "blocked_domains": ["a.invalid"]}]}
    assert having(through("openai", "vertex", search).sent, "excludeDomains") == [["a.invalid"]]
    through("openai", "gemini", search).assert_refused("tools[0]")


def test_a_cache_key_is_carried_or_made_from_the_opening():
    def key(*said, **fields):
        body = {
            "input": [
                {"role": role, "content": words}
                for role, words in zip(("user", "assistant", "user"), said, strict=False)
            ]
        }
        return through("responses", "openai", body | fields, preset="openai").sent["prompt_cache_key"]

    assert key("A", prompt_cache_key="mine") == "mine"
    assert key("A") == key("A", "B", "C") != key("B")


def test_the_clients_cache_marks_are_carried():
    mark = {"type": "ephemeral", "ttl": "1h"}
    trip = through(
        "openai", "anthropic", {"messages": [user(text("A", cache_control=mark), text("B"))]}, cache_marks=True
    )
    assert (trip.sent["messages"][0]["content"], trip.dropped) == ([text("A", cache_control=mark), text("B")], [])


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_a_cap_is_listed(client):
    assert through(client, "openai", {"max_tokens": 99}, max_output_tokens=20).dropped == ["output limit, sent as 20"]
    assert (
        through(client, "openai", {"max_tokens": 32000}, preset="deepseek", model="deepseek-chat").sent["max_tokens"]
        == 32000
    )


@pytest.mark.parametrize(
    ("label", "data", "sent"), [("image/jpeg", PNG, "image/png"), ("image/jpg", "AAAA", "image/jpeg")]
)
def test_a_picture_has_the_label_of_its_bytes(label, data, sent):
    turn = user({"type": "image_url", "image_url": {"url": f"data:{label};base64,{data}"}})
    assert having(through("openai", "anthropic", {"messages": [turn]}).sent, "media_type") == [sent]


def test_only_a_past_picture_gives_way_to_a_note():
    def refused_once(fields):
        tables = {"providers": {"p": {"format": "openai", "base_url": BASE_URL}}}
        refusal = (400, "openai", {"error": {"message": "This model does not support image input."}})
        return send(tables, "anthropic", asked("anthropic", fields), [refusal, (200, "openai", answers.TEXT)])

    picture = attachment("image", "image/png")
    trip = refused_once(after_a_call(picture))
    assert trip.dropped == ["past pictures"] and PNG not in str(trip.sent)
    assert refused_once(after_a_call(picture, picture)).status == 400


def test_an_array_gets_items():
    schema = {"type": "object", "properties": {"a": {"anyOf": [{"type": ["array", "null"]}]}}}
    assert having(through("openai", "responses", function(schema)).sent, "items") == [{}]


def test_old_gemini_gets_a_schema_beside_tools_in_words():
    sent = through(
        "openai", "gemini", function() | output(CITY), candidate({"text": "{}"}), model="gemini-2.5-flash"
    ).sent
    assert not having(sent, "responseMimeType") and "city" in str(sent["systemInstruction"])


def test_audio_and_buckets_reach_those_that_take_them():
    audio = {"input": [user({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}})]}
    assert having(through("responses", "gemini", audio).sent, "mimeType") == ["audio/mp3"]
    google, amazon = ({"messages": [user({"type": "image_url", "image_url": f"{s}://b/a.png"})]} for s in ("gs", "s3"))
    assert having(through("openai", "vertex", google).sent, "fileUri") == ["gs://b/a.png"]
    assert having(through("openai", "converse", amazon, CONVERSE).sent, "uri") == ["s3://b/a.png"]
    for provider in ("anthropic", "responses", "vertex"):
        through("openai", provider, amazon).assert_refused("messages[0].content[0]")


def test_tuned_models_have_their_own_paths():
    [call] = through("openai", "gemini", model="tunedModels/mine").calls
    assert call.url == f"{BASE_URL}/v1beta/tunedModels/mine:generateContent"
    [call] = through("openai", "vertex", model="projects/other/locations/x/endpoints/7", project="p").calls
    assert call.url == f"{BASE_URL}/v1/projects/p/locations/global/endpoints/7:generateContent"


def test_results_stand_apart_on_converse():
    turns = through("anthropic", "converse", after_a_call(text("A"), text("B")), CONVERSE, model="writer.palmyra").sent
    assert [list(block) for block in turns["messages"][2]["content"]] == [["toolResult"]]
    pdf = after_a_call(attachment("document", "application/pdf", "AAAA"))
    sent = through("anthropic", "converse", pdf, CONVERSE, model="amazon.nova-pro-v1:0").sent
    assert having(sent, "document") and not having(having(sent, "toolResult"), "document")


def test_one_call_at_a_time_holds_where_the_provider_has_no_such_setting():
    calls = [{"functionCall": {"name": "weather", "args": {"city": city}}} for city in "AB"]
    trip = through("openai", "gemini", function() | {"parallel_tool_calls": False}, candidate(*calls))
    assert having(trip.json, "arguments") == ['{"city":"A"}']


def test_openai_gets_no_item_id_that_it_would_refuse():
    reply = completion("tool_calls", tool_calls=[chat_call('{"input": "x"}', name="edit")])
    [item] = through("responses", "openai", {"tools": [{"type": "custom", "name": "edit"}]}, reply).json["output"]
    assert item["id"].startswith("ctc_")
    sent = through("responses", "responses", {"input": [item, item | {"id": "fc_1"}]}, preset="openai-responses").sent
    assert having(sent, "id") == [item["id"]]


@pytest.mark.parametrize(
    "words", ["Invalid model: m", "invalid model ID", "Invalid model 'm'. See", "The supported API model names are a"]
)
def test_an_unknown_model_is_the_targets_fault(words):
    assert is_about_the_target("", words)
    assert not is_about_the_target("", f"Bad stop: {words}")


def test_a_models_broken_call_moves_on():
    tables = {"providers": {"p": {"format": "openai", "base_url": BASE_URL}}, "models": {"m": ["p/a", "p/b"]}}
    replies = [(400, "openai", {"error": {"message": "No.", "code": "tool_use_failed"}}), (200, "openai", answers.TEXT)]
    assert send(tables, "openai", asked("openai", {}), replies).status == 200


def test_a_dropped_connection_is_told_in_plain_words():
    assert broken(ValueError()).message.endswith("(the connection ended early).")


def test_a_streamed_compaction_is_counted_once_and_not_shown():
    compaction = {"type": "compaction", "input_tokens": 100, "cache_read_input_tokens": 5000}
    last = {"input_tokens": 200, "cache_read_input_tokens": 0, "output_tokens": 7}
    events = [
        {"type": "message_start", "message": message(text("Hi."), stop_reason=None, cache_read_input_tokens=5000)},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": last | {"iterations": [compaction, last | {"type": "message"}]},
        },
        {"type": "message_stop"},
    ]
    trip = through("openai", "anthropic", reply=events, stream=True)
    assert (trip.record.tokens.input, having(trip.events, "prompt_tokens")) == (5300, [200])


@pytest.mark.parametrize("provider", FORMATS)
@pytest.mark.parametrize("client", FORMATS)
def test_a_models_table_fills_in_what_a_request_lacks(client, provider):
    def sent(fields):
        table = {"targets": ["p/x"], "reasoning_effort": "none", "temperature": 0.25, "max_output_tokens": 777}
        tables = {"providers": {"p": {"format": provider, "base_url": BASE_URL}}, "models": {"m": table}}
        body = {name: value for name, value in asked(client, {}).items() if name != "max_tokens"} | fields
        return list(values(send(tables, client, body, [(200, provider, answers.TEXT)]).sent))

    off = {"anthropic": "disabled", "gemini": 0}.get(provider, "none")
    assert all(each in sent({}) for each in (0.25, 777, off))
    own = {
        "openai": {"temperature": 0.5, "max_completion_tokens": 5000, "reasoning_effort": "low"},
        "responses": {"temperature": 0.5, "max_output_tokens": 5000, "reasoning": {"effort": "low"}},
        "anthropic": {"temperature": 0.5, "max_tokens": 5000, "output_config": {"effort": "low"}},
        "gemini": {
            "generation_config": {
                "temperature": 0.5,
                "max_output_tokens": 5000,
                "thinking_config": {"thinking_budget": 2000},
            }
        },
    }
    kept = sent(own[client])
    assert 5000 in kept and not any(each in kept for each in (0.25, 777, off))


def test_a_schema_past_the_stated_depth_is_refused():
    schema = {"type": "string"}
    for _ in range(schemas.MAX_DEPTH - 1):
        schema = {"type": "array", "items": schema}
    assert through("openai", "gemini", function(schema)).status == 200
    through("openai", "gemini", function({"items": schema})).assert_refused("tools")


def grown(rng, depth):
    """A chain of a few keywords, under definitions that each refer to the next one twice."""
    keywords = rng.sample(["items", "prefixItems", "anyOf", "oneOf", "allOf", "not", "properties", "$defs"], 2)
    schema = {"type": "string", "pattern": '"\\'}
    for _ in range(depth):
        name = rng.choice(keywords)
        inner = {"p": schema} if name in ("properties", "$defs") else schema if name in ("items", "not") else [schema]
        schema = {"type": "array", "minimum": 1, "anyOf": [{"type": "null"}], name: inner}
    definitions = {
        f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2, "properties": {f"p{n}": {"type": "null"}}}
        for n in range(depth)
    }
    return {
        "type": "object",
        "properties": {"a": schema},
        "oneOf": [{"$ref": "#/$defs/d0"}] * depth,
        "$defs": definitions,
    }


def constrained(schema):
    request = Request(json_output=JsonOutput(schema=schema))
    schemas.constrain_output(request)
    schemas.constrain_output(request)  # as the profile and then the format do
    schemas.constrain_tool(request, tool := Tool(name="t", schema=schema))
    return [request.system, request.json_output.schema, tool.schema]


WALKS = [constrained, schemas.as_strict, schemas.without_top_union, schemas.add_missing_items, json_schema]


@pytest.mark.parametrize("seed", range(25))
def test_each_schema_walk_is_linear_in_steps_and_output(seed):
    rng = random.Random(seed)
    text = json.dumps(grown(rng, rng.randint(10, 40)))
    steps = 0

    def count(*_):
        nonlocal steps
        steps += 1
        if steps > 40 * len(text):
            raise CallerError(400, "too many steps")

    for walk in WALKS:
        steps, schema = 0, json.loads(text)
        sys.setprofile(count)
        try:
            result = walk(schema)
        finally:
            sys.setprofile(None)
        assert len(json.dumps([result, schema])) < 8 * len(text)
