"""Tool calls in replies: whole, in order and under their own names, however the provider cut them up."""

import json
import re

import pytest

from tests.support import answers
from tests.support.questions import FORMATS
from tests.translate.rig import CROSS, STOP, chat_call, chunk, completion, having, message, others, response, through
from tests.translate.transcripts import Called, Returned, User, continued, declare, declared, heard, spell

OSLO, ROME = '{"city":"Oslo"}', '{"city":"Rome"}'
SCHEMA = {"type": "object", "properties": {}}


def begin(arguments, id=None, **index):
    return chunk(tool_calls=[chat_call(arguments, id) | index])


def more(arguments, **fields):
    return chunk(tool_calls=[{"function": {"arguments": arguments}, **fields}])


def cities(trip):
    return [(call.name, call.arguments["city"]) for call in trip.result.calls]


@pytest.mark.parametrize("provider", others("openai"))
def test_a_chat_client_gets_calls_numbered_from_zero_and_named_once(provider):
    events = through("openai", provider, reply=answers.CALLS, stream=True).events
    deltas = [delta for deltas in having(events, "tool_calls") for delta in deltas]
    indexes = [delta["index"] for delta in deltas]
    assert indexes == sorted(indexes) and set(indexes) == {0, 1}
    for position, delta in enumerate(deltas):
        first = position == indexes.index(delta["index"])
        assert ["id" in delta, "type" in delta, "name" in delta["function"]] == [first] * 3


SHAPES = {
    "one index": [begin(OSLO, "a", index=0), begin(ROME[:4], "b", index=0), more(ROME[4:], index=0)],
    "no index": [begin(OSLO[:4], "a"), more(OSLO[4:]), begin(ROME[:4], "b"), more(ROME[4:])],
    "index -1": [begin(OSLO, "a", index=-1), begin(ROME, "b", index=-1)],
    "no id": [begin(OSLO, index=0), begin(ROME, index=1)],
    "no id, one index": [begin(OSLO, index=0), begin(ROME, index=0)],
    "one id": [begin(OSLO, "a", index=0), begin(ROME, "a", index=1)],
    "id and name repeated": [begin(OSLO[:4], "a", index=0), begin(OSLO[4:], "a", index=0), begin(ROME, "b", index=1)],
    "interleaved by id": [begin(OSLO[:4], "a"), begin(ROME[:4], "b"), more(OSLO[4:], id="a"), more(ROME[4:], id="b")],
    "name after arguments": [more(OSLO[:4], index=0), begin(OSLO[4:], index=0), begin(ROME, "b", index=1)],
    "an empty stub first": [more("", id="", index=0), begin(OSLO, "a", index=0), begin(ROME, "b", index=1)],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("client", "stream"), [("openai", False), *((client, True) for client in others("openai"))])
def test_two_calls_stay_two_however_a_chat_server_marks_them(client, stream, shape):
    trip = through(client, "openai", reply=[*SHAPES[shape], STOP], stream=stream)
    assert cities(trip) == [("weather", "Oslo"), ("weather", "Rome")]
    assert len({call.id for call in trip.result.calls if call.id}) == 2
    assert trip.result.stop == "calls"


@pytest.mark.parametrize("client", others("openai"))
def test_interleaved_fragments_become_whole_blocks_one_after_another(client):
    events = [begin(OSLO[:5], "a", index=0), begin(ROME[:5], "b", index=1), chunk(content="Wait.")]
    trip = through(
        client, "openai", reply=[*events, more(OSLO[5:], index=0), more(ROME[5:], index=1), STOP], stream=True
    )
    assert (cities(trip), trip.result.text) == ([("weather", "Oslo"), ("weather", "Rome")], "Wait.")


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_text_and_arguments_do_not_wait_for_the_end(client, provider):
    frames = answers.stream(provider, answers.Answer(("Hel",), calls=answers.CALLS.calls[:1], stop="calls")).cut
    last = next(index for index, frame in enumerate(frames) if b"city" in frame)
    trip = through(client, provider, reply=frames[: last + 1], stream=True)
    assert trip.result.error and trip.result.text == "Hel"
    assert (b"city" in trip.body) == (client != "gemini")  # which takes only whole calls


@pytest.mark.parametrize("client", others("anthropic"))
def test_a_call_whose_only_fragment_is_empty_has_an_empty_object(client):
    events = [
        {"type": "message_start", "message": message(stop_reason=None)},
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": {"type": "tool_use", "id": "a", "name": "clock", "input": {}},
        },
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": ""}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    ]
    assert through(client, "anthropic", reply=events, stream=True).result.calls == [("a", "clock", {})]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", others("openai"))
def test_empty_arguments_become_an_empty_object(client, stream):
    assert through(client, "openai", reply=[begin("", "a"), STOP], stream=stream).result.calls == [("a", "weather", {})]


@pytest.mark.parametrize("provider", others("anthropic"))
def test_a_reply_with_a_call_stops_for_tools_whatever_the_provider_said(provider):
    reply = answers.Answer(calls=answers.CALLS.calls, stop="end")
    assert through("anthropic", provider, reply=reply).json["stop_reason"] == "tool_use"


