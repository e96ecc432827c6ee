"""Moving on to the next key or target, and which of them cool down."""

import threading

import pytest

from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key
from tests.support.provider import RESET, Reply, answering, refusal
from tests.support.questions import FORMATS, PAIRS, question, route
from tests.support.reader import assert_same
from tests.support.sockets import refusing_port, table_for

POOL = ["KEY_A", "KEY_B", "KEY_C"]
HEALTHY = answering(answers.TEXT)


def limited(seconds):
    return refusal("openai", 429, headers={"retry-after": str(seconds)})


def preamble_then_error(format, status=529, message="Overloaded"):
    return Reply(*answers.stream(format).opening, answers.error_frame(format, status, message))


def models_called(provider):
    return [call.model for call in provider.calls]


def keys_used(provider):
    names = {made_up_key(name): name for name in POOL}
    offered = (call.headers["authorization"] or call.headers["x-goog-api-key"] for call in provider.calls)
    return [names[value.removeprefix("Bearer ")] for value in offered]


@pytest.fixture
def pool(embed, provider):
    return embed({"p": provider.table("openai", api_key_env=POOL)})


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_an_error_after_only_a_preamble_moves_on_and_the_client_sees_one_preamble(provider, chain, first, second):
    provider.script("first", preamble_then_error(first))
    response = ask(chain(first, second).url, first, stream=True)
    assert_same(response.read(), answers.TEXT, usage=False)
    assert response.headers["x-sseproxy-target"] == "b/second"
    assert response.body.count(b'"role": "assistant", "content": ""') <= 1  # the reader counts other formats' itself


@pytest.mark.parametrize("format", FORMATS)
def test_when_every_target_fails_after_its_preamble_the_client_gets_an_http_error(provider, chain, format):
    provider.script("first", preamble_then_error(format))
    provider.script("second", preamble_then_error(format, 429, "The last word"))
    response = ask(chain(format).url, format, stream=True)
    assert (response.status, response.headers["content-type"]) == (429, "application/json")
    assert response.read().error == "The last word"


@pytest.mark.parametrize(
    "reply",
    [refusal("openai", status) for status in (401, 402, 403, 404, 408, 429, 500, 503)]
    + [Reply(), Reply(answers.DONE), Reply(before=RESET), Reply(answers.error_body("openai")), Reply(b"<html>")],
    ids=[401, 402, 403, 404, 408, 429, 500, 503, "empty", "only [DONE]", "reset", "error in a 200", "web page"],
)
def test_a_failure_of_the_target_moves_on(provider, chain, reply):
    provider.script("first", reply)
    assert ask(chain().url, "openai", stream=True).read().text == answers.TEXT.text
    assert models_called(provider) == ["first", "second"]


def test_a_json_client_gets_the_next_targets_answer_when_a_stream_breaks_off(provider, chain):
    provider.script("first", Reply(*answers.stream("openai", answers.CALLS).cut, RESET))
    assert_same(ask(chain().url, "openai").read(), answers.TEXT)


@pytest.mark.parametrize("format", FORMATS)
def test_an_error_after_output_ends_the_answer_with_no_second_attempt(provider, chain, format):
    frames = answers.stream(format)
    provider.script("first", Reply(*frames.opening, frames.output[0], answers.error_frame(format, 529, "Overloaded")))
    gateway = chain(format)
    result = ask(gateway.url, format, stream=True).read()
    assert (result.text, result.error, gateway.record().ending) == ("Hello", "Overloaded", "failed")
    assert models_called(provider) == ["first"]


def test_every_attempt_is_in_the_record(provider, embed):
    provider.script("busy", refusal("anthropic", 529, "Overloaded"))
    with refusing_port() as port:
        providers = {
            "down": table_for(port),
            "a": provider.table("anthropic", api_key_env="KEY_A"),
            "g": provider.table("gemini"),
        }
        gateway = embed(providers, {"m": ["down/x", "a/busy", "g/fine"]})
        assert_same(ask(gateway.url, "responses", stream=True).read(), answers.TEXT)
    record = gateway.record()
    assert [(each.target, each.key, each.status, each.ending) for each in record.attempts] == [
        ("down/x", None, 502, "failed"),
        ("a/busy", "KEY_A", 529, "failed"),
        ("g/fine", None, 200, "clean"),
    ]
    assert (record.attempts[1].error, record.target, record.ending) == ("Overloaded", "g/fine", "clean")


@pytest.mark.parametrize("message", ["`top_p` is out of range", "This model's maximum context length is 8192"])
@pytest.mark.parametrize("inside_a_200", [False, True])
def test_the_callers_own_400_comes_back_at_once_and_cools_no_key(provider, pool, message, inside_a_200):
    failure = preamble_then_error("openai", 400, message) if inside_a_200 else refusal("openai", 400, message)
    provider.script("m", failure, HEALTHY)
    response = ask(pool.url, "openai", stream=True)
    assert response.status == 400 and response.read().error == message
    assert ask(pool.url, "openai").read().stop
    first, second = keys_used(provider)
    assert first == second


