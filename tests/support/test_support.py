"""The other tests are only as good as these tools."""

import gzip
import os
import threading
from http.client import IncompleteRead

import pytest

from tests.support import answers
from tests.support.client import ask
from tests.support.environment import clean_environment, wait_for
from tests.support.provider import DROP, HANG, RESET, Reply, answering, refusal
from tests.support.questions import FORMATS, VARIANTS
from tests.support.reader import assert_same, read_stream


@pytest.mark.parametrize("format", FORMATS + VARIANTS)
def test_every_sample_reads_back(provider, format):
    for answer in (answers.TEXT, answers.CALLS, answers.THOUGHT, answers.TOO_LONG):
        provider.script("m", answering(answer))
        assert_same(ask(provider.url, format).read(), answer)
        assert_same(ask(provider.url, format, stream=True, stream_options={"include_usage": True}).read(), answer)


@pytest.mark.parametrize("format", FORMATS + VARIANTS)
def test_the_reader_refuses_a_missing_doubled_or_foreign_ending(format):
    frames = answers.stream(format).whole
    faulty = [frames[:length] for length in range(len(frames))]
    faulty += [[*frames, extra] for extra in (frames[-1], answers.DONE, answers.error_frame(format))]
    for each in [*faulty, [*frames[:-1], frames[-1][:-1]]]:
        with pytest.raises(AssertionError):
            read_stream(format, b"".join(each))


def test_replies_come_in_turn_and_the_last_repeats(provider):
    provider.script("m", refusal("openai", 429, "Slow down"), answering(answers.TEXT))
    assert [ask(provider.url, "openai").read().error for _ in range(3)] == ["Slow down", None, None]


@pytest.mark.parametrize("chunked", [True, False])
def test_a_reply_waits_for_its_event(provider, chunked):
    seen = threading.Event()
    provider.script("m", Reply(b"one", seen, b"two", chunked=chunked))
    response = ask(provider.url, "openai")
    assert response.read_until(b"one") == b"one"
    seen.set()
    assert response.body == b"onetwo"


def test_gzip(provider):
    provider.script("m", Reply(b"one", b"two", gzip=True))
    assert gzip.decompress(ask(provider.url, "openai").body) == b"onetwo"


@pytest.mark.parametrize(("step", "error"), [(DROP, IncompleteRead), (RESET, ConnectionResetError)])
def test_a_broken_connection(provider, step, error):
    provider.script("m", Reply(b"one", step))
    with pytest.raises(error):
        ask(provider.url, "openai").read()


def test_a_hang_up_is_noticed(provider):
    provider.script("m", Reply(b"one", HANG))
    response = ask(provider.url, "openai")
    assert provider.calls[0].hung_up_at is None
    response.close()
    assert wait_for(lambda: provider.calls[0].hung_up_at)


def test_keys_base_urls_and_proxies_are_left_behind(monkeypatch, tmp_path):
    names = {"OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "https_proxy", "SSEPROXY_CONFIG"}
    assert not names & set(os.environ)
    for name in names:
        monkeypatch.setenv(name, "made-up")
    assert not names & set(clean_environment(tmp_path))
