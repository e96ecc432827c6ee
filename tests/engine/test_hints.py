"""A hint that a provider refuses is left out on another try, and from then on if that harms no other caller."""

import json
import re
import time

import pytest
import responses
from werkzeug.test import Client

import sseproxy
from sseproxy.engine import hints as lessons
from sseproxy.engine.hints import Lesson, Lessons
from tests.support import answers
from tests.support.questions import route
from tests.translate.rig import BASE_URL, asked, having
from tests.translate.test_parameters import effort, generation
from tests.translate.transcripts import declare

TOOLS = {"a": {"type": "object"}}


class Vendor:
    """A provider that answers with an error for as long as `refuses(request)` gives one, behind one gateway."""

    def __init__(self, client, format, refuses, model="m", status=400, **settings):
        self.client, self.format, self.refuses, self.model, self.status = client, format, refuses, model, status
        self.records = []
        tables = {"providers": {"p": {"format": format, "base_url": BASE_URL, **settings}}}
        self.gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_complete=self.records.append)

    def ask(self, fields=None, model=None, stream=False, headers=None, status=200):
        """The bodies that the provider got."""
        model = model or self.model
        with responses.RequestsMock() as mock:
            mock.add_callback("POST", re.compile(".*"), self._answer, content_type="application/json")
            path, body = route(self.client, model, stream=stream), asked(self.client, fields, model, stream)
            body.pop("stream_options", None)  # so that it is the gateway that adds it
            got = Client(self.gateway).post(path, json=body, headers=headers, buffered=True)
            assert got.status_code == status, got.data
            self.headers = mock.calls[-1].request.headers
            return [json.loads(call.request.body) for call in mock.calls]

    def _answer(self, request):
        if error := self.refuses(f"{request.body.decode()} {request.headers.get('anthropic-beta')}"):
            return self.status, {}, json.dumps({"error": {"message": error}} if isinstance(error, str) else error)
        return 200, {}, answers.body(self.format, answers.TEXT)


def when(mark, error):
    return lambda text: mark in text and error


KNOBS = {"temperature": 0.2, "top_p": 0.9}
THINKING = effort("anthropic", "high")
ECHO = {"temperature": 0.2, "top_p": 0.9, "reasoning_effort": "high"}
LEARNED = [  # client, provider, request, the field that is refused, the error
    (
        "anthropic",
        "openai",
        KNOBS,
        "temperature",
        "Unsupported parameter: 'temperature' is not supported with this model.",
    ),
    (
        "anthropic",
        "openai",
        KNOBS,
        "temperature",
        "'temperature' does not support 0.2. Only the default (1) is supported.",
    ),
    ("anthropic", "openai", KNOBS, "temperature", "temperature is not supported. Use top_p instead."),
    ("anthropic", "openai", KNOBS, "top_p", {"error": {"message": "Not for this model.", "param": "top_p"}}),
    (
        "anthropic",
        "openai",
        KNOBS,
        "top_p",
        {"detail": [{"msg": "Extra inputs", "loc": ["body", "top_p"], "input": ECHO}]},
    ),
    (
        "anthropic",
        "openai",
        KNOBS,
        "top_p",
        {"message": {"detail": [{"loc": ["body", "top_p"], "msg": "Extra inputs"}]}},
    ),
    ("anthropic", "openai", KNOBS, "top_p", str([{"loc": ("body", "top_p"), "msg": "Extra inputs", "input": ECHO}])),
    ("anthropic", "openai", THINKING, "reasoning_effort", '"m" does not support thinking'),
    ("anthropic", "openai", THINKING, "reasoning_effort", "Model m does not support parameter reasoningEffort."),
    ("anthropic", "openai", {}, "stream_options", "Unrecognized request argument supplied: stream_options"),
    ("openai", "openai", KNOBS, "stream_options", "Unknown field: stream_options"),
    (
        "anthropic",
        "responses",
        THINKING,
        "summary",
        "Your organization must be verified to generate reasoning summaries.",
    ),
    ("anthropic", "responses", THINKING, "include", "Encrypted content is not supported with this model."),
    ("openai", "gemini", {"presence_penalty": 1}, "presencePenalty", "Penalty is not enabled for models/m"),
    ("anthropic", "gemini", THINKING, "thinkingConfig", "Unknown name \"thinkingConfig\" at 'generation_config'"),
    ("openai", "anthropic", {"top_k": 5}, "top_k", "`top_k` is deprecated for this model."),
]


@pytest.mark.parametrize(("client", "provider", "fields", "field", "error"), LEARNED)
def test_a_refused_hint_alone_is_left_out_listed_and_remembered(client, provider, fields, field, error):
    vendor = Vendor(client, provider, when(f'"{field}"', error))
    first, second = vendor.ask(fields, stream=True)
    for name in ("temperature", "top_p", "effort"):
        assert name == field or having(second, name) == having(first, name)
    assert vendor.ask(fields, stream=True) == [second]
    assert len(vendor.records[0].dropped) == 1 and vendor.records[1].dropped == vendor.records[0].dropped
    assert len(vendor.ask(fields, model="another", stream=True)) == 2


