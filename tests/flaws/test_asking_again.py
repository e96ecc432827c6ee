"""What follows a flaw: who is asked again, what the client gets, and what is recorded."""

import pytest

from sseproxy.monitoring.log import line
from tests.engine.resume.model import run, whole
from tests.flaws.test_judge import ANY_JSON, HERMES, REPEATS, STRICT, WITH_TOOLS, calling
from tests.support import answers
from tests.support.answers import Answer
from tests.support.client import ask
from tests.support.provider import answering
from tests.support.questions import FORMATS, PAIRS
from tests.translate.rig import chunk, response, through


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_an_empty_stream_is_replaced_unseen_and_both_are_counted(client, provider):
    done = run(client, [provider, client], [whole(provider, Answer()), whole(client, answers.TEXT)], on_cut="error")
    assert done.body == whole(client, answers.TEXT)
    record = done.record
    assert (record.ending, record.repairs, record.flaw) == ("repaired", ["asked_again"], None)
    assert [(each.flaw, each.resumed, each.estimate) for each in record.attempts] == [
        ("empty", False, None),
        (None, False, None),
    ]
    assert record.tokens.input == 2 * answers.TEXT.usage.input and not record.tokens_partial


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("on_cut", ["error", "hold", "continue"])
def test_it_is_asked_for_once_and_passthrough_then_gets_the_providers_bytes(format, on_cut):
    done = run(format, [format], [whole(format, Answer())], on_cut=on_cut)
    assert (done.body, len(done.calls)) == (whole(format, Answer()), 2)
    assert "ending=failed flaw=empty" in line(done.record)


@pytest.mark.parametrize("words", ["Unknown parameter", "This model's maximum context length is 8192 tokens"])
def test_a_second_target_that_refuses_the_request_does_not_blame_the_caller(words):
    refusal = (400, answers.error_body("openai", 400, words))
    plays = [whole("openai", Answer()), refusal, whole("openai", answers.TEXT)]
    done = run("openai", ["openai", "openai"], plays, on_cut="error")
    assert ([body["model"] for _, body in done.calls], done.result.text) == (["m0", "m1", "m0"], answers.TEXT.text)


def test_a_second_try_that_fails_gives_its_error_and_the_record_names_the_flaw():
    plays = [whole("openai", Answer()), (503, answers.error_body("openai", 503, "Busy"))]
    record = run("openai", ["openai"], plays, on_cut="error").record
    assert (record.status, record.ending, record.flaw) == (503, "failed", "empty")


def test_a_flaw_cools_nothing(provider, chain):
    provider.script("first", answering(Answer()))
    gateway = chain()
    assert [ask(gateway.url, "openai").read().text for _ in range(2)] == [answers.TEXT.text] * 2
    assert [call.model for call in provider.calls] == ["first", "second"] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "answer", "is_error"),
    [
        ({}, Answer(), False),
        (WITH_TOOLS, calling("other"), False),
        (STRICT, calling("weather"), True),
        (WITH_TOOLS, Answer((HERMES,)), True),
        (ANY_JSON, answers.TEXT, True),
    ],
)
def test_what_a_translated_client_gets_in_the_end(fields, answer, is_error, stream):
    trip = through("openai", "anthropic", fields, answer, stream=stream)
    assert (bool(trip.result.error), trip.record.ending) == (is_error, "failed")


@pytest.mark.parametrize(("client", "provider"), PAIRS)
@pytest.mark.parametrize("on_cut", ["hold", "continue"])
def test_a_flaw_after_text_is_replaced_when_held_and_continued_when_live(client, provider, on_cut):
    plays = [whole(provider, Answer(("So: ", HERMES))), whole(provider, calling("weather", city="Oslo"))]
    done = run(client, [provider], plays, on_cut=on_cut, fields={"tools": True})
    assert (done.result.text, len(done.result.calls)) == ("" if on_cut == "hold" else "So: " + HERMES, 1)
    assert done.record.repairs == ["asked_again" if on_cut == "hold" else "continued"]


def test_nothing_is_asked_again_that_could_repeat_an_effect():
    ran = response(
        {"type": "mcp_call", "id": "a"}, {"type": "message", "content": [{"type": "output_text", "text": "Ok"}]}
    )
    trip = through("responses", "responses", {"text": {"format": {"type": "json_object"}}}, ran)
    assert (trip.record.flaw, len(trip.calls)) == ("bad_json", 1)
    trip = through("responses", "responses", {"conversation": "conv_1"}, Answer())
    assert (trip.record.flaw, len(trip.calls)) == ("empty", 1)


@pytest.mark.parametrize("client", FORMATS)
def test_a_loop_that_its_server_stopped_is_asked_for_again(client):
    looped = b"".join(map(answers.frame, [chunk(content="and then"), chunk("repetition_truncation")])) + answers.DONE
    done = run(client, ["openai"], [looped, whole("openai", answers.TEXT)], on_cut="hold")
    assert (done.result.text, done.record.attempts[0].flaw) == (answers.TEXT.text, "loop")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("stop_loops", [False, True])
def test_stop_loops_gives_an_error_ending(provider, stop_loops):
    text = REPEATS["a sentence"][0]
    reply = whole(provider, Answer((text[:5000], text[5000:])))
    done = run("openai", [provider], [reply], on_cut="error", server={"stop_loops": stop_loops})
    assert (done.result.text, done.record.flaw) == ((text[:5000], "loop") if stop_loops else (text, None))
    assert bool(done.result.error) == stop_loops
