"""What models really do at the seam."""

import json

import pytest

from tests.engine.resume.model import STORY, cut_after, last_words, rest_of, run, whole
from tests.engine.resume.test_rules import SAID, cut, rest
from tests.support import answers
from tests.support.questions import FORMATS
from tests.translate.rig import chunk, having, through

REST = STORY.text.removeprefix(SAID)


def saying(template, stop="end"):
    def play(format, body):
        return whole(format, answers.Answer(tuple(template.format(last_words(body))), stop=stop))

    return play


@pytest.mark.parametrize("repeat", ["\n\n{}", "<last_words>{}</last_words>", " <last_words>{}"])
def test_white_space_or_tags_around_the_repeat_go_with_it(repeat):
    assert run("openai", ["openai"], [cut, saying(repeat + REST)]).result.text == STORY.text


@pytest.mark.parametrize("new", ["\n\nA new paragraph.", "<b>bold</b>"])
def test_without_a_repeat_they_are_text(new):
    assert run("openai", ["openai"], [cut, saying(new)]).result.text == SAID + new


def test_a_model_that_stops_inside_its_repeat_has_run_out_or_failed():
    result = run("openai", ["openai"], [cut, saying("{:.20}", stop="length")]).result
    assert (result.text, result.stop) == (SAID, "length")
    result = run("openai", ["openai"], [cut, saying("{:.20}")]).result
    assert result.text == SAID and result.error


@pytest.mark.parametrize("client", FORMATS)
@pytest.mark.parametrize(
    "reply",
    [answers.error_frame("openai", 400, "Filtered"), answers.frame(chunk("stop", refusal="No.")) + answers.DONE],
    ids=["filter", "refusal"],
)
def test_a_further_attempt_that_refuses_is_the_last(client, reply):
    done = run(client, ["openai"], [cut, reply, rest])
    assert (done.result.text, len(done.calls)) == (SAID, 2) and done.result.error


def test_a_character_that_came_in_halves():
    halves = [b"data: %b\n\n" % json.dumps(chunk(content=each)).encode() for each in ("\ud83d", "\ude42")]
    done = run("openai", ["openai"], [cut("openai", None) + b"".join(halves), saying("{} End.")])
    assert "".join(having(done.events, "content")) == SAID + "\ud83d\ude42 End."
    assert len(run("openai", ["openai"], [cut("openai", None) + halves[0], rest]).calls) == 1


def test_a_cut_leaves_no_empty_block():
    thought = cut_after("anthropic", answers.THOUGHT, '"text": ""')
    done = run("anthropic", ["anthropic"], [thought, whole("anthropic", answers.Answer(calls=answers.CALLS.calls))])
    assert [block["type"] for block in having(done.events, "content_block")] == ["thinking", "tool_use", "tool_use"]


def test_a_continued_gemini_call_goes_back_with_googles_stand_in():
    answer = answers.Answer(STORY.pieces, calls=answers.CALLS.calls, stop="calls")
    done = run("gemini", ["gemini"], [cut, lambda format, body: whole(format, rest_of(answer, body))])
    parts = [part for each in having(done.events, "parts") for part in each]
    sent = through("gemini", "gemini", {"contents": [{"role": "model", "parts": parts}]}).sent
    assert having(sent, "thoughtSignature") == ["skip_thought_signature_validator"]


def test_a_clients_own_prefill_is_extended_and_loses_its_flags_before_an_instruction():
    messages = [{"role": "user", "content": "Tell"}, {"role": "assistant", "content": "So: ", "prefix": True}]
    done = run(
        "openai", ["openai"], [cut, saying("{}" + REST)], fields={"messages": messages, "continue_final_message": True}
    )
    body = done.calls[1][1]
    assert body["messages"][1:-1] == [{"role": "assistant", "content": "So: " + SAID}]
    assert "continue_final_message" not in body and done.result.text == STORY.text


def test_think_tags_do_not_land_in_the_middle_of_an_answer():
    done = run("openai", ["openai"], [cut, saying("<think>Hm.</think>{}" + REST)], think_tags=True)
    assert done.result.text == STORY.text