def test_all_that_one_refusal_names_goes_at_once():
    error = {"detail": [{"loc": ["body", name], "msg": "Extra inputs are not permitted"} for name in KNOBS]}
    _, second = Vendor("anthropic", "openai", when("top_p", error), status=422).ask(KNOBS)
    assert second.keys().isdisjoint(KNOBS)


@pytest.mark.parametrize(
    ("provider", "model", "field", "error", "sent"),
    [
        (
            "anthropic",
            "claude-opus-9",
            "effort",
            "No effort level 'xhigh'. Supported levels: high, low, max.",
            ["high"],
        ),
        ("responses", "m", "effort", "Invalid reasoning.effort. Supported values are: 'low' and 'medium'.", ["medium"]),
        ("openai", "m", "reasoning_effort", "`reasoning_effort` must be one of `none` or `default`", []),
        ("openai", "m", "reasoning_effort", "That much thinking is not supported.", []),
    ],
)
def test_an_effort_becomes_the_nearest_allowed_and_other_efforts_stay(provider, model, field, error, sent):
    vendor = Vendor("gemini", provider, when("xhigh", error), model)
    assert having(vendor.ask(effort("gemini", "xhigh"))[1], field) == sent
    assert having(vendor.ask(effort("gemini", "xhigh")), field) == sent
    assert having(vendor.ask(effort("gemini", "low")), field) == ["low"]


def test_a_thinking_level_keeps_geminis_spelling():
    vendor = Vendor("openai", "gemini", when("MEDIUM", "Thinking level MEDIUM is invalid; use LOW."), "gemini-4")
    assert having(vendor.ask(effort("openai", "medium")), "thinkingLevel") == ["MEDIUM", "LOW"]


def test_a_budget_gives_way_to_adaptive_thinking():
    error = '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".'
    vendor = Vendor("openai", "anthropic", when("enabled", error))
    assert vendor.ask(effort("openai", "low"))[1]["thinking"] == {"type": "adaptive"}


@pytest.mark.parametrize(
    ("error", "second"),
    [
        ("temperature must be between 0 and 1.5 for gpt-5.4, got 1.9", [1.5]),
        ("Unsupported value: temperature is out of range", []),
        ("temperature: Input should be less than or equal to 1", [1]),
    ],
)
def test_a_value_out_of_range_teaches_nothing(error, second):
    vendor = Vendor("gemini", "openai", when("1.9", error))
    for _ in range(2):
        assert having(vendor.ask(generation(temperature=1.9)), "temperature") == [1.9, *second]
    assert having(vendor.ask(generation(temperature=0.5)), "temperature") == [0.5]


@pytest.mark.parametrize("error", ["Invalid temperature.", "temperature 1.9 is not supported"])
def test_a_refusal_that_may_be_about_one_value_leaves_the_others(error):
    vendor = Vendor("gemini", "openai", when("1.9", error))
    assert len(vendor.ask(generation(temperature=1.9))) == 2
    assert having(vendor.ask(generation(temperature=0.5)), "temperature") == [0.5]


@pytest.mark.parametrize(
    "error",
    ["Budget 0 is invalid.", "The model does not support setting thinking_budget to 0.", "Thinking cannot be off."],
)
def test_a_model_that_must_think_still_gets_other_callers_budgets(error):
    vendor = Vendor("openai", "gemini", when('"thinkingBudget":0', error))
    assert having(vendor.ask(effort("openai", "none")), "thinkingBudget") == [0]
    assert having(vendor.ask(effort("openai", "low")), "thinkingBudget") == [2048]


def test_a_hint_that_is_refused_beside_another_stays_when_it_is_alone():
    error = "`temperature` and `top_p` cannot both be specified."
    vendor = Vendor("anthropic", "openai", lambda text: "top_p" in text and "temperature" in text and error)
    assert vendor.ask(KNOBS)[1].keys() & KNOBS == {"temperature"} and len(vendor.ask(KNOBS)) == 1
    assert vendor.ask({"top_p": 0.9})[0]["top_p"] == 0.9


def test_an_effort_that_is_refused_beside_tools_stays_without_them():
    error = (
        "Function tools with reasoning_effort are not supported. Use /v1/responses or set reasoning_effort to 'none'."
    )
    vendor = Vendor("anthropic", "openai", lambda text: '"tools"' in text and '"none"' not in text and error)
    assert having(vendor.ask(THINKING | declare("anthropic", TOOLS)), "reasoning_effort") == ["high", "none"]
    assert having(vendor.ask(THINKING), "reasoning_effort") == ["high"]


def test_nothing_is_remembered_unless_the_further_try_succeeds():
    vendor = Vendor("anthropic", "openai", lambda _: "temperature is not supported")
    for _ in range(2):
        assert having(vendor.ask(KNOBS, status=400), "temperature") == [0.2]


