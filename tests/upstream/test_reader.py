"""The reader, and its one `iter_lines`."""

import io
import time

import requests

from sseproxy.framing.frame import joined
from sseproxy.upstream import reader as reading
from sseproxy.upstream.reader import reader_of
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import PATIENCE, wait_for
from tests.support.provider import Reply


def test_one_iter_lines_reads_a_stream_and_the_client_gets_its_lines(provider, single, monkeypatch):
    calls, usual = [], requests.Response.iter_lines

    def shouting(response):
        calls.append(response)
        return (line.replace(b"Hello", b"HELLO") for line in usual(response))

    monkeypatch.setattr(requests.Response, "iter_lines", shouting)
    provider.script("m", Reply(*[step for frame in answers.stream("anthropic").whole for step in (frame, 0.01)]))
    assert ask(single("anthropic").url, "anthropic", stream=True).read().text.startswith("HELLO")
    assert len(calls) == 1


def test_a_thread_that_reads_ahead_stays_only_a_little_ahead():
    body = io.BytesIO(b"data: {}\n\n" * 200_000)
    response = requests.Response()
    response.status_code, response.raw = 200, io.BufferedReader(body)
    reader = reader_of(response)
    reader.start(1000)
    taken = len(joined(reader.take(PATIENCE)[0]))
    wait_for(lambda: body.tell() > taken + reading.MAX_AHEAD, "the thread to read ahead")
    time.sleep(0.1)
    assert body.tell() <= taken + reading.MAX_AHEAD + 2 * reading.READ_SIZE
    reader.close()
    wait_for(lambda: body.closed, "the thread to close the response")


def test_a_last_line_without_its_ending_counts_when_the_provider_then_hangs(provider, single):
    frames = answers.stream("gemini")
    provider.script("m", Reply(b"".join(frames.whole).rstrip(), float("inf")))
    assert ask(single("gemini", idle_timeout=0.3).url, "gemini", stream=True).read().stop


def test_a_cut_inside_an_http_chunk_keeps_the_whole_events_before_it(provider, single):
    sent = b"".join(answers.stream("openai").cut)
    headers = {"transfer-encoding": "chunked"}
    provider.script("m", Reply(b"%x\r\n%b" % (len(sent) + 99, sent), headers=headers, chunked=False))
    result = ask(single().url, "openai", stream=True).read()
    assert result.text == answers.TEXT.text and result.error


def test_so_does_a_garbled_chunk(provider, single):
    sent = b"".join(answers.stream("openai").cut)
    body = b"%x\r\n%b\r\n%b\r\n" % (len(sent), sent, b"z" * 99)
    provider.script("m", Reply(body, headers={"transfer-encoding": "chunked"}, chunked=False))
    result = ask(single().url, "openai", stream=True).read()
    assert result.text == answers.TEXT.text and result.error
