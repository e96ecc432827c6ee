"""A provider that goes on after its finish reason, and one that pads its stream."""

import pytest

from sseproxy.core.errors import bad_answer
from tests.gate.harness import gate_alone, new_gate
from tests.support import answers
from tests.support.client import ask
from tests.support.provider import Reply
from tests.support.questions import FORMATS

FRAMES = answers.stream("openai")
GOES_ON = [*FRAMES.opening, FRAMES.output[0], FRAMES.finish[0], *FRAMES.output[1:]]


@pytest.mark.parametrize("ending", [[], [answers.DONE]])
def test_the_terminator_or_a_clean_close_ends_it_well(ending):
    result = gate_alone("openai", [*GOES_ON, *ending], "anthropic").read()
    assert (result.text, result.stop) == (answers.TEXT.text, "end")


def test_a_break_does_not():
    gate = new_gate("openai")
    gate.feed(b"".join(GOES_ON).splitlines(keepends=True))
    gate.close(bad_answer("broke off"))
    assert gate.error and gate_alone("openai", [*GOES_ON, b"data: {"], "anthropic").read().error


def test_the_grace_period_does_not_cut_it_off(provider, single, monkeypatch):
    monkeypatch.setattr("sseproxy.engine.pump.GRACE", 0.05)
    provider.script("m", Reply(b"".join(GOES_ON[:-1]), 0.3, GOES_ON[-1], answers.DONE))
    assert ask(single().url, "anthropic", stream=True).read().text == answers.TEXT.text


@pytest.mark.parametrize("format", FORMATS)
def test_null_is_padding(format):
    padded = [each for frame in answers.stream(format).whole for each in (b"data: null\n\n", frame)]
    assert gate_alone(format, padded, "anthropic" if format == "openai" else "openai").read().text == answers.TEXT.text


def test_a_providers_comments_do_not_stand_in_for_keep_alives(provider, single):
    frames = answers.stream("responses")
    provider.script("m", Reply(*frames.cut, *[b": busy\n\n", 0.01] * 40, *frames.finish))
    body = ask(single("responses", keepalive=0.1).url, "responses", stream=True).body
    assert b"event: response.in_progress" in body.partition(b": busy")[2]