def test_every_key_is_tried_before_the_next_target(provider, embed):
    provider.script("first", limited(30))
    gateway = embed({"p": provider.table("openai", api_key_env=POOL)}, {"m": ["p/first", "p/second"]})
    assert ask(gateway.url, "openai").read().stop
    assert models_called(provider) == ["first"] * 3 + ["second"] and sorted(keys_used(provider)[:3]) == POOL


def test_a_429_cools_that_key_for_that_model_only(provider, pool):
    provider.script("m", limited(3000), HEALTHY)
    for model in ("m", "m", "other"):
        assert ask(pool.url, "openai", model).read().stop
    refused, stand_in, later, for_another_model = keys_used(provider)
    assert refused == for_another_model != stand_in == later


def test_a_key_is_used_again_when_its_retry_after_is_over(provider, pool):
    provider.script("m", limited(0), HEALTHY)
    for _ in range(2):
        assert ask(pool.url, "openai").read().stop
    refused, stand_in, later = keys_used(provider)
    assert refused == later != stand_in


def test_when_all_targets_are_cooling_each_is_tried_from_the_one_due_first(provider, chain):
    provider.script("first", limited(3000), answering(answers.TEXT))
    provider.script("second", limited(2000))
    gateway = chain()
    response = ask(gateway.url, "openai")
    assert (response.status, response.headers["retry-after"]) == (429, "2000") and response.body
    assert ask(gateway.url, "openai").read().text == answers.TEXT.text
    assert models_called(provider) == ["first", "second", "second", "first"]


def test_a_failure_cools_a_target_for_that_operation_alone(provider, chain):
    provider.script("first", refusal("openai", 404), answering(answers.TEXT))
    provider.script("second", refusal("openai", 404))
    gateway = chain()
    assert send(f"{gateway.url}/v1/rerank", {"model": "m", "query": "q", "documents": ["d"]}).status == 404
    assert ask(gateway.url, "openai").headers["x-sseproxy-target"] == "a/first"


def test_a_stream_that_began_before_a_429_does_not_end_its_cool_down(provider, chain):
    frames, go_on = answers.stream("openai"), threading.Event()
    provider.script("first", Reply(*frames.cut, go_on, *frames.finish, *frames.terminator), limited(3000))
    gateway = chain()
    long_stream = ask(gateway.url, "openai", stream=True)
    ask(gateway.url, "openai").read()
    go_on.set()
    assert long_stream.read().stop and gateway.record(2)
    ask(gateway.url, "openai").read()
    assert models_called(provider) == ["first", "first", "second", "second"]


def later_turn(format, prompt):
    """The same conversation further on, with its opening in the other shape that clients use."""
    if format == "gemini":
        turns = [("user", prompt), ("model", "Yes?"), ("user", "Go on.")]
        return {"contents": [{"role": role, "parts": [{"text": text}]} for role, text in turns]}
    block = {"type": "input_text" if format == "responses" else "text", "text": prompt}
    if format == "anthropic":
        block["cache_control"] = {"type": "ephemeral"}
    turns = [("user", [block]), ("assistant", "Yes?"), ("user", "Go on.")]
    history = [{"role": role, "content": content} for role, content in turns]
    return question(format) | {"input" if format == "responses" else "messages": history}


@pytest.mark.parametrize("format", FORMATS)
def test_a_conversation_stays_on_one_key_and_conversations_spread_over_the_pool(provider, pool, format):
    for number in range(12):
        assert ask(pool.url, format, prompt=f"Topic {number}").read().stop
        assert send(pool.url + route(format), later_turn(format, f"Topic {number}"), format=format).read().stop
    keys = keys_used(provider)
    assert keys[::2] == keys[1::2] and set(keys) == set(POOL)


def test_a_cooling_key_moves_only_its_own_conversations(provider, pool):
    def keys_by_topic():
        provider.calls.clear()
        for number in range(12):
            assert ask(pool.url, "openai", prompt=f"Topic {number}").read().stop
        return keys_used(provider)

    before = keys_by_topic()
    provider.script("m", limited(3000), HEALTHY)
    ask(pool.url, "openai", prompt="Topic 0").read()
    moved = [old for old, new in zip(before, keys_by_topic(), strict=True) if old != new]
    assert moved == [key for key in before if key == before[0]]


@pytest.mark.parametrize(
    "history", [None, 7, [7], [{"role": "user"}], {"role": "user"}, [{"role": "user", "content": 7}]]
)
def test_a_history_of_any_shape_still_gets_a_key(pool, history):
    assert ask(pool.url, "openai", messages=history).read().stop
