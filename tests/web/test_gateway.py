"""The WSGI app in passthrough: routes, the stream decision, errors, the record and the log."""

import json
import logging

import pytest
import responses
from flask import Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

import sseproxy
from tests.gate.harness import ANY_URL, JSON, SSE, gateway
from tests.support import answers, reader
from tests.support.environment import free_port
from tests.support.questions import FORMATS, VARIANTS, question, route

WITH_A_FIELD = ("openai", "responses", "anthropic")


@pytest.fixture
def upstream():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        yield mock


def post(app, format, model="m", *, path=None, **fields):
    path = path or route(format, model, stream=fields.get("stream") is True)
    return Client(app).post(path, json=question(format, model, **fields), buffered=True)


def sent(upstream):
    [call] = upstream.calls
    return json.loads(call.request.body)


def error_of(format, response):
    assert response.content_type == JSON
    return reader.read_json(format, response.data).error


@pytest.mark.parametrize("format", WITH_A_FIELD)
@pytest.mark.parametrize("fields", [{}, {"stream": False}, {"stream": None}])
def test_only_true_streams(upstream, format, fields):
    upstream.post(ANY_URL, answers.body(format) + b"\n\n" + answers.DONE, content_type=SSE)
    body = question(format, **fields)
    response = Client(gateway(format)).post(route(format), json=body, headers={"accept": SSE}, buffered=True)
    assert sent(upstream) == body
    assert (response.content_type, response.data) == (JSON, answers.body(format))


@pytest.mark.parametrize("format", ["gemini", *VARIANTS])
def test_for_gemini_the_verb_decides(upstream, format):
    upstream.post(ANY_URL, answers.body(format))
    response = Client(gateway(format)).post(route(format) + "?alt=sse", json=question(format), buffered=True)
    assert upstream.calls[0].request.url.endswith(":generateContent")
    assert (response.content_type, response.data) == (JSON, answers.body(format))


@pytest.mark.parametrize("format", WITH_A_FIELD)
@pytest.mark.parametrize(("field", "value"), [("stream", "true"), ("stream", 1), ("model", 5), ("model", None)])
def test_a_wrong_type_is_named(upstream, format, field, value):
    response = Client(gateway(format)).post(route(format), json=question(format) | {field: value})
    assert response.status_code == 400
    assert f"`{field}`" in error_of(format, response)
    assert not upstream.calls


@pytest.mark.parametrize("format", [*FORMATS, *VARIANTS])
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"a":' * 100_000])
def test_a_body_that_is_no_object_is_a_400(format, body):
    response = Client(gateway(format)).post(route(format), data=body)
    assert response.status_code == 400
    assert "`body`" in error_of(format, response)


@pytest.mark.parametrize("format", FORMATS)
def test_an_unknown_model_is_named(format):
    response = post(gateway(format, models={"fast": ["p/m"]}), format, "slow")
    assert response.status_code == 404
    assert "`slow`" in error_of(format, response)


@pytest.mark.parametrize(
    ("format", "path"), [("openai", "/v1/nothing"), ("anthropic", "/v1/messages/x"), ("gemini", "/v1beta/files")]
)
def test_an_unknown_route_answers_in_the_callers_format(format, path):
    response = Client(gateway(format)).post(path, json={})
    assert response.status_code == 404
    assert path in error_of(format, response)


@pytest.mark.parametrize("format", FORMATS)
def test_an_unreachable_provider_is_a_502(format):
    providers = {"p": {"format": format, "base_url": f"http://127.0.0.1:{free_port()}"}}
    response = post(gateway(format, providers=providers), format, stream=True)
    assert response.status_code == 502
    assert "could not be reached" in error_of(format, response)


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/v1/chat/completions", "/v1//chat/completions/"])
def test_a_sloppy_base_url_works(upstream, path):
    upstream.post("http://provider.test/chat/completions", answers.body("openai"))
    assert post(gateway("openai"), "openai", path=path).data == answers.body("openai")


def test_a_request_keeps_its_bytes_but_for_the_model(upstream):
    upstream.post(ANY_URL, answers.body("openai"))
    body = b'{"model":"p/m","messages":[ {"content": "\\u00e9\xc3\xa9"} ],"novel":1.10,"big":100000000000000000000001}'
    Client(gateway("openai")).post(route("openai"), data=b"\xef\xbb\xbf" + body, buffered=True)
    assert upstream.calls[0].request.body == body.replace(b"p/m", b"m")


