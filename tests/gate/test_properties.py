"""However a reply is split into reads, and wherever it is cut."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gate.harness import gate_alone
from tests.support import answers
from tests.support.questions import FORMATS, PAIRS, VARIANTS
from tests.support.reader import assert_same

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
formats = st.sampled_from((*FORMATS, *VARIANTS))
samples = st.sampled_from([answers.TEXT, answers.CALLS, answers.THOUGHT, answers.TOO_LONG])
line_endings = st.sampled_from([b"\n", b"\r\n", b"\r"])
noise = st.sampled_from([answers.DONE, b"\n", b": note\n\n", b": note\n", b"data: {\n\n", b"id: 1\n\n", b"\xff\n\n"])


def split(data, sent):
    places = data.draw(st.lists(st.integers(0, len(sent)), max_size=12) | st.just(range(len(sent))))
    return [sent[start:end] for start, end in pairwise([0, *sorted(places), len(sent)]) if start < end]


@seeded
@given(formats, formats, samples, line_endings, st.booleans(), st.data())
def test_the_output_does_not_depend_on_the_reads(client, provider, answer, ending, stream, data):
    frames = answers.stream(provider, answer).whole
    for extra in data.draw(st.lists(noise, max_size=2)):
        frames.insert(data.draw(st.integers(0, len(frames))), extra)
    sent = data.draw(st.sampled_from([b"", b"\xef\xbb\xbf"])) + b"".join(frames).replace(b"\n", ending)
    sent = sent[: data.draw(st.none() | st.integers(0, len(sent)))]
    at_once = gate_alone(provider, [sent], client, stream=stream)
    assert gate_alone(provider, split(data, sent), client, stream=stream) == at_once
    at_once.read()  # fails unless there is exactly one ending


@seeded
@given(formats, samples, st.booleans(), st.data())
def test_nor_does_that_of_a_streamed_array(client, answer, array, data):
    sent = b"[" + b",\r\n".join(each[6:-2] for each in answers.stream("gemini", answer).whole) + b"]"
    whole = len(sent) - 1
    sent = sent[: data.draw(st.none() | st.integers(0, len(sent)))]
    array = array and client in ("gemini", *VARIANTS)
    at_once = gate_alone("gemini", [sent], client, array=array)
    assert gate_alone("gemini", split(data, sent), client, array=array) == at_once
    assert bool(at_once.read().error) == (len(sent) < whole)


@seeded
@given(formats, formats, samples, line_endings, st.booleans(), st.data())
def test_a_success_means_a_complete_answer(client, provider, answer, ending, stream, data):
    frames = answers.stream(provider, answer)
    sent = b"".join(frames.whole).replace(b"\n", ending)
    complete_at = len(b"".join([*frames.cut, frames.finish[0]]).replace(b"\n", ending).rstrip())
    cut = data.draw(st.integers(0, len(sent)) | st.integers(complete_at - 3, complete_at + 3))
    result = gate_alone(provider, split(data, sent[:cut]), client, stream=stream).read()
    if cut >= complete_at:
        assert_same(result, answer, usage=False)
    else:
        assert result.error
        assert answer.text.startswith(result.text)


@pytest.mark.parametrize("format", FORMATS)
def test_passthrough_cut_at_every_byte(format):
    frames = answers.stream(format)
    sent, complete_at = b"".join(frames.whole), len(b"".join([*frames.cut, frames.finish[0]]).rstrip())
    failed = [bool(gate_alone(format, [sent[:cut]]).read().error) for cut in range(len(sent) + 1)]
    assert failed == [cut < complete_at for cut in range(len(sent) + 1)]


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_text_survives_a_split_at_every_byte(client, provider):
    sent = b"".join(answers.stream(provider, answers.CALLS).whole)
    assert_same(gate_alone(provider, [bytes([each]) for each in sent], client).read(), answers.CALLS)
