"""Keep-alives and time-outs."""

import json
import threading

import pytest

from tests.support import answers
from tests.support.client import ask
from tests.support.environment import wait_for
from tests.support.provider import HANG, Reply, answering, refusal
from tests.support.questions import FORMATS
from tests.support.reader import assert_same, events
from tests.support.sockets import silent_server, table_for

OFTEN = 0.02
SHORT = 0.2  # for a time-out that nothing has to beat
ROOMY = 1.5  # for one that a healthy provider has to beat, on a busy machine too


@pytest.mark.parametrize("format", FORMATS)
def test_a_client_gets_bytes_before_the_providers_status_line(provider, single, format):
    heard = threading.Event()
    provider.script("m", answering(answers.TEXT, before=heard))
    response = ask(single(format, keepalive=OFTEN).url, format, stream=True)
    line = b"\n" if format == "gemini" else b": keep-alive\n"
    assert response.status == 200 and response.read_until(line * 2).startswith(line * 2)
    heard.set()
    assert_same(response.read(), answers.TEXT, usage=False)


@pytest.mark.parametrize("format", FORMATS)
def test_a_keep_alive_commits_the_status_but_does_not_rule_out_fallback(provider, chain, format):
    heard = threading.Event()
    provider.script("first", Reply(*answers.stream(format).opening, heard, answers.error_frame(format, 529)))
    response = ask(chain(format, keepalive=OFTEN).url, format, stream=True)
    provider.wait_for_call()
    assert response.status == 200 and response.read_until(b"\n")
    heard.set()
    assert_same(response.read(), answers.TEXT, usage=False)
    assert [call.model for call in provider.calls] == ["first", "second"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_refusal_after_a_keep_alive_becomes_an_error_ending(provider, single, format):
    heard = threading.Event()
    provider.script("m", refusal(format, 429, "Slow down", before=heard))
    response = ask(single(format, keepalive=OFTEN).url, format, stream=True)
    heard.set()
    assert response.status == 200 and response.read().error == "Slow down"


@pytest.mark.parametrize("upstream", ["openai", "anthropic", "responses"])
@pytest.mark.parametrize(("client", "event"), [("anthropic", "ping"), ("responses", "response.in_progress")])
def test_a_begun_answer_is_kept_alive_with_a_real_event(provider, single, upstream, client, event):
    frames, heard = answers.stream(upstream), threading.Event()
    begun = len(frames.opening) + 1
    provider.script("m", Reply(*frames.whole[:begun], heard, *frames.whole[begun:]))
    response = ask(single(upstream, keepalive=OFTEN).url, client, stream=True)
    output = response.read_until(b"Hello")
    response.read_until(output[output.index(b"Hello") :].partition(b"\n")[0] + f"\n\nevent: {event}\n".encode())
    heard.set()
    assert_same(response.read(), answers.TEXT)


@pytest.mark.parametrize(("format", "line"), [("openai", b": keep-alive\n"), ("gemini", b"\n")])
def test_chat_gets_a_comment_with_no_blank_line_and_gemini_only_blank_lines(provider, single, format, line):
    frames, heard = answers.stream(format, usage=False), threading.Event()
    provider.script("m", Reply(b"".join(frames.cut), heard, *frames.finish, *frames.terminator))
    response = ask(single(format, keepalive=OFTEN).url, format, stream=True)
    response.read_until(frames.cut[-1] + line * 3)
    heard.set()
    assert response.body.replace(line, b"") == b"".join(frames.whole).replace(line, b"")
    assert response.read().stop


def test_no_keep_alive_lands_inside_an_event(provider, single):
    frames, heard = answers.stream("anthropic"), threading.Event()
    [finish] = frames.finish
    provider.script("m", Reply(b"".join(frames.cut) + finish[:40], heard, finish[40:], *frames.terminator))
    response = ask(single("anthropic", keepalive=OFTEN).url, "anthropic", stream=True)
    response.read_until(frames.cut[-1] + b"event: ping")
    heard.set()
    assert [each for each in events(response.body) if each[0] != "ping"] == events(b"".join(frames.whole))


def test_a_json_client_gets_no_keep_alive_and_so_keeps_its_status(provider, single):
    provider.script("m", refusal("openai", 429, before=10 * OFTEN))
    response = ask(single(keepalive=OFTEN).url, "openai")
    assert (response.status, response.body) == (429, answers.error_body("openai", 429))


def test_a_provider_that_never_answers_times_out_and_the_next_takes_over(provider, chain):
    provider.script("first", Reply(before=HANG))
    gateway = chain(keepalive=OFTEN, first_output_timeout=ROOMY)
    assert ask(gateway.url, "anthropic", stream=True).read().text == answers.TEXT.text
    assert [each.status for each in gateway.record().attempts] == [504, 200]
    wait_for(lambda: provider.calls[0].hung_up_at, "the silent connection to close")


def test_pings_do_not_count_as_first_output(provider, single):
    provider.script("m", Reply(*[b": ping\n\n", 0.01] * 10_000))
    response = ask(single(first_output_timeout=SHORT).url, "openai", stream=True)
    assert response.status == 504 and "first_output_timeout" in response.read().error


@pytest.mark.parametrize("ping", [b": still here\n", answers.frame({"type": "ping"}, "ping")], ids=["comment", "ping"])
def test_a_provider_that_sends_only_pings_is_not_idle(provider, single, ping):
    frames = answers.stream("anthropic")
    provider.script("m", Reply(*frames.cut, *[ping, ROOMY / 20] * 22, *frames.finish, *frames.terminator))
    assert_same(ask(single("anthropic", idle_timeout=ROOMY).url, "anthropic", stream=True).read(), answers.TEXT)


def test_the_gateways_own_keep_alives_do_not_reset_the_idle_timer(provider, single):
    provider.script("m", Reply(b"".join(answers.stream("openai").cut), HANG))
    gateway = single(keepalive=OFTEN, idle_timeout=SHORT)
    response = ask(gateway.url, "openai", stream=True)
    assert "idle_timeout" in gateway.record().error
    assert "idle_timeout" in response.read().error


def test_a_connection_that_is_never_completed_times_out(embed):
    with silent_server() as server:
        response = ask(embed({"p": table_for(server, "https")}, connect_timeout=SHORT).url, "openai")
        assert response.status == 504 and "could not be reached (timed out)" in response.read().error


def test_a_slow_responses_stream_still_repeats_the_request_at_its_end(provider, single):
    frames, heard = answers.stream("openai"), threading.Event()
    provider.script("m", Reply(*frames.cut, heard, *frames.finish, *frames.terminator))
    response = ask(single().url, "responses", stream=True, instructions="Be brief.")
    heard.set()
    assert json.loads(events(response.body)[-1][1])["response"]["instructions"] == "Be brief."