def test_usage_is_asked_for_recorded_and_withheld(upstream):
    upstream.post(ANY_URL, b"".join(answers.stream("openai").whole))
    records = []
    response = post(gateway("openai", on_complete=records.append), "openai", stream=True)
    assert sent(upstream)["stream_options"] == {"include_usage": True}
    assert response.data == b"".join(answers.stream("openai", usage=False).whole)
    assert (records[0].tokens.input, records[0].tokens.output) == answers.TEXT.usage[:2]


@pytest.mark.parametrize(
    ("asked", "target"),
    [("fast", "a/small"), ("claude-x", "b/claude-x"), ("claude-1", "a/exact"), ("b/org/model", "b/org/model")],
)
def test_routing(upstream, asked, target):
    upstream.post(ANY_URL, answers.body("openai"))
    providers = {name: {"format": "openai", "base_url": f"http://provider.test/{name}"} for name in "ab"}
    models = {"claude-*": ["b/*"], "fast": ["a/small", "b/other"], "claude-1": "a/exact"}
    response = post(gateway("openai", providers=providers, models=models), "openai", asked)
    provider, _, model = target.partition("/")
    assert response.headers["x-sseproxy-target"] == target
    assert upstream.calls[0].request.url == f"http://provider.test/{provider}/chat/completions"
    assert sent(upstream)["model"] == model


@pytest.mark.parametrize(
    ("format", "path", "body", "answer"),
    [
        ("anthropic", "/v1/messages/count_tokens", {"model": "m", "messages": []}, b'{"input_tokens": 9}'),
        ("gemini", "/v1beta/models/m:countTokens", {"contents": []}, b'{"totalTokens": 9}'),
        ("openai", "/embeddings", {"model": "m", "input": "a"}, b'{"data": [{"embedding": [0.10]}]}'),
        ("gemini", "/v1beta/models/m:embedContent", {"content": {}}, b'{"embedding": {"values": [0.10]}}'),
    ],
)
def test_counts_and_embeddings_pass_through(upstream, format, path, body, answer):
    upstream.post("http://provider.test" + path, answer)
    assert Client(gateway(format)).post(path, json=body, buffered=True).data == answer
    assert sent(upstream) == body


def test_model_lists_are_in_the_callers_format():
    app = Client(gateway("openai", models={"fast": ["p/m"], "any-*": ["p/*"]}))
    assert [(each["id"], each["object"]) for each in app.get("/v1/models").json["data"]] == [("fast", "model")]
    assert app.get("/v1/models", headers={"anthropic-version": "1"}).json["first_id"] == "fast"
    assert [each["name"] for each in app.get("/v1beta/models").json["models"]] == ["models/fast"]
    assert (app.get("/v1/models/any-1").status_code, app.get("/v1/models/none").status_code) == (200, 404)
    assert app.get("/healthz").json == {"status": "ok"}


def test_mounted_under_a_prefix_it_gives_one_record(upstream):
    upstream.post(ANY_URL, b"".join(answers.stream("anthropic").unterminated))
    records, app = [], Flask(__name__)
    app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/llm": gateway("anthropic", on_complete=records.append)})
    response = post(app, "anthropic", path="/llm/v1/messages", stream=True)
    response.close()
    [record] = records
    assert record.id == response.headers["x-sseproxy-request-id"]
    assert (record.status, record.ending, record.repairs) == (200, "repaired", ["terminator_added"])
    assert (record.target, [each.ending for each in record.attempts]) == ("p/m", ["repaired"])
    assert 0 < record.first_output_seconds <= record.seconds


def test_a_failing_hook_does_not_touch_the_answer(upstream, caplog):
    upstream.post(ANY_URL, answers.body("openai"))
    assert post(gateway("openai", on_complete=lambda record: 1 / 0), "openai").data == answers.body("openai")
    assert "on_complete failed" in caplog.text


def test_each_request_leaves_one_log_line(upstream, caplog):
    upstream.post(ANY_URL, b"".join(answers.stream("openai").unterminated))
    with caplog.at_level(logging.INFO, "sseproxy"):
        post(gateway("openai"), "openai", stream=True)
        post(gateway("openai"), "openai", "m\nending=clean")
    repaired, refused = caplog.messages
    assert {"status=200", "ending=repaired", "repairs=terminator_added", "target=p/m"} <= set(repaired.split())
    assert "\n" not in refused
    assert 'model="m\\nending=clean"' in refused


def test_create_app_needs_a_file(tmp_path, monkeypatch):
    with pytest.raises(sseproxy.ConfigError, match="SSEPROXY_CONFIG"):
        sseproxy.create_app()
    (tmp_path / "a.toml").write_text("[server]\nledger = false\n[providers.ollama]\n")
    monkeypatch.setenv("SSEPROXY_CONFIG", str(tmp_path / "a.toml"))
    assert Client(sseproxy.create_app()).get("/healthz").status_code == 200
