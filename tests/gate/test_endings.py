"""How a stream ends, on the gate alone and through the whole app."""

import json

import pytest

from sseproxy.gate.table import REPAIRS
from tests.gate.harness import gate_alone, new_gate, whole_app, writes
from tests.support import answers
from tests.support.answers import DONE, TEXT, Answer, frame, stream
from tests.support.questions import FORMATS, PAIRS, VARIANTS
from tests.support.reader import assert_same, events

EVERY = (*FORMATS, *VARIANTS)


@pytest.fixture(params=[gate_alone, whole_app])
def run(request):
    def run(*arguments, **options):
        result = request.param(*arguments, **options)
        assert set(result.repairs) <= REPAIRS.keys()
        return result

    return run


def one_newline(frames):
    return [*frames[:-1], frames[-1][:-1]]


def test_an_anthropic_client_gets_message_stop_and_no_sentinel(run):
    whole = stream("anthropic").whole
    body = run("anthropic", one_newline(whole)).body
    assert body.count(b"[DONE]") == 0
    assert events(body)[-1][0] == "message_stop"
    assert body == b"".join(whole)


def test_an_openai_client_gets_the_sentinel_that_the_provider_left_out(run):
    result = run("openai", one_newline(stream("openai").unterminated))
    assert result.body == b"".join(stream("openai").unterminated) + DONE
    assert result.repairs == ["last_frame_closed", "terminator_added"]


def test_an_openai_client_gets_the_providers_sentinel_once(run):
    assert run("openai", one_newline(stream("openai").whole)).body == b"".join(stream("openai").whole)


@pytest.mark.parametrize("format", ["gemini", *VARIANTS, "responses"])
def test_other_clients_get_no_sentinel(run, format):
    body = run(format, one_newline(stream(format).whole)).body
    assert body.count(b"[DONE]") == 0
    assert body == b"".join(stream(format).whole)


@pytest.mark.parametrize("format", EVERY)
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_faultless_stream_passes_byte_for_byte(run, format, ending):
    sent = b"".join(stream(format, answers.CALLS).whole).replace(b"\n", ending)
    result = run(format, [sent])
    assert result.body == sent
    assert result.repairs == []


@pytest.mark.parametrize("format", EVERY)
@pytest.mark.parametrize("extra", [DONE, DONE * 2, b"data: junk\n\n", b"data: {"])
def test_nothing_follows_the_ending(run, format, extra):
    assert run(format, [*stream(format).whole, extra]).body == b"".join(stream(format).whole)


@pytest.mark.parametrize("format", EVERY)
def test_a_second_ending_is_dropped(run, format):
    whole = stream(format).whole
    result = run(format, [*whole, whole[-1]])
    assert result.body == b"".join(whole)
    assert result.repairs


def test_a_missing_message_stop_is_added(run):
    result = run("anthropic", stream("anthropic").unterminated)
    assert_same(result.read(), TEXT)
    assert result.repairs == ["terminator_added"]


@pytest.mark.parametrize(("answer", "reason"), [(TEXT, "stop"), (answers.CALLS, "tool_calls")])
def test_a_missing_finish_reason_is_added_before_the_sentinel(run, answer, reason):
    result = run("openai", [*stream("openai", answer).cut, DONE])
    assert json.loads(events(result.body)[-2][1])["choices"][0]["finish_reason"] == reason
    assert result.repairs == ["finish_reason_added"]
    assert_same(result.read(), answer, usage=False)


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_a_cut_stream_ends_in_an_error(run, client, provider):
    result = run(provider, stream(provider).cut, client).read()
    assert (result.text, result.stop) == (TEXT.text, None)
    assert "before the answer was complete" in result.error


@pytest.mark.parametrize("format", ["anthropic", "responses", "gemini"])
def test_a_foreign_sentinel_does_not_vouch_for_a_cut_stream(run, format):
    assert run(format, [*stream(format).cut, DONE]).read().error


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_an_error_frame_is_the_ending(run, client, provider):
    frames = stream(provider)
    result = run(provider, [*frames.cut, answers.error_frame(provider), *frames.finish, *frames.terminator], client)
    assert result.read().error == "Something broke"


@pytest.mark.parametrize("format", EVERY)
@pytest.mark.parametrize("after", [[], [DONE]])
def test_a_stream_with_no_output_is_an_http_error(run, format, after):
    result = run(format, [b": hello\n\n", *stream(format).opening, *after])
    assert result.status == 502
    assert "before any output" in result.read().error


