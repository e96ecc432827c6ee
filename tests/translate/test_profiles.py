"""Each family of models gets only what it takes."""

import json

import msgspec
import pytest

import sseproxy
from sseproxy.core.jsontext import without
from sseproxy.core.profile import Profile
from sseproxy.providers.profiles import profile_for, rules
from tests.support import answers
from tests.translate.rig import BASE_URL, asked, having, message, others, send, through
from tests.translate.test_parameters import effort, generation, output
from tests.translate.transcripts import Called, Returned, Said, System, User, declare, declared, heard, spell

OBJECT = {"type": "object", "properties": {}}
BOUNDED = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 17}}, "required": ["n"]}
MARK = {"type": "ephemeral", "ttl": "1h"}
FORCED = declare("openai", {"weather": OBJECT, "clock": OBJECT}) | {"tool_choice": "required"}


def profile(model, **table):
    tables = {"providers": {"p": {"format": "openai", "base_url": BASE_URL, **table}}}
    return profile_for(sseproxy.Config.from_dict(tables).providers["p"], model)


def test_every_rule_is_a_valid_profile():
    for rule in rules():
        settings = without(rule, "models", "presets")
        assert settings and msgspec.convert(settings, Profile)  # which raises on an unknown key or value


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("claude-sonnet-4-5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("claude-sonnet-4-6", "anthropic/claude-sonnet-4.6"),
        ("claude-sonnet-4-0", "claude-sonnet-4@20250514"),
        ("claude-opus-5", "arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-opus-5-v1:0"),
        ("claude-sonnet-4-5", "claude-4.5-sonnet-thinking"),
        ("claude-opus-4-1", "databricks-claude-opus-4-1"),
        ("gpt-5.5", "openai/GPT-5.5-2026-04-23"),
        ("gpt-oss-120b", "openai.gpt-oss-120b-1:0"),
        ("gpt-4o", "ft:gpt-4o-2024-08-06:team::abc"),
        ("gemini-2.5-pro", "models/gemini-2.5-pro-preview-06-05"),
    ],
)
def test_a_clouds_spelling_finds_the_same_profile(name, spelling):
    assert profile(spelling) == profile(name) != Profile()


@pytest.mark.parametrize(
    ("unknown", "newest"),
    [
        ("claude-opus-12", "claude-opus-5-6"),
        ("claude-sonnet-6-4", "claude-opus-5-6"),
        ("claude-saga-7", "claude-fable-5-2"),
        ("gpt-5.10", "gpt-6-sol"),
        ("gpt-11-sol", "gpt-6-sol"),
        ("gemini-10-pro", "gemini-4-argon"),
        ("gemini-flash-latest", "gemini-4-argon"),
    ],
)
def test_an_unknown_model_is_treated_as_its_familys_newest(unknown, newest):
    assert profile(unknown, preset="openai") == profile(newest, preset="openai")


@pytest.mark.parametrize(
    ("preset", "model", "prefill"),
    [
        ("anthropic", "claude-haiku-4-5", "plain"),
        ("anthropic", "claude-opus-4-6", "no"),
        ("gemini", "gemini-3.5-flash", "plain"),
        ("gemini", "gemini-3.5-flash-lite", "no"),
        ("mistral", "mistral-large-latest", "prefix"),
        ("vllm", "mistral-large-latest", "continue_final_message"),
        ("llamacpp", "m", "plain"),
        (None, "kimi-k3", "partial"),
        ("openrouter", "moonshotai/kimi-k3", "no"),
    ],
)
def test_who_takes_a_prefill(preset, model, prefill):
    assert profile(model, preset=preset).prefill == prefill


def test_a_providers_table_overrides_single_keys():
    tables = {"claude-*": {"efforts": ["low"], "prefill": "plain"}, "*-opus-*": {"prefill": "prefix"}}
    got = profile("eu.anthropic.claude-opus-5", profiles=tables)
    assert (got.efforts, got.prefill, got.thinking) == (("low",), "prefix", "adaptive")


@pytest.mark.parametrize(("table", "words"), [({"prefill": "yes"}, "prefill: invalid"), ({"effort": []}, "effort")])
def test_a_wrong_override_stops_the_start(table, words):
    with pytest.raises(sseproxy.ConfigError, match=rf'providers\.p\.profiles\."m\*".*{words}'):
        profile("m", profiles={"m*": table})


