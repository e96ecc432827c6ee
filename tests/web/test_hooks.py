"""`on_request`, and the gateway as a Flask view."""

import gc
import gzip
import io
import json
from contextlib import ExitStack, closing

import flask
import pytest
from werkzeug import Request
from werkzeug.test import Client

import sseproxy
from sseproxy.web.bodies import as_own_request
from sseproxy.web.threaded import serving
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import wait_for
from tests.support.questions import FORMATS, VARIANTS, question, route
from tests.support.reader import assert_same


@pytest.fixture
def records():
    return []


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def build(provider, records, stack):
    def build(on_request=None, format="openai", **server):
        config = sseproxy.Config.from_dict({"providers": {"p": provider.table(format)}, "server": server})
        return stack.enter_context(closing(sseproxy.Gateway(config, on_request=on_request, on_complete=records.append)))

    return build


def post(app, format="openai", **options):
    options.setdefault("data", json.dumps(question(format)))
    return Client(app).post(route(format), buffered=True, **options)


@pytest.mark.parametrize("format", FORMATS + VARIANTS)
def test_a_hook_sees_the_request_and_changes_its_model_tags_and_user(build, provider, records, format):
    seen = []

    def vet(incoming):
        seen.extend([incoming.format, incoming.model, dict(incoming.tags), incoming.body, incoming.id])
        incoming.model, incoming.tags["account"], incoming.user = "chosen", 7, 8

    assert post(build(vet), format, headers={"x-sseproxy-tags": "a=b"}).status_code == 200
    assert seen == [format, "m", {"a": "b"}, question(format), records[0].id]
    assert (provider.calls[0].model, records[0].tags, records[0].user) == ("chosen", {"a": "b", "account": "7"}, "8")


@pytest.mark.parametrize("upstream", ["openai", "anthropic"])
@pytest.mark.parametrize("format", FORMATS + VARIANTS)
def test_a_new_body_is_what_the_provider_gets(build, provider, format, upstream):
    def vet(incoming):
        incoming.body = question(format, prompt="Redacted.")

    assert post(build(vet, upstream), format).status_code == 200
    assert "Redacted." in str(provider.calls[0].body) and "hello" not in str(provider.calls[0].body)


def test_what_the_body_decides_is_read_again(build, provider, records):
    response = post(build(lambda incoming: incoming.body.update(model="other", stream=True, user="u")))
    assert response.mimetype == "text/event-stream" and (provider.calls[0].model, records[0].user) == ("other", "u")


@pytest.mark.parametrize("format", FORMATS)
def test_a_refusal_is_an_error_in_the_clients_format(build, provider, records, format):
    def vet(incoming):
        incoming.user = "ada"
        raise sseproxy.Refused(429, "Not now.", retry_after=7)

    response = post(build(vet), format)
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert response.json["error"]["message"] == "Not now." and not provider.calls
    assert [(each.status, each.user, each.attempts) for each in records] == [(429, "ada", [])]


@pytest.mark.parametrize(
    "vet",
    [
        lambda incoming: {}["private detail"],
        lambda incoming: sseproxy.Refused(200, "Fine."),
        lambda incoming: setattr(incoming, "model", None),
        lambda incoming: setattr(incoming, "body", []),
        lambda incoming: incoming.body.update(seed=object()),
    ],
)
def test_a_hook_that_fails_lets_nothing_through(build, provider, records, caplog, vet):
    response = post(build(vet))
    assert response.status_code == 500 and "private detail" not in response.text and "Traceback" in caplog.text
    assert not provider.calls and len(records) == 1


def test_flasks_abort_in_a_hook_is_a_refusal(build):
    response = post(build(lambda incoming: flask.abort(403, "Not you.")))
    assert (response.status_code, response.json["error"]["message"]) == (403, "Not you.")


def flask_app(gateway, before=lambda: None):
    app = flask.Flask(__name__)

    @app.before_request
    def look():
        before()

    @app.route("/llm/<path:rest>", methods=["GET", "POST"])
    def llm(rest):
        return gateway.handle(flask.request, rest)

    return app


READERS = {
    "unread": lambda: None,
    "get_json": lambda: flask.request.is_json and flask.request.get_json(),
    "data": lambda: flask.request.data,
    "form": lambda: flask.request.form,
    "values": lambda: flask.request.values.get("token"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_view_works_whatever_has_read_the_request(build, records, stack, reader):
    url = f"http://127.0.0.1:{stack.enter_context(serving(flask_app(build(), READERS[reader])))}/llm"
    for format, stream in (("gemini", True), ("anthropic", False)):
        assert_same(ask(url, format, stream=stream).read(), answers.TEXT)
    assert send(url + "/v1/models").status == 200
    wait_for(lambda: [each.ending for each in records] == ["clean", "clean"])


@pytest.mark.parametrize("reader", ["unread", "data"])
def test_a_view_keeps_the_size_limit_and_decodes(build, reader):
    client = flask_app(build(max_request_bytes=1000), READERS[reader]).test_client()

    def status(prompt):
        body = gzip.compress(json.dumps(question("openai", prompt=prompt)).encode())
        return client.post("/llm" + route("openai"), data=body, headers={"content-encoding": "gzip"}).status_code

    assert (status("short"), status("long" * 1000)) == (200, 413)


def test_a_body_that_was_read_and_dropped_is_an_error_with_its_cause_in_the_log(build, caplog):
    client = flask_app(build(), lambda: flask.request.get_json(cache=False)).test_client()
    assert client.post("/llm" + route("openai"), json=question("openai")).status_code == 400
    assert "request.get_data()" in caplog.text


def test_a_form_that_was_parsed_is_whole_again():
    form = {"model": "é", "file": (io.BytesIO(b"\0\xffsound"), "a.wav", "audio/wav")}
    with Request.from_values("/app/llm/v1/é", method="POST", data=form) as request:
        request.files["file"].read()
        with as_own_request(request, "v1/é") as fresh:
            file = fresh.files["file"]
            assert (fresh.root_path, fresh.path, fresh.form["model"]) == ("/app/llm", "/v1/é", "é")
            assert (file.filename, file.mimetype, file.read()) == ("a.wav", "audio/wav", b"\0\xffsound")


def test_a_login_guards_the_view_and_the_hook_sees_flasks_context(build, provider, records):
    def log_in():
        flask.g.user = flask.request.headers.get("x-user") or flask.abort(401)

    client = flask_app(build(lambda incoming: setattr(incoming, "user", flask.g.user)), log_in).test_client()
    for headers, status in (({}, 401), ({"x-user": "ada"}, 200)):
        response = client.post("/llm" + route("openai"), json=question("openai"), headers=headers, buffered=True)
        assert response.status_code == status
    assert len(provider.calls) == 1 and [each.user for each in records] == ["ada"]


def test_a_response_that_the_app_drops_still_ends_its_request(build, records):
    app = flask_app(build(max_streams=1))
    app.after_request(lambda response: flask.Response("Another."))
    assert app.test_client().post("/llm" + route("openai"), json=question("openai", stream=True)).text == "Another."
    wait_for(lambda: gc.collect() >= 0 and len(records) == 1)