@pytest.mark.parametrize(
    "error",
    [
        "`tool calling` is not supported with this model",
        "max_tokens is too large",
        "response_format is not supported",
        "Invalid schema for function 'a': 'temperature' has no type",
        "Invalid `signature` of the request",
        "This model's maximum context length is 8 tokens, at any temperature",
    ],
)
def test_what_is_no_hint_is_not_asked_again(error):
    assert len(Vendor("anthropic", "openai", lambda _: error).ask(KNOBS | declare("anthropic", TOOLS), status=400)) == 1


def test_a_models_name_names_no_hint():
    vendor = Vendor("anthropic", "openai", lambda _: "k2-thinking does not support images", "k2-thinking")
    assert len(vendor.ask(THINKING, status=400)) == 1


def test_a_clients_own_field_is_its_own_affair_whatever_was_learned():
    vendor = Vendor("anthropic", "openai", when("temperature", "temperature is not supported"))
    assert len(vendor.ask(KNOBS)) == 2
    vendor.client = "openai"
    assert having(vendor.ask(KNOBS, status=400), "temperature") == [0.2]


def test_cache_marks_that_were_added_can_go():
    error = "messages.0.content.0.cache_control: Extra inputs are not permitted"
    vendor = Vendor("openai", "anthropic", when("cache_control", error), cache_marks=True)
    assert [len(vendor.ask()), len(vendor.ask())] == [2, 1] and vendor.records[1].dropped == ["cache_control"]


def test_a_configured_beta_flag_can_go_but_not_a_clients():
    refuses = when("old-2024", "Unexpected value(s) `old-2024` for the `anthropic-beta` header.")
    vendor = Vendor("openai", "anthropic", refuses, headers={"anthropic-beta": "old-2024, new-2026"})
    assert [len(vendor.ask()), len(vendor.ask())] == [2, 1] and vendor.headers["anthropic-beta"] == "new-2026"
    assert len(Vendor("anthropic", "anthropic", refuses).ask(headers={"anthropic-beta": "old-2024"}, status=400)) == 1


GO, MORE = {"role": "user", "content": "Go."}, {"role": "user", "content": "More."}
THOUGHT = [{"type": "thinking", "thinking": "Hm.", "signature": "FOREIGN"}, {"type": "text", "text": "Yes."}]
SIGNED = [{"role": "model", "parts": [{"text": "Yes.", "thoughtSignature": "FOREIGN"}]}, {"parts": [{"text": "More."}]}]


@pytest.mark.parametrize(
    ("format", "fields", "error"),
    [
        (
            "anthropic",
            {"messages": [GO, {"role": "assistant", "content": THOUGHT}, MORE]},
            "Invalid `signature` in `thinking` block",
        ),
        (
            "responses",
            {"input": [GO, {"type": "reasoning", "encrypted_content": "FOREIGN"}, MORE]},
            "The encrypted content could not be verified.",
        ),
        ("gemini", {"contents": SIGNED}, "Corrupted thought signature."),
        ("cloudcode", {"contents": SIGNED}, "Corrupted thought signature."),
    ],
)
def test_reasoning_that_cannot_be_verified_goes_for_that_request_only(format, fields, error):
    vendor = Vendor(format, format, when("FOREIGN", error))
    for _ in range(2):
        _, second = vendor.ask(fields)
        assert "More." in json.dumps(second) and vendor.records[-1].dropped == ["past reasoning"]


def test_another_providers_search_goes_when_it_cannot_be_verified():
    found = [{"type": "web_search_result", "url": "https://a.example", "title": "A", "encrypted_content": ""}]
    blocks = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": found},
        {"type": "text", "text": "A.", "citations": [{"type": "web_search_result_location", "encrypted_index": ""}]},
    ]
    vendor = Vendor("anthropic", "anthropic", when("encrypted", "Invalid `encrypted_content` in `search_result` block"))
    _, second = vendor.ask({"messages": [GO, {"role": "assistant", "content": blocks}, MORE]})
    assert second["messages"][1]["content"] == [{"type": "text", "text": "A."}]
    vendor = Vendor("responses", "responses", when("ws_1", "Item with id 'ws_1' not found."))
    assert vendor.ask({"input": [GO, {"type": "web_search_call", "id": "ws_1"}, MORE]})[1]["input"] == [GO, MORE]


def test_lessons_expire(monkeypatch):
    known = Lessons()
    known.add("m", [Lesson("seed")])
    assert known.about("m") == [Lesson("seed")]
    later = time.monotonic() + lessons.LIFETIME + 1
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert known.about("m") == []


def test_lessons_are_bounded():
    known = Lessons()
    for number in range(lessons.MAX_MODELS + 1):
        known.add(str(number), [Lesson("seed")])
    for number in range(100):
        known.add("1", [Lesson("seed", number)])
    assert known.about("0") == [] and known.about("2")
    assert len(known.about("1")) == lessons.MAX_PER_MODEL and known.about("1")[-1] == Lesson("seed", 99)