@pytest.mark.parametrize("name", ["adaptive_thinking_models", "no_sampling_models", "no_reasoning_models"])
def test_the_lists_that_profiles_replaced_are_unknown_keys(name):
    with pytest.raises(sseproxy.ConfigError, match=rf"providers\.p\.{name}: unknown key"):
        profile("mine", **{name: ["mine"]})


def test_a_profile_sets_thinking_sampling_and_reasoning():
    mine = profile("mine", profiles={"mine": {"thinking": "adaptive", "sampling": ["seed"], "efforts": []}})
    assert (mine.thinking, mine.sampling, mine.reasons) == ("adaptive", ("seed",), False)


# GPT


@pytest.mark.parametrize(
    ("client", "preset", "model", "format"),
    [
        ("anthropic", "openai", "gpt-5.4", "responses"),
        ("responses", "openai", "gpt-6-sol", "responses"),
        ("gemini", "azure", "gpt-5.6-luna", "responses"),
        ("anthropic", "openai", "gpt-5.2", "openai"),
        ("openai", "openai", "gpt-5.6-sol", "openai"),
        ("anthropic", "openrouter", "openai/gpt-5.6-sol", "openai"),
    ],
)
def test_a_translated_request_for_a_recent_gpt_goes_through_responses(client, preset, model, format):
    tables = {"providers": {"p": {"preset": preset, "base_url": BASE_URL}}}
    body = asked(client, declare(client, {"a": OBJECT}) | effort(client, "high"), f"p/{model}")
    trip = send(tables, client, body, [(200, format, answers.TEXT)], f"p/{model}")
    assert trip.calls[0].url.endswith("/responses" if format == "responses" else "/chat/completions")
    assert trip.status == 200 and "high" in having(trip.sent, "effort") + having(trip.sent, "reasoning_effort")


def test_a_recent_gpt_gets_no_stop_logprobs_or_minimal_effort():
    fields = generation(stopSequences=["END"], logprobs=2, thinkingConfig={"thinkingLevel": "MINIMAL"})
    trip = through("gemini", "openai", fields, model="gpt-5.6-luna")
    assert not trip.sent.keys() & {"stop", "logprobs"} and trip.sent["reasoning_effort"] == "low"
    assert trip.dropped == ["logprobs", "reasoning effort, sent as low"]


@pytest.mark.parametrize("provider", ["openai", "responses"])
@pytest.mark.parametrize("client", ["anthropic", "gemini"])
def test_an_enforced_output_schema_is_strict_where_it_can_be(client, provider):
    trip = through(client, provider, output(client, BOUNDED))
    assert (having(trip.sent, "strict"), trip.dropped) == ([True], [])
    assert having(trip.sent, "schema") == [BOUNDED | {"additionalProperties": False}]
    optional = without(BOUNDED, "required")
    trip = through(client, provider, output(client, optional))
    assert (having(trip.sent, "strict"), having(trip.sent, "schema")) == ([False], [optional])
    assert trip.dropped == ["strict output schema"]


def test_past_messages_have_their_phase():
    items = [
        User("Go."),
        Said("Looking."),
        Called("a", "weather", {}),
        Returned("a", "cold"),
        Said("Cold."),
        User("Oh."),
    ]
    sent = through("anthropic", "responses", spell("anthropic", items)).sent
    assert having(sent, "phase") == ["commentary", "final_answer"]


# Gemini


@pytest.mark.parametrize(
    ("model", "level", "config"),
    [
        ("gemini-4-argon", "high", {"thinkingLevel": "HIGH"}),
        ("gemma-4-31b-it", "high", {"thinkingLevel": "HIGH"}),
        ("gemini-3-pro-preview", "medium", {"thinkingLevel": "LOW"}),
        ("gemini-3.5-flash-lite", "none", {"thinkingLevel": "MINIMAL"}),
        ("gemini-2.5-pro", "none", {"thinkingBudget": 128}),
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}),
    ],
)
def test_gemini_is_asked_to_think_in_its_own_way(model, level, config):
    [sent] = having(through("openai", "gemini", effort("openai", level), model=model).sent, "thinkingConfig")
    assert without(sent, "includeThoughts") == config


def test_gemini_gets_no_penalties():
    trip = through(
        "openai", "gemini", {"frequency_penalty": 1, "presence_penalty": 1, "seed": 7}, model="gemini-4-argon"
    )
    assert trip.sent["generationConfig"] == {"seed": 7}
    assert trip.dropped == ["presence_penalty", "frequency_penalty"]


# Claude