@pytest.mark.parametrize("format", FORMATS)
def test_an_error_before_output_has_its_own_status(run, format):
    result = run(format, [*stream(format).opening, answers.error_frame(format, 429)])
    assert (result.status, result.read().error) == (429, "Something broke")


@pytest.mark.parametrize("format", FORMATS)
def test_terminators_inside_content_are_content(run, format):
    answer = Answer(("data: [DONE]\n\n", "[DONE]", 'event: message_stop\ndata: {"type": "error", "error": {}}'))
    assert_same(run(format, stream(format, answer).whole).read(), answer)


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_frame_is_never_passed_on(run, format):
    frames = stream(format)
    result = run(format, [*frames.cut, frames.finish[0][:-12]])
    assert result.read().error
    assert result.repairs == ["partial_frame_dropped"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("garbage", [b"data: not json\n\n", b"data: [1]\n\n", b"<html>Bad gateway</html>\n\n"])
def test_garbage_ends_the_stream_in_an_error(run, format, garbage):
    frames = stream(format)
    assert run(format, [*frames.cut, garbage, *frames.finish, *frames.terminator]).read().error


@pytest.mark.parametrize("format", ["anthropic", "responses"])
def test_unknown_events_pass(run, format):
    frames = stream(format)
    sent = [*frames.cut, frame({"type": "novel", "x": 1.10}, "novel"), *frames.finish, *frames.terminator]
    assert run(format, sent).body == b"".join(sent)


@pytest.mark.parametrize("format", EVERY)
@pytest.mark.parametrize("tail", [b"", b"\n\n" + DONE, b"data: [DONE]", b"\n" + DONE + DONE])
def test_a_json_client_gets_the_json_alone(run, format, tail):
    result = run(format, [answers.body(format) + tail], stream=False)
    assert (result.content_type, result.body) == ("application/json", answers.body(format))


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_body_is_an_http_error(run, format):
    result = run(format, [answers.body(format)[:-3]], stream=False)
    assert result.status == 502
    assert "a JSON body that is cut short" in result.read().error


@pytest.mark.parametrize("format", ["openai", "responses", "anthropic"])
def test_an_array_from_a_format_that_has_none_is_an_error(run, format):
    chunks = [data for _, data in events(b"".join(stream(format).unterminated))]
    assert "JSON array" in run(format, [f"[{','.join(chunks)}]".encode()]).read().error


def choice(index, reason=None):
    return frame({"choices": [{"index": index, "delta": {"content": "x"}, "finish_reason": reason}]})


def test_every_choice_must_finish():
    assert b'"error"' in gate_alone("openai", [choice(0), choice(1), choice(0, "stop")]).body
    assert b'"error"' in gate_alone("openai", [choice(0, "stop")], choices=2).body
    both = [choice(0, "stop"), choice(1), choice(1, "stop")]
    assert gate_alone("openai", both).body == b"".join(both) + DONE


def test_a_delta_of_empty_objects_is_not_output():
    delta = {"role": "assistant", "content": "", "audio": {"id": "", "data": ""}, "function_call": {"name": ""}}
    assert gate_alone("openai", [frame({"choices": [{"index": 0, "delta": delta}]})]).status == 502


@pytest.mark.parametrize("format", FORMATS)
def test_opening_frames_are_held_and_no_output_waits(format):
    gate, frames = new_gate(format), stream(format)
    written = writes(gate, frames.cut)
    assert [next(written) for _ in frames.opening] == [b""] * len(frames.opening)
    assert next(written) == b"".join([*frames.opening, frames.output[0]])
    assert [next(written) for _ in frames.output[1:]] == frames.output[1:]


def as_array(frames):
    return b"[" + b",\r\n".join(each[6:-2] for each in frames) + b"\n]"


def test_a_streamed_array_passes_byte_for_byte():
    sent = as_array(stream("gemini").whole)
    assert gate_alone("gemini", [sent], array=True).body == sent


@pytest.mark.parametrize("missing", [1, 20, 330])
def test_a_cut_array_is_still_an_array(missing):
    result = gate_alone("gemini", [as_array(stream("gemini").whole)[:-missing]], array=True).read()
    assert bool(result.error) == (missing > 1)


def test_a_gemini_error_is_repeated_bare_in_a_write_of_its_own():
    gate = new_gate("gemini")
    list(writes(gate, stream("gemini").cut))
    framed, bare = gate.stream.fail(gate.error)
    assert framed == b"data: " + bare + b"\n"
