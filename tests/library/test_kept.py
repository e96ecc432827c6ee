"""Kept answers from the program itself, and their hooks."""

import flask
import httpx2
import pytest

from sseproxy import Failed, Refused, User
from sseproxy.flask import SSEProxy
from tests.library.conftest import body
from tests.support.environment import PATIENCE, wait_for
from tests.support.questions import FORMATS


@pytest.fixture
def seen():
    return []


@pytest.fixture
def gateway(fake, make, seen, tmp_path):
    models = {"cached": {"targets": "fake/m", "cache": 60}}
    return make(fake.config(server={"stored_responses": str(tmp_path / "r.db")}, models=models), on_answer=seen.append)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_the_same_key_gives_the_same_answer_and_one_on_answer(fake, gateway, seen, format, stream):
    fake.says("Hel", "lo")
    first, second = (gateway.call(body(format, stream=stream), format=format, key="naïve 1") for _ in range(2))
    assert (first.text, second.text, len(fake.requests)) == ("Hello", "Hello", 1)
    assert first.record.usd > 0 and second.record.operation == "rejoin"
    assert [(answer.text, answer.key) for answer in seen] == [("Hello", "naïve 1")]


def test_a_kept_answer_outlives_its_block(fake, gateway, seen):
    fake.says("Hel", 0.6, "lo")
    with gateway.call(body(stream=True), key="a") as reply:
        next(reply.pieces())
    assert wait_for(lambda: seen)[0].text == "Hello" and not fake.hang_ups


def test_a_kept_answer_that_is_cut_or_deleted_raises(fake, gateway, seen):
    fake.cuts("Hel").says("Hel", PATIENCE)
    with pytest.raises(Failed, match="before the answer was complete"):
        _ = gateway.call(body(stream=True), key="a").text
    reply = gateway.call(body(stream=True), key="b")
    for user, status in [(User("ada"), 404), (None, 200)]:
        assert httpx2.Client(transport=gateway.transport(user)).delete("http://g/v1/answers/b").status_code == status
    with pytest.raises(Failed, match="deleted"):
        _ = reply.text
    assert not seen


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_does_not_wait(fake, gateway, make, stream):
    fake.says(0.3, "Hello").says("Hello")
    started = gateway.call(body(stream=stream), key="a", wait=False)
    assert started.response().status_code == 202
    with pytest.raises(RuntimeError, match="wait=False"):
        _ = started.text
    assert gateway.call(body(stream=stream), key="a").text == "Hello" and len(fake.requests) == 1
    with pytest.raises(Failed, match="stored_responses"):
        make().call(body(stream=stream), key="a", wait=False)
    assert len(fake.requests) == 1  # nobody could have read that answer


def test_the_address_of_a_started_answer_leads_to_the_blueprint(fake, tmp_path):
    app = flask.Flask("chat", instance_path=str(tmp_path))
    app.config["SSEPROXY"] = fake.config()
    llm = SSEProxy(app)
    llm.identify(lambda request: User("ada"))
    app.register_blueprint(llm.api, url_prefix="/l m")
    app.add_url_rule("/", "ask", lambda: llm.call(body(), key="/a//北/", wait=False).response())
    fake.says("Hello")
    address = app.test_client().get("/", buffered=True).headers["location"]
    assert address.startswith("/l%20m/v1/answers/") and "Hello" in app.test_client().get(address, buffered=True).text
    app.extensions["sseproxy"].close()


def test_on_answer_gets_the_key_that_a_browser_sent(fake, gateway, seen):
    fake.says("Hello")
    client = httpx2.Client(transport=gateway.transport())
    client.post("http://g/v1/chat/completions", json=body(), headers={"idempotency-key": "naïve".encode("latin-1")})
    assert wait_for(lambda: seen)[0].key == "naïve"


def test_reading_and_deleting_pass_the_hook(fake, make, tmp_path):
    def vet(incoming):
        operations.append(incoming.operation)
        if "HTTP_X_BANNED" in incoming.environ:
            raise Refused(403, "No.")

    operations = []
    gateway = make(fake.config(server={"stored_responses": str(tmp_path / "r.db")}), on_request=vet)
    fake.says("Hello")
    assert gateway.call(body(), key="a").text == "Hello"
    client = httpx2.Client(transport=gateway.transport())
    for headers, status in [({"x-banned": "yes"}, 403), ({}, 200)]:
        for method in ("GET", "DELETE"):
            assert client.request(method, "http://g/v1/answers/a", headers=headers).status_code == status
    assert operations == ["generate", *["rejoin", "delete_answer"] * 2]


def test_an_answer_from_the_cache_is_an_answer(fake, gateway, seen):
    fake.says("Hello")
    assert [gateway.call(body(stream=True) | {"model": "cached"}).text for _ in range(2)] == ["Hello"] * 2
    wait_for(lambda: len(seen) == 2)
    assert [answer.text for answer in seen] == ["Hello"] * 2 and len(fake.requests) == 1


def test_a_background_response_is_reported_when_it_is_whole(fake, gateway, seen):
    fake.says(0.3, "Hello")
    assert gateway.call(body("responses", background=True), format="responses").json["status"] != "completed"
    assert [answer.text for answer in wait_for(lambda: seen)] == ["Hello"]


def test_its_hooks_have_an_app_context_after_the_view_has_returned(fake, seen, tmp_path):
    app = flask.Flask("chat", instance_path=str(tmp_path))
    app.config["SSEPROXY"] = fake.config()
    llm = SSEProxy(app)
    llm.on_answer(lambda answer: seen.append((flask.current_app.name, answer.text)))
    llm.on_complete(lambda record: seen.append((flask.current_app.name, record.ending)))
    app.add_url_rule("/", "ask", lambda: llm.call(body(stream=True), key="a", wait=False).response())
    fake.says(0.3, "Hello")
    assert app.test_client().get("/", buffered=True).status_code == 202
    wait_for(lambda: len(seen) == 2)
    assert seen == [("chat", "Hello"), ("chat", "clean")]
    app.extensions["sseproxy"].close()


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["openai", "anthropic"])
def test_an_answer_that_stays_flawed_is_no_answer(fake, gateway, seen, format, stream, key):
    fake.says().says("Hello").says().says().says().says()
    assert gateway.call(body(format, stream=stream), format=format).text == "Hello"
    for _ in range(2):
        with pytest.raises(Failed):
            _ = gateway.call(body(format, stream=stream), format=format, key=key).text
    assert [answer.text for answer in seen] == ["Hello"]
