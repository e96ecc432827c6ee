"""What an attempt is charged when the provider's report is late or missing, and who may name which model."""

import threading

import pytest

from sseproxy.formats.interfaces import ClientRequest, fields_of
from sseproxy.formats.registry import FORMATS
from sseproxy.operations.registry import OPERATIONS
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import made_up_key
from tests.support.provider import HANG, Reply, refusal
from tests.support.questions import question
from tests.support.sockets import begin


def test_usage_is_read_after_a_client_has_left_at_the_finish_reason(provider, single):
    frames, left = answers.stream("openai"), threading.Event()
    provider.script("m", Reply(*frames.cut, frames.finish[0], left, 0.4, *frames.finish[1:], *frames.terminator))
    gateway = single()
    response = ask(gateway.url, "openai", stream=True)
    response.read_until(b'"stop"')
    response.close()
    left.set()
    assert (gateway.record().tokens.output, gateway.record().attempts[0].estimate) == (answers.TEXT.usage.output, None)


def test_a_call_that_was_given_up_is_estimated_and_a_refused_one_is_not(provider, chain):
    provider.script("first", refusal("openai", 503))
    provider.script("second", Reply(before=HANG))
    gateway = chain()
    with begin(gateway.url):
        provider.wait_for_call(2)
    refused, given_up = gateway.record().attempts
    assert (refused.estimate, gateway.record().tokens) == (None, None)
    assert given_up.estimate.input == len(provider.calls[1].body) // 4


def test_a_whole_answer_without_usage_is_estimated(provider, single):
    provider.script("m", Reply(*answers.stream("openai", answers.Answer(("word",) * 50), usage=False).whole))
    gateway = single()
    assert ask(gateway.url, "openai", stream=True).read().stop
    assert gateway.record().tokens is None and 50 <= gateway.record().attempts[0].estimate.output <= 55


@pytest.mark.parametrize("field", ["Model", "MODEL", "models", "model\u017f", "fallbacks"])
def test_no_other_field_names_a_model_past_a_keys_list(provider, embed, field):
    gateway = embed({"p": provider.table("openai")}, keys={"team": {"key_env": "TEAM_KEY", "models": ["m"]}})
    response = ask(gateway.url, "openai", key=made_up_key("TEAM_KEY"), **{field: ["dear"]})
    assert response.status == 403 and field in response.read().error and not provider.calls


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/openai/v1/chat/completions", "m"),
        ("/openai/deployments/other/chat/completions?api-version=2024-10-21", "other"),
        ("/openai/deployments/p%2Fa%2Fb/chat/completions", "a/b"),
    ],
)
def test_azures_paths(provider, single, path, model):
    assert send(single().url + path, question("openai"), format="openai").read().stop
    assert provider.calls[0].model == model


@pytest.mark.parametrize(
    ("format", "fields", "reserved"),
    [
        ("openai", {"maxOutputTokens": 1, "max_output_tokens": 1}, 4096),
        ("openai", {"max_tokens": 1, "max_completion_tokens": 900}, 900),
        ("responses", {"max_tokens": 1, "max_output_tokens": 900}, 900),
        ("gemini", {"max_tokens": 1, "generation_config": {"max_output_tokens": 900}}, 900),
    ],
)
def test_only_the_formats_own_limit_lowers_a_reservation(format, fields, reserved):
    asked = ClientRequest(fields=fields_of(answers.encode(fields), "body"))
    assert OPERATIONS["generate"].reservation(asked, FORMATS[format]).tokens.output == reserved


@pytest.mark.parametrize("field", ["model", "user"])
def test_a_callers_own_key_reaches_no_record(provider, embed, field):
    key, gateway = made_up_key("TEAM_KEY"), embed({"p": provider.table("openai")}, keys={"a": {"key_env": "TEAM_KEY"}})
    assert ask(gateway.url, "openai", key=key, **{field: key}).body
    assert getattr(gateway.record(), field) == "[redacted]" and key not in str(gateway.record())


@pytest.mark.parametrize("field", ["temperature", "max_tokens"])
def test_half_a_character_in_place_of_a_number_is_the_callers_fault(single, field):
    assert ask(single("anthropic").url, "openai", **{field: "\ud800"}).status == 400
