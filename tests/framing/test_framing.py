"""The spellings of an event that the grammar allows, and its size."""

import pytest

from sseproxy.framing.bodies import AnyDeframer
from sseproxy.upstream.lines import pieces
from tests.gate.harness import gate_alone
from tests.support import answers
from tests.support.questions import FORMATS
from tests.support.reader import assert_same


def frames_of(*reads):
    deframer = AnyDeframer(1000)
    return [(each.name, each.data) for piece in pieces(iter(reads), 1000) for each in deframer.feed(piece)]


@pytest.mark.parametrize(
    "reads",
    [
        [b"event: e\ndata: {}\n\n"],
        [b"event:e\ndata:{}\n\n"],
        [b"\xef\xbb", b"\xbfevent: e\ndata: {}\n\n"],
        [b"event: e\r", b"\ndata: {}\r", b"\n\r", b"\n"],
        [b"event: e\rdata: {}\r\r"],
        [b": note\nid: 7\nretry: 10\ndata: {}\nevent: e\n\n"],
    ],
)
def test_spellings_of_one_event(reads):
    assert frames_of(*reads) == [(b"e", b"{}")]


def test_data_lines_are_joined():
    assert frames_of(b'data: {"a":\ndata: 1}\n\n') == [(None, b'{"a":\n1}')]


@pytest.mark.parametrize("frame", [b"data:\n\n", b"data: \n\n", b"data:  \r\n\r\n"])
def test_an_empty_data_line_has_no_data(frame):
    assert frames_of(frame) == [(None, None)]


def test_a_comment_alone_has_no_data():
    assert frames_of(b": note\n\n") == [(None, None)]


@pytest.mark.parametrize("format", FORMATS)
def test_unicode_line_separators_are_text(format):
    answer = answers.Answer(("a\u2028b\u0085c\u2029",))
    sent = b"".join(answers.stream(format, answer).whole)
    assert gate_alone(format, [sent]).body == sent


@pytest.mark.parametrize("client", FORMATS)
def test_a_translation_writes_one_data_line_with_its_space(client):
    provider = "anthropic" if client == "openai" else "openai"
    sent = b"".join(answers.stream(provider).whole).replace(b"data: {", b"data:{\ndata:")
    result = gate_alone(provider, [sent], client)
    assert_same(result.read(), answers.TEXT)
    assert all(each.count(b"\n") <= 1 and b"data: " in each for each in result.body.split(b"\n\n")[:-1])


@pytest.mark.parametrize("size", [200_000, 20_000_000])
def test_a_long_line_arrives_whole(size):
    sent = b"".join(answers.stream("openai", answers.Answer(("x" * size,))).whole)
    assert gate_alone("openai", [sent[at : at + 65536] for at in range(0, len(sent), 65536)]).body == sent


@pytest.mark.parametrize("reads", [[b"data: " + b"x" * 2000], [b"data: x\n"] * 200, [b"data: %b\n\n" % (b"x" * 2000)]])
def test_an_event_past_the_limit_is_an_error_that_names_it(reads):
    result = gate_alone("openai", [*answers.stream("openai").cut, *reads], limit=1000).read()
    assert result.text == answers.TEXT.text
    assert "max_event_bytes (1000)" in result.error


def test_the_limit_is_on_an_event_and_not_on_a_read():
    answer = answers.Answer(("word",) * 100)
    assert_same(gate_alone("openai", [b"".join(answers.stream("openai", answer).whole)], limit=1000).read(), answer)
