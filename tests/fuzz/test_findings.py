"""What fuzzing has found, each as the smallest input that shows it."""

from tests.gate.harness import gate_alone
from tests.support import answers

FRAMES = answers.stream("anthropic")


def with_frame(data):
    return [*FRAMES.cut, b"data: %b\n\n" % data, *FRAMES.finish, *FRAMES.terminator]


def test_a_block_whose_type_is_no_text_ends_a_translation_in_an_error():
    frames = with_frame(b'{"type": "content_block_start", "index": 5, "content_block": {"type": {}}}')
    assert "not in its format" in gate_alone("anthropic", frames, "openai").read().error


def test_an_error_inside_a_delta_is_an_error():
    frames = with_frame(b'{"type": "content_block_delta", "index": 0, "delta": {}, "error": "Overloaded"}')
    assert "Overloaded" in gate_alone("anthropic", frames).read().error