@pytest.mark.parametrize("last", [begin(ROME[:9], "b"), begin("", "b"), chunk(tool_calls=[{"id": "b", "index": 1}])])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", others("openai"))
def test_running_out_of_tokens_inside_a_call_stays_a_length_ending(client, stream, last):
    result = through(client, "openai", reply=[begin(OSLO, "a"), last, chunk("length")], stream=stream).result
    assert (result.stop, result.calls[0].arguments) == ("length", {"city": "Oslo"})
    if client == "gemini" or (client == "anthropic" and not stream):
        assert len(result.calls) == 1


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '["Oslo"]', "null", OSLO + ROME])
def test_arguments_that_are_no_object_are_never_repaired(arguments):
    reply = completion("tool_calls", tool_calls=[chat_call(arguments)])
    assert through("responses", "openai", reply=reply).json["output"][0]["arguments"] == arguments
    for client in ("anthropic", "gemini"):
        for stream in (False, True):
            assert "not a JSON object" in through(client, "openai", reply=reply, stream=stream).result.error


@pytest.mark.parametrize("provider", ["anthropic", "gemini"])
def test_past_arguments_that_are_no_object_are_wrapped_where_one_is_needed(provider):
    fields = spell("openai", [User("Go."), Called("a", "weather", ["Oslo"]), Returned("a", "ok")])
    assert heard(provider, through("openai", provider, fields).sent)[1].arguments == {"invalid_arguments": '["Oslo"]'}


@pytest.mark.parametrize(("client", "stream"), [("openai", True), *((client, False) for client in others("openai"))])
def test_objects_whose_fields_are_all_empty_count_as_absent(client, stream):
    blank = {"audio": {"id": "", "expires_at": 0}, "function_call": {"name": "", "arguments": ""}, "refusal": ""}
    reply = completion("", tool_calls=[chat_call(OSLO) | {"custom": {"name": "", "input": ""}}], **blank)
    trip = through(client, "openai", reply=reply, stream=stream)
    assert (cities(trip), trip.result.text, trip.dropped) == ([("weather", "Oslo")], "", [])
    sent = through("openai", "anthropic", continued("openai", reply)).sent
    assert heard("anthropic", sent)[1] == Called("a", "weather", {"city": "Oslo"})


def test_a_call_in_the_older_shape_is_a_call():
    events = [chunk(function_call={"name": "weather", "arguments": ""}), chunk(function_call={"arguments": OSLO})]
    assert cities(through("anthropic", "openai", reply=[*events, chunk("function_call")])) == [("weather", "Oslo")]


@pytest.mark.parametrize("id", [{}, {"id": "same"}])
def test_items_that_come_only_in_the_final_response_all_count(id):
    items = [{"type": "function_call", "call_id": a, "name": "weather", "arguments": a, **id} for a in (OSLO, ROME)]
    trip = through("openai", "responses", reply=[{"type": "response.completed", "response": response(*items)}])
    assert cities(trip) == [("weather", "Oslo"), ("weather", "Rome")]


def sent_ids(client, provider, *ids, **settings):
    items = [User("Go."), *(Called(id, "weather", {}) for id in ids), *(Returned(id, id) for id in ids)]
    items = heard(provider, through(client, provider, spell(client, items), **settings).sent)
    results = {item.id: item.text for item in items if isinstance(item, Returned)}
    assert list(results.values()) == list(ids)
    return list(results)


def test_an_id_that_anthropic_refuses_gets_the_same_alias_on_every_request():
    aliases = sent_ids("openai", "anthropic", "functions.Bash:0", "a.b", "a:b", "a_b")
    assert aliases[3] == "a_b"
    assert sent_ids("responses", "anthropic", "a:b", "functions.Bash:0") == [aliases[2], aliases[0]]


@pytest.mark.parametrize("provider", ["openai", "responses"])
def test_long_ids_that_differ_only_at_the_end_stay_distinct(provider):
    assert len(set(sent_ids("anthropic", provider, "x" * 64 + "a", "x" * 64 + "b"))) == 2


def test_a_provider_with_short_ids_gets_nine_letters_or_digits():
    own, other = sent_ids("anthropic", "openai", "Ab3dE6gH9", "toolu_1", short_call_ids=True)
    assert own == "Ab3dE6gH9" and re.fullmatch("[A-Za-z0-9]{9}", other)


def test_an_id_that_comes_again_in_a_later_turn_is_made_unique():
    step = [Called("call_0", "weather", {}), Returned("call_0", "ok")]
    items = heard("anthropic", through("openai", "anthropic", spell("openai", [User("Go."), *step, *step])).sent)
    assert items[1].id == "call_0" != items[3].id


