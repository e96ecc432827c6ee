"""Amazon's binary framing."""

import random

from tests.fuzz.bedrock import frames_of
from tests.providers.clouds import chunk, converse_stream, delta, prelude
from tests.support import answers

MESSAGES = converse_stream(answers.CALLS).whole
BODY = b"".join(MESSAGES)
FRAMES, _ = frames_of([BODY])


def whole_before(offset):
    return sum(len(b"".join(MESSAGES[: index + 1])) <= offset for index in range(len(MESSAGES)))


def test_reads_may_split_a_message_anywhere():
    assert len(FRAMES) == len(MESSAGES)
    assert frames_of([BODY[at : at + 1] for at in range(len(BODY))]) == (FRAMES, None)


def test_a_cut_gives_the_whole_messages_before_it():
    for at in range(0, len(BODY), 7):
        frames, repair = frames_of([BODY[:at]])
        assert frames == FRAMES[: whole_before(at)]
        assert bool(repair) == (at != len(b"".join(MESSAGES[: len(frames)])))


def test_any_flipped_bit_is_a_fault_and_nothing_after_it_counts():
    for at in random.Random(1).sample(range(len(BODY)), 300):
        frames, fault = frames_of([BODY[:at] + bytes([BODY[at] ^ 1 << at % 8]) + BODY[at + 1 :]])
        assert frames == FRAMES[: whole_before(at)] and "ChecksumMismatch" in fault


def test_a_length_is_refused_before_its_message_has_come():
    assert "max_event_bytes" in frames_of([prelude(1001, 0)], limit=1000)[1]
    assert "shorter than its own framing" in frames_of([prelude(12, 0)])[1]
    assert frames_of([delta(0, text="a" * 800)], limit=1000)[1] is None


def test_a_models_event_cannot_forge_another():
    [frame], _ = frames_of([chunk(b'{\r\n"type": "ping"\n\n}') + chunk(b'{"type": "a\\n\\nevent: message_stop"}')])
    assert frame.raw == b'event: ping\ndata: {"type": "ping"}\n\n'
