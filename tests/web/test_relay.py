"""`relay` in a Flask view, on a real upstream socket."""

import threading

import pytest
import requests
import responses
from flask import Flask

import sseproxy
from tests.support import answers, reader
from tests.support.environment import PATIENCE, wait_for
from tests.support.provider import DROP, HANG, JSON, RESET, Reply, answering, refusal
from tests.support.questions import FORMATS, PAIRS, question, route

KEY = "made-up-provider-key"


@pytest.fixture
def records():
    return []


@pytest.fixture
def chat(provider, records):
    """`chat(format, ...)` calls a view that relays the provider's reply."""

    def chat(format, to=None, *, stream=True, asked=None, timeout=PATIENCE, lazily=True, after=None):
        app, asked = Flask(__name__), stream if asked is None else asked
        usage = {"stream_options": {"include_usage": True}} if format == "openai" and asked else {}

        @app.post("/")
        def view():
            upstream = requests.post(
                provider.url + route(format, stream=asked),
                json=question(format, stream=asked, **usage),
                headers={"authorization": f"Bearer {KEY}"},
                stream=lazily,
                timeout=timeout,
            )
            return sseproxy.relay(upstream, format, to=to, stream=stream, on_complete=records.append)

        app.after_request(after or (lambda response: response))
        return app.test_client().post("/")

    return chat


def read(format, response):
    return reader.read(format, response.data, response.content_type)


@pytest.mark.parametrize(("to", "format"), PAIRS)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("asked", [True, False])
def test_the_client_gets_its_format_and_mode(provider, chat, records, to, format, stream, asked):
    provider.script("m", answering(answers.CALLS))
    response = chat(format, to, stream=stream, asked=asked)
    assert response.mimetype == ("text/event-stream" if stream else JSON)
    reader.assert_same(read(to, response), answers.CALLS, usage=False)
    assert [record.tokens.input for record in records] == [answers.CALLS.usage.input]


@pytest.mark.parametrize("options", [{}, {"chunked": False}, {"gzip": True}])
def test_events_are_live(provider, chat, options):
    frames, go_on = answers.stream("anthropic"), threading.Event()
    provider.script("m", Reply(b"".join(frames.cut), go_on, *frames.finish, *frames.terminator, **options))
    body = chat("anthropic").iter_encoded()
    first = next(body)
    go_on.set()
    assert (first, first + b"".join(body)) == (b"".join(frames.cut), b"".join(frames.whole))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("cut", [[], [DROP], [0.05, RESET]])
def test_a_cut_ends_in_an_error(provider, chat, records, format, cut):
    provider.script("m", Reply(*answers.stream(format).cut, *cut))
    assert read(format, chat(format)).error
    assert [record.ending for record in records] == ["failed"]


def test_the_calls_time_out_bounds_a_silence(provider, chat):
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    assert "silent" in read("openai", chat("openai", timeout=(PATIENCE, 1))).error


def test_an_http_error_keeps_its_status_and_loses_the_key(provider, chat):
    provider.script("m", refusal("anthropic", 429, f"Slow down, {KEY}", headers={"retry-after": "7"}))
    response = chat("anthropic", "openai")
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert read("openai", response).error == "Slow down, [redacted]"


def test_closing_the_response_closes_the_upstream(provider, chat, records):
    provider.script("m", Reply(*answers.stream("openai").cut, HANG))
    chat("openai").close()
    wait_for(lambda: provider.calls[0].hung_up_at, "the provider's connection to close")
    assert [record.ending for record in records] == ["abandoned"]


def test_a_body_that_requests_has_read_works_too(chat):
    reader.assert_same(read("openai", chat("openai", lazily=False)), answers.TEXT)


def test_flask_may_rewrite_the_body(chat, records):
    def shout(response):
        response.set_data(response.get_data().replace(b"Hello", b"HELLO"))
        return response

    assert read("openai", chat("openai", after=shout)).text.startswith("HELLO")
    assert len(records) == 1


@responses.activate
def test_a_mocked_upstream_works():
    responses.post("http://provider.test/", b"".join(answers.stream("openai").unterminated))
    upstream = requests.post("http://provider.test/", stream=True)
    assert sseproxy.relay(upstream, "openai", stream=True).get_data() == b"".join(answers.stream("openai").whole)


def test_only_true_streams(chat):
    response = chat("openai", stream="true", asked=False)
    assert response.status_code == 400
    assert "`stream`" in read("openai", response).error


@responses.activate
def test_an_unknown_format_is_named():
    responses.post("http://provider.test/")
    with pytest.raises(ValueError, match="'claude' is not a format; use one of openai"):
        sseproxy.relay(requests.post("http://provider.test/"), "openai", to="claude")
