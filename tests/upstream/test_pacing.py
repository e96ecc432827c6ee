"""When the reads of a stream are spaced."""

from collections import Counter

import pytest

from sseproxy.upstream import pacing, reader
from sseproxy.upstream.pacing import BURST_BYTES, GROUP_SIZE, GROUPS, SPACING, Pace
from tests.support import answers
from tests.support.client import ask
from tests.support.provider import Reply


@pytest.fixture(autouse=True)
def _calm_worker(monkeypatch):
    monkeypatch.setattr(pacing, "_load", pacing._Load())


def simulate(streams, per_second, size=200):
    """Two seconds of evenly paced streams. Returns each stream's reads in the last one, and the longest delay."""
    paces, waiting_since, reads, delay = [Pace() for _ in range(streams)], [[] for _ in range(streams)], 0, 0
    for millisecond in range(1000, 3000):
        now = millisecond / 1000 + 0.0001  # no thread wakes on the dot
        for number, (pace, waiting) in enumerate(zip(paces, waiting_since, strict=True)):
            if (millisecond + number) % (1000 // per_second) == 0:
                waiting.append(now)
            if waiting and now >= pace.next_read_at:
                pace.note_read(size * len(waiting), now)
                pace.note_output(len(waiting))
                reads, delay = reads + (now >= 2), max(delay, round(now - waiting[0], 6))
                waiting.clear()
    return reads / streams, delay


def test_a_busy_worker_reads_each_stream_seldom_but_holds_no_event_for_long():
    reads, delay = simulate(40, 100)
    assert 24 <= reads <= 26 and 0 < delay <= SPACING <= 0.04


def test_streams_are_read_in_groups_whose_turns_are_spread(monkeypatch):
    monkeypatch.setattr(pacing, "BUSY_EVENTS", -1)
    turns = Counter()
    for number in range(GROUP_SIZE * GROUPS):
        pace, now = Pace(), 1 + number / 777
        pace.note_read(200, now - 0.01)
        pace.note_read(200, now)
        pace.note_output(1)
        assert now < pace.next_read_at <= now + SPACING
        turns[round(pace.next_read_at * 1000) % 40] += 1
    assert turns == dict.fromkeys(range(0, 40, 40 // GROUPS), GROUP_SIZE)


@pytest.mark.parametrize(
    "load", [(8, 50), (2, 1000), (400, 10), (40, 100, BURST_BYTES)], ids=["idle", "two fast", "slow", "bursts"]
)
def test_other_streams_are_read_at_once(load):
    assert simulate(*load) == (load[1], 0)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_gateway_pauses_only_when_busy_and_only_after_output(provider, single, monkeypatch, is_busy):
    answer, pauses = answers.Answer(tuple(f"w{number} " for number in range(20))), []
    monkeypatch.setattr(pacing, "BUSY_EVENTS", -1 if is_busy else 1e9)
    monkeypatch.setattr(pacing, "SPACING", 5)
    monkeypatch.setattr(reader, "sleep", pauses.append)
    comments = [b": thinking\n\n", 0.01] * 5
    frames = [step for frame in answers.stream("openai", answer).whole for step in (frame, 0.01)]
    provider.script("m", Reply(*comments), Reply(*comments, *frames))
    gateway = single()
    assert ask(gateway.url, "openai", stream=True).read().error and not pauses
    assert ask(gateway.url, "openai", stream=True).read().text == answer.text
    assert bool(pauses) == is_busy
