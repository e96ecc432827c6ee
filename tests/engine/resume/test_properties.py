"""Wherever an answer is cut, the client gets all of it, once."""

from itertools import pairwise

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sseproxy.engine.echo import echo_length
from tests.engine.resume.model import rest_of, run, whole
from tests.support import answers
from tests.support.questions import FORMATS, VARIANTS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)
formats = st.sampled_from(FORMATS)
gaps = st.sampled_from(["", " ", " ", "\n", "\n\n", "\n    ", " " * 20, "```\n", "北🙂", '\\"', "data: [DONE]"])


@st.composite
def whole_answers(draw):
    """Its words are numbered, since text that repeats itself at the seam is beyond the promise."""
    text = "Q" + "".join(f"w{number}x{draw(gaps)}" for number in range(draw(st.integers(0, 30))))
    text += "\n```" if text.count("```") % 2 else "end."  # or else a cut at its very end could not be told from others
    places = sorted({0, len(text), *draw(st.lists(st.integers(0, len(text)), max_size=12))})
    pieces = tuple(text[start:end] for start, end in pairwise(places))
    calls = answers.CALLS.calls[: draw(st.sampled_from([0, 0, 1, 2]))]
    reasoning = draw(st.sampled_from(["", "", "Let me think."]))
    return answers.Answer(pieces, reasoning, calls, "calls" if calls else "end")


@seeded
@given(
    st.sampled_from([*FORMATS, *FORMATS, *VARIANTS]),
    st.lists(formats, min_size=1, max_size=3),
    whole_answers(),
    st.lists(st.floats(0, 1), min_size=1, max_size=2),
    st.sampled_from([("no", "repeats"), ("no", "restarts"), ("plain", "goes on"), ("plain", "restarts")]),
    st.sampled_from(["continue", "continue", "continue", "hold"]),
    st.booleans(),
)
def test_any_cuts_leave_the_whole_answer_once(client, targets, answer, cuts, model, on_cut, array):
    prefill, manner = model

    def play(share):
        def reply(format, body):
            sent = whole(format, rest_of(answer, body, manner) if "Q" in str(body) else answer)
            return sent[: round(len(sent) * share)]

        return reply

    array = array and client not in ("openai", "responses", "anthropic")
    profiles = {"*": {"prefill": prefill}}
    done = run(client, targets, [*map(play, cuts), play(1)], on_cut=on_cut, array=array, profiles=profiles)
    # A failure before any output is for fallback, which tries each target only once.
    assume(done.status == 200)
    result = done.result  # reading it fails unless it has one opening, unbroken indexes and one ending
    assert (result.error, result.text, result.stop) == (None, answer.text, answer.stop)
    assert [call[1:] for call in result.calls] == [call[1:] for call in answer.calls]
    assert done.record.ending in ("clean", "repaired")


@seeded
@given(whole_answers(), st.data())
def test_a_verdict_on_an_echo_does_not_change_with_more_text(answer, data):
    text = answer.text
    said = text[: data.draw(st.integers(1, len(text)))]
    start = data.draw(st.integers(0, max(len(said.rstrip()) - 16, 0)))
    verdicts = {echo_length(said, text[start:end], asked_for="", is_all=False) for end in range(start + 1, len(text))}
    verdicts.add(echo_length(said, text[start:], asked_for="", is_all=True))
    assert verdicts - {None} == {len(said) - start}