@pytest.mark.parametrize("model", ["claude-fable-5-2", "claude-mythos-preview", "claude-opus-4-7"])
def test_a_recent_claude_gets_neither_budget_nor_sampling(model):
    fields = generation(temperature=0.2, thinkingConfig={"thinkingBudget": 9000})
    trip = through("gemini", "anthropic", fields, model=model)
    assert trip.sent["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert trip.sent["output_config"] == {"effort": "medium"} and trip.dropped == ["temperature"]


@pytest.mark.parametrize(
    ("model", "sent", "dropped"),
    [("claude-opus-4-7", "xhigh", []), ("claude-sonnet-4-6", "high", ["reasoning effort, sent as high"])],
)
def test_xhigh_is_lowered_only_where_it_must_be(model, sent, dropped):
    trip = through("gemini", "anthropic", effort("gemini", "xhigh"), model=model)
    assert (having(trip.sent, "effort"), trip.dropped) == ([sent], dropped)
    assert (
        through("anthropic", "openai", effort("anthropic", "xhigh"), model="gpt-5.5").sent["reasoning_effort"]
        == "xhigh"
    )


def test_an_older_claude_gets_no_limit_above_its_own():
    assert through("openai", "anthropic", {"max_tokens": 99999}, model="claude-opus-4-1").sent["max_tokens"] == 32000


def call(name):
    return {"type": "tool_use", "id": "a", "name": name, "input": {}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["claude-fable-5", "claude-sonnet-5-5"])
def test_a_forced_tool_becomes_an_instruction_and_is_checked(model, stream):
    trip = through("openai", "anthropic", FORCED, message(call("clock")), model=model, stream=stream)
    assert trip.sent["tool_choice"] == {"type": "auto"} and "calling" in heard("anthropic", trip.sent)[-1].text
    assert trip.dropped == ["forced tool, sent as an instruction"] and not trip.result.error
    assert "forces" in through("openai", "anthropic", FORCED, model=model, stream=stream).result.error


def test_a_call_to_another_tool_than_the_forced_one_is_an_error():
    fields = FORCED | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    for name, status in (("weather", 200), ("clock", 502)):
        assert through("openai", "anthropic", fields, message(call(name)), model="claude-fable-5").status == status


def test_reasoning_behind_an_added_instruction_does_not_return_signed():
    reply = message({"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}, call("clock"))
    said = through("openai", "anthropic", FORCED, reply, model="claude-fable-5").json["choices"][0]["message"]
    history = {"messages": [{"role": "user", "content": "Go."}, said]}
    assert said["reasoning_content"] == "Hm."
    assert not having(through("openai", "anthropic", history, model="claude-fable-5").sent, "signature")


def test_an_earlier_claude_still_takes_a_forced_tool():
    assert through("openai", "anthropic", FORCED, model="claude-opus-5").sent["tool_choice"] == {"type": "any"}


@pytest.mark.parametrize(("client", "provider"), [("openai", "anthropic"), ("responses", "openai")])
def test_claudes_bounds_move_into_the_description(client, provider):
    sent = through(client, provider, output(client, BOUNDED), model="claude-sonnet-4-6").sent
    assert having(sent, "n") == [{"type": "integer", "description": '{"minimum":17}'}]


def test_a_strict_tool_for_claude_has_no_bounds():
    tools = [{"type": "function", "name": "a", "parameters": BOUNDED, "strict": True}]
    sent = through("responses", "openai", {"tools": tools}, model="anthropic/claude-opus-5").sent
    assert having(sent, "strict") == [True] and not having(sent, "minimum")


@pytest.mark.parametrize(("provider", "model"), [("anthropic", "m"), ("openai", "claude-opus-5"), ("openai", "gpt-5")])
def test_a_union_at_the_top_of_a_tool_is_merged(provider, model):
    union = {"oneOf": [{"properties": {"id": {"type": "integer"}}}, {"properties": {"name": {"type": "string"}}}]}
    schema = declared(provider, through("gemini", provider, declare("gemini", {"a": union}), model=model).sent)["a"]
    assert "oneOf" not in schema and list(schema["properties"]) == ["id", "name"]


@pytest.mark.parametrize(("client", "provider"), [(c, p) for c in ("openai", "anthropic") for p in others(c)])
def test_a_late_system_message_leaves_what_precedes_it_alone(client, provider):
    fields = spell(client, [System("Be brief."), User("One."), Said("1")])
    before = heard(provider, through(client, provider, fields).sent)
    fields["messages"].append({"role": "system", "content": "Use French."})
    late = System if provider == "responses" else User
    assert heard(provider, through(client, provider, fields).sent) == [*before, late("Use French.")]


def test_gpt_gets_a_late_system_message_as_one():
    fields = spell("responses", [User("One.")])
    fields["input"].append({"role": "developer", "content": "Use French."})
    assert having(through("responses", "openai", fields, model="gpt-5").sent, "role") == ["user", "system"]


@pytest.mark.parametrize(
    ("provider", "model", "last"),
    [
        ("anthropic", "claude-sonnet-4-5", Said),
        ("anthropic", "claude-sonnet-4-6", User),
        ("gemini", "gemini-3.5-flash", Said),
        ("gemini", "gemini-3.6-flash", User),
    ],
)
def test_a_prefill_becomes_a_request_to_go_on_where_it_is_refused(provider, model, last):
    trip = through("openai", provider, spell("openai", [User("Count."), Said("One,")]), model=model)
    items = heard(provider, trip.sent)
    assert items[1] == Said("One,") and isinstance(items[-1], last)
    assert trip.dropped == ["prefill, sent as an instruction"] * (last is User)


def test_claude_through_openrouter_keeps_the_clients_cache_marks():
    fields = spell("anthropic", [User("Go."), Called("a", "weather", {}), Returned("a", "cold")])
    fields["system"] = [{"type": "text", "text": "Fixed.", "cache_control": MARK}, {"type": "text", "text": "Today."}]
    fields["messages"][-1]["content"][0]["cache_control"] = MARK
    trip = through("anthropic", "openai", fields, model="p/anthropic/claude-sonnet-4.6", preset="openrouter")
    system, *_, result = trip.sent["messages"]
    assert system["content"] == fields["system"] and trip.dropped == []
    assert result["content"] == [{"type": "text", "text": "cold", "cache_control": MARK}]
    assert not having(through("anthropic", "openai", fields, model="p/x/m", preset="openrouter").sent, "cache_control")


def test_a_mark_on_the_whole_request_goes_on_its_end():
    trip = through("anthropic", "openai", {"cache_control": MARK}, model="claude-opus-5", preset="openrouter")
    assert having(trip.sent["messages"][-1], "cache_control") == [MARK]


# Others


@pytest.mark.parametrize("model", ["deepseek-v4-flash", "qwen3.8-max"])
def test_thinking_is_off_for_a_forced_tool_only(model):
    fields = declare("responses", {"a": OBJECT}) | effort("responses", "high")
    assert "thinking" not in through("responses", "openai", fields, model=model).sent
    trip = through("responses", "openai", fields | {"tool_choice": "required"}, model=model)
    assert (trip.sent["thinking"], trip.sent["tool_choice"]) == ({"type": "disabled"}, "required")
    assert "reasoning_effort" not in trip.sent and trip.dropped == ["reasoning effort"]


def test_deepseek_gets_the_schema_in_the_prompt():
    trip = through("anthropic", "openai", output("anthropic", BOUNDED), preset="deepseek")
    assert trip.sent["response_format"] == {"type": "json_object"}
    assert json.loads(trip.sent["messages"][0]["content"].partition("\n")[2]) == BOUNDED
    assert trip.dropped == ["output schema, sent as system text"]


@pytest.mark.parametrize(
    ("preset", "model", "sent"),
    [
        ("mistral", "mistral-large-latest", []),
        ("mistral", "mistral-medium-latest", ["high"]),
        ("groq", "llama-3.3-70b-versatile", []),
        ("groq", "openai/gpt-oss-120b", ["medium"]),
        ("ollama", "qwen2.5-coder:7b", []),
        ("ollama", "qwen3:8b", ["medium"]),
    ],
)
def test_other_models_get_only_an_effort_that_they_take(preset, model, sent):
    trip = through("anthropic", "openai", effort("anthropic", "medium"), model=f"p/{model}", preset=preset)
    assert having(trip.sent, "reasoning_effort") == sent and bool(trip.dropped) == (sent != ["medium"])


def test_mistral_gets_a_turn_between_a_result_and_the_users_words():
    fields = spell("anthropic", [User("Go."), Called("a", "weather", {}), Returned("a", "cold"), User("And?")])
    sent = through("anthropic", "openai", fields, preset="mistral").sent
    assert having(sent, "role")[-3:] == ["tool", "assistant", "user"]
