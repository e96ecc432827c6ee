"""A fault of the gateway's own is not the provider's."""

import threading

import pytest

from sseproxy.core.events import Delta
from sseproxy.formats.anthropic.encode import AnthropicWriter
from tests.support import answers
from tests.support.client import ask
from tests.support.provider import Reply


@pytest.mark.parametrize("stream", [True, False])
def test_a_bug_in_an_encoder_is_logged_with_its_traceback_and_cools_nothing(provider, chain, caplog, stream):
    gateway = chain()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AnthropicWriter, "event" if stream else "body", lambda *_: {}["missing"])
        response = ask(gateway.url, "anthropic", stream=stream)
        assert response.status == 500 and response.read().error == "The gateway failed. Its log has the cause."
    assert "KeyError: 'missing'" in caplog.text and "Traceback" in caplog.text
    assert [each.ending for each in gateway.record().attempts] == ["abandoned"]
    assert ask(gateway.url, "anthropic").read().stop
    assert [call.model for call in provider.calls] == ["first", "first"]


def test_a_bug_in_mid_stream_gives_one_error_ending_after_what_was_written(provider, single, monkeypatch):
    usual, frames, heard = AnthropicWriter.event, answers.stream("openai").whole, threading.Event()
    provider.script("m", Reply(*frames[:2], heard, *frames[2:]))

    def event(writer, given):
        return {}["missing"] if given == Delta(answers.TEXT.pieces[1]) else usual(writer, given)

    monkeypatch.setattr(AnthropicWriter, "event", event)
    response = ask(single().url, "anthropic", stream=True)
    heard.set()
    result = response.read()
    assert (result.text, result.error) == (answers.TEXT.pieces[0], "The gateway failed. Its log has the cause.")


def test_each_attempt_has_its_own_tokens(provider, chain):
    provider.script("first", Reply(*answers.stream("anthropic").cut))
    gateway = chain("anthropic")
    assert ask(gateway.url, "openai").read().stop
    usage = answers.TEXT.usage
    counts = [(each.tokens.input, each.tokens.output) for each in gateway.record().attempts]
    assert counts == [(usage.input, 1), (usage.input, usage.output)]