@pytest.mark.parametrize("id", ["functions.Bash:0", "functions.mcp__a_server_with_a_long_name__read:12"])
@pytest.mark.parametrize("client", others("openai"))
def test_an_id_returns_to_its_maker_as_it_was(client, id):
    first = through(client, "openai", reply=completion(tool_calls=[chat_call("{}", id)]), model="kimi-k2")
    sent = through(client, "openai", continued(client, first.json), model="kimi-k2").sent
    assert having(sent, "id") == having(sent, "tool_call_id") == [id]


def forcing(client, name):
    if client == "gemini":
        return {"toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [name]}}}
    named = {"function": {"name": name}} if client == "openai" else {"name": name}
    return {"tool_choice": {"type": "tool" if client == "anthropic" else "function", **named}}


def calling_the_first_tool(provider, arguments):
    return lambda sent: answers.Answer(calls=(answers.Call("b", next(iter(declared(provider, sent))), arguments),))


@pytest.mark.parametrize("name", ["a.b", "1a", "n" * 65, "wetter für"])
@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_tool_has_a_legal_name_for_the_provider_and_its_own_for_the_client(client, provider, name):
    fields = spell(client, [User("Go."), Called("a", name, {}), Returned("a", "ok")]) | forcing(client, name)
    fields |= declare(client, {name: SCHEMA, name + "x": SCHEMA, "a_b": SCHEMA})
    trip = through(client, provider, fields, calling_the_first_tool(provider, {}), stream=True)
    alias, *_ = names = list(declared(provider, trip.sent))
    legal = r"[A-Za-z_][\w.:-]{0,63}" if provider == "gemini" else r"[\w-]{1,64}"
    assert len(names) == 3 and all(re.fullmatch(legal, each, re.ASCII) for each in names)
    assert (alias == name) == bool(re.fullmatch(legal, name, re.ASCII))
    assert heard(provider, trip.sent)[1].name == alias
    assert forcing(provider, alias).items() <= trip.sent.items()
    assert [call.name for call in trip.result.calls] == [name]


def test_a_name_that_is_only_in_the_history_is_restored_too():
    def again(sent):
        return completion(tool_calls=sent["messages"][1]["tool_calls"])

    fields = spell("anthropic", [User("Go."), Called("a", "a.b", {}), Returned("a", "ok")])
    assert through("anthropic", "openai", fields, again).result.calls[0].name == "a.b"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", others("responses"))
def test_a_free_text_tool_in_a_namespace_is_called_in_the_kind_that_declared_it(provider, stream):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: LINE+"}}
    tools = {"type": "additional_tools", "tools": [{"type": "namespace", "name": "files", "tools": [patch]}]}
    fields = {"input": [tools, {"role": "user", "content": "Go."}]}
    trip = through("responses", provider, fields, calling_the_first_tool(provider, {"input": "+ a\n"}), stream=stream)
    assert "start: LINE+" in json.dumps(trip.sent)
    [item] = (trip.events[-1]["response"] if stream else trip.json)["output"]
    assert [item[name] for name in ("type", "namespace", "name", "input")] == [
        "custom_tool_call",
        "files",
        "patch",
        "+ a\n",
    ]
    fields["input"] += [item, {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "ok"}]
    call = heard(provider, through("responses", provider, fields).sent)[1]
    assert (call.name, call.arguments) == ("files__patch", {"input": "+ a\n"})


CHOICES = {  # auto, none, required
    "openai": [{"tool_choice": mode} for mode in ("auto", "none", "required")],
    "responses": [{"tool_choice": mode} for mode in ("auto", "none", "required")],
    "anthropic": [{"tool_choice": {"type": mode}} for mode in ("auto", "none", "any")],
    "gemini": [{"toolConfig": {"functionCallingConfig": {"mode": mode}}} for mode in ("AUTO", "NONE", "ANY")],
}


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_tool_choice_keeps_its_meaning(client, provider):
    for given, expected in zip(CHOICES[client], CHOICES[provider], strict=True):
        assert expected.items() <= through(client, provider, given | declare(client, {"a": SCHEMA})).sent.items()


def test_a_list_of_allowed_tools_narrows_the_declarations():
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}} for name in "ac"]}
    fields = declare("openai", dict.fromkeys("abc", SCHEMA))
    sent = through(
        "openai", "anthropic", fields | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    ).sent
    assert (list(declared("anthropic", sent)), sent["tool_choice"]) == (["a", "c"], {"type": "any"})


def test_one_call_at_a_time_carries_over_or_is_listed():
    fields = declare("openai", {"a": SCHEMA}) | {"parallel_tool_calls": False}
    choice = through("openai", "anthropic", fields).sent["tool_choice"]
    assert choice == {"type": "auto", "disable_parallel_tool_use": True}
    assert through("openai", "gemini", fields).dropped == ["parallel_tool_calls"]
    back = declare("anthropic", {"a": SCHEMA}) | {"tool_choice": choice}
    assert through("anthropic", "responses", back).sent["parallel_tool_calls"] is False


@pytest.mark.parametrize("client", FORMATS)
def test_forcing_a_tool_that_is_not_declared_is_refused(client):
    [field] = fields = forcing(client, "b")
    through(client, others(client)[0], fields | declare(client, {"a": SCHEMA})).assert_refused(field)
