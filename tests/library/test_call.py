"""`gateway.call`, `on_answer`, and the fake provider that they are tested on."""

import gc
import pickle
import threading
import time

import flask
import pytest
import requests
from werkzeug.test import Client

from sseproxy import Config, Failed, Gateway, Refused, User
from sseproxy.core.jsontext import dumps
from sseproxy.testing import FakeProvider
from tests.library.conftest import body
from tests.support import answers
from tests.support.environment import PATIENCE, wait_for
from tests.support.provider import Reply
from tests.support.questions import FORMATS, PAIRS, question, route
from tests.support.reader import read_json, read_stream

both_modes = pytest.mark.parametrize("stream", [False, True])
each_format = pytest.mark.parametrize("format", FORMATS)


def failure(action):
    with pytest.raises(Failed) as caught:
        action()
    return caught.value


@both_modes
@pytest.mark.parametrize(("client", "upstream"), PAIRS)
def test_text_calls_json_and_cuts_in_every_pair(fake, make, client, upstream, stream):
    seen = []
    gateway = make(fake.config(providers={"fake": fake.table(upstream)}), on_answer=seen.append)
    fake.says("Hé", "llo").calls(("weather", {"city": "Oslo"}), ("clock", {"zone": "UTC"}), text="Wait.").cuts("Hel")

    reply = gateway.call(body(client, stream=stream), format=client)
    assert (reply.text, reply.calls, reply.reason, reply.record.ending) == ("Héllo", [], "stop", "clean")
    assert list(reply.pieces()) == (["Hé", "llo"] if stream else ["Héllo"])
    assert read_json(client, dumps(reply.json)).text == "Héllo"

    reply = gateway.call(body(client, stream=stream, tools=True), format=client)
    called = [(call.name, call.arguments) for call in reply.calls]
    assert called == [("weather", {"city": "Oslo"}), ("clock", {"zone": "UTC"})]
    assert len(read_json(client, dumps(reply.json)).calls) == 2

    came = []
    cut = failure(lambda: came.extend(gateway.call(body(client, stream=stream), format=client).pieces()))
    assert (cut.status, came) == (502, ["Hel"] if stream else [])
    assert [(each.text, len(each.calls), each.reason) for each in seen] == [("Héllo", 0, "stop"), ("Wait.", 2, "tools")]
    assert all(answer.record.usd > 0 for answer in seen)


@both_modes
@each_format
def test_the_fake_provider_satisfies_a_strict_reader(fake, format, stream):
    def ask():
        url, asked = fake.url + route(format, stream=stream), question(format, stream=stream, tools=True)
        return (read_stream if stream else read_json)(format, requests.post(url, json=asked, timeout=PATIENCE).content)

    fake.says("One two", pace=0.001).says().calls(("clock", {"zone": "UTC"}))
    assert [(each.text, len(each.calls)) for each in (ask(), ask(), ask())] == [("One two", 0), ("", 0), ("", 1)]
    assert [(each["model"], each["stream"]) for each in fake.requests] == [("m", stream)] * 3


def test_a_script_ends_or_repeats(make):
    assert "no script for call 1" in failure(lambda: make().call(body())).message
    with FakeProvider("anthropic", repeat=True).says("a").says("b") as looping:
        gateway = make(looping.config())
        assert [gateway.call(body()).text for _ in range(3)] == ["a", "b", "a"]


@each_format
def test_a_refusal_uncaught_in_a_view_is_that_error_in_the_calls_format(fake, make, format):
    gateway, app = make(), flask.Flask(__name__)
    fake.refuses(429, "Slow down.", retry_after=7).refuses(429, "Slow down.", retry_after=7)
    app.add_url_rule("/", "ask", lambda: gateway.call(body(format), format=format).text)
    response = app.test_client().get("/")
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert response.json["error"]["message"] == "Slow down."
    assert ("type" in response.json) == (format == "anthropic")

    refused = pickle.loads(pickle.dumps(failure(lambda: gateway.call(body(format), format=format))))
    assert (refused.status, refused.message, refused.retry_after) == (429, "Slow down.", 7)


def test_a_cut_raises_every_time_and_the_record_says_why(fake, make):
    fake.cuts("Hel")
    reply = make().call(body(stream=True))
    assert reply.record.ending == "failed"
    for read in (lambda: reply.json, lambda: reply.text, lambda: reply.calls, lambda: reply.text):
        assert failure(read).message == reply.record.error


@both_modes
def test_a_breakdown_that_passes_through_is_no_answer(provider, make, stream):
    choice = {"index": 0, "delta" if stream else "message": {"content": "Hel"}, "finish_reason": "engine_overloaded"}
    sent = dumps({"id": "1", "choices": [choice]})
    provider.script("m", Reply(b"data: %b\n\ndata: [DONE]\n\n" % sent if stream else sent))
    seen = []
    gateway = make(Config.from_dict({"providers": {"p": provider.table("openai")}}), on_answer=seen.append)
    assert "engine_overloaded" in failure(lambda: gateway.call(body(stream=stream)).text).message
    assert not seen


def test_json_holds_several_choices(provider, make):
    choices = [{"index": n, "message": {"content": "Hi"}, "finish_reason": "stop"} for n in range(2)]
    provider.script("m", Reply(dumps({"id": "1", "choices": choices})))
    reply = make(Config.from_dict({"providers": {"p": provider.table("openai")}})).call(body(n=2))
    assert reply.json["choices"] == choices


@both_modes
@pytest.mark.parametrize("format", ["openai", "gemini"])
def test_the_text_of_several_choices_is_the_first_one(provider, make, format, stream):
    def choice(index, text):
        if format == "gemini":
            return {"index": index, "content": {"parts": [{"text": text}]}, "finishReason": "STOP"}
        return {"index": index, "delta" if stream else "message": {"content": text}, "finish_reason": "stop"}

    name, choices = "candidates" if format == "gemini" else "choices", [choice(1, "Second"), choice(0, "First")]
    frames = [b"data: %b\n\n" % dumps({"id": "1", name: [each]}) for each in choices]
    ending = [b"data: [DONE]\n\n"] if format == "openai" else []
    provider.script("m", Reply(*frames, *ending) if stream else Reply(dumps({"id": "1", name: choices})))
    seen, two = [], {"n": 2} if format == "openai" else {"generationConfig": {"candidateCount": 2}}
    gateway = make(Config.from_dict({"providers": {"p": provider.table(format)}}), on_answer=seen.append)
    reply = gateway.call(body(format, stream=stream) | two, format=format)
    assert (reply.text, reply.calls, [answer.text for answer in seen]) == ("First", [], ["First"])
    if stream:  # it cannot be folded, and must not lose a choice unnoticed
        assert "several" in failure(lambda: reply.json).message


@both_modes
@each_format
def test_text_that_the_gateway_did_not_write_is_read(provider, make, format, stream):
    gateway = make(Config.from_dict({"providers": {"p": provider.table(format)}}))
    assert gateway.call(body(format, stream=stream), format=format).text == answers.TEXT.text


@pytest.mark.parametrize("how", ["block", "dropped", "another thread"])
def test_leaving_stops_the_provider_and_is_charged(fake, make, records, how):
    seen = []
    fake.says("Hel", PATIENCE, "lo")
    reply = make(on_answer=seen.append).call(body(stream=True), user=User("ada", usd_per_day=1))
    if how == "block":
        with reply:
            assert next(reply.pieces()) == "Hel"
    elif how == "dropped":
        reply = None
    else:
        threading.Timer(0.05, reply.close).start()
    if reply:
        assert "closed" in failure(lambda: reply.text).message
        assert failure(reply.response).status == 499
    wait_for(lambda: fake.hang_ups)
    assert [record.ending for record in records] == ["abandoned"] and not seen
    assert records[0].attempts[0].estimate.output > 0


def test_an_unread_body_is_recorded_at_once(fake, make, records):
    fake.says("Hi")
    reply = make().call(body())
    assert [record.ending for record in records] == ["clean"] and reply.record is records[0]


def test_a_response_outlives_its_result_and_begins_at_the_start(fake, make, records):
    fake.says("Hel", 0.05, "lo")
    reply = make().call(body(stream=True))
    next(reply.pieces())
    response = reply.response()
    with pytest.raises(RuntimeError, match="on_answer"):
        _ = reply.text
    del reply
    assert read_stream("openai", response.data).text == "Hello"
    assert [record.ending for record in records] == ["clean"]


def test_a_users_limits_hold_and_the_program_needs_no_key(fake, make, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "made-up-key")
    gateway = make(fake.config(keys={"team": {"key_env": "TEAM_KEY"}}), identify=lambda request: 1 / 0)
    fake.says("a").says("b")
    assert gateway.call(body()).record.key == "(program)"
    ada = User("ada", requests_per_minute=1)
    assert gateway.call(body(), user=ada).record.user == "ada"
    refused = [ada, User("bob", models=["other"]), User("cy", expires="2020-01-01")]
    assert [failure(lambda user=user: gateway.call(body(), user=user)).status for user in refused] == [429, 403, 401]


def test_what_the_program_stores_is_its_own(fake, make, tmp_path):
    gateway = make(fake.config(server={"stored_responses": str(tmp_path / "responses.db"), "no_auth": True}))
    fake.says("a").says("b")
    stored = gateway.call(body("responses"), format="responses").json["id"]
    follow_up = body("responses", previous_response_id=stored)
    assert failure(lambda: gateway.call(follow_up, format="responses", user=User("(program)"))).status == 400
    assert Client(gateway).get(f"/v1/responses/{stored}", buffered=True).status_code == 404
    assert gateway.call(follow_up, format="responses").text == "b"


def test_no_header_names_an_owner(fake, make):
    client = Client(make(identify=lambda request: None))
    headers = {"sseproxy.owner": "", "sseproxy-owner": ""}
    assert client.post(route("openai"), json=body(), headers=headers, buffered=True).status_code == 401


def test_on_request_applies_and_a_failing_on_answer_harms_nothing(fake, make, records, caplog):
    def vet(incoming):
        if incoming.model != "m":
            raise Refused(402, "Pay first.")

    gateway = make(on_request=vet, on_answer=lambda answer: 1 / 0)
    fake.says("Hi")
    assert failure(lambda: gateway.call(body() | {"model": "dear"})).status == 402
    assert gateway.call(body()).text == "Hi"
    assert len(records) == 2 and "on_answer failed" in caplog.text


def test_on_answer_reads_a_streamed_array_and_skips_counts(fake, make):
    seen = []
    client = Client(make(on_answer=seen.append))
    fake.says("Hel", "lo")
    client.post(route("gemini", stream=True, array=True), json=question("gemini"), buffered=True)
    assert client.post("/v1/messages/count_tokens", json=question("anthropic"), buffered=True).status_code == 200
    assert [answer.text for answer in seen] == ["Hello"]


@pytest.mark.parametrize("model", ["a/b?c#d", "é %2F", "x:y"])
def test_a_gemini_models_name_stays_a_name(fake, make, model):
    fake.says("Hi")
    assert make().call(body("gemini") | {"model": model}, format="gemini").record.model == model


def test_bad_arguments_are_named(make):
    gateway = make()
    for error, words, arguments in [
        (ValueError, "not a format", {"body": body(), "format": "claude"}),
        (TypeError, "must be a dict", {"body": "Hello"}),
        (TypeError, "sseproxy.User", {"body": body(), "user": "ada"}),
        (ValueError, "needs a key", {"body": body(), "wait": False}),
        (Failed, "`model`", {"body": {}}),
        (Failed, "`model`", {"body": {}, "format": "gemini"}),
        (Failed, "`stream`", {"body": {"model": "m", "stream": "yes"}, "format": "gemini"}),
    ]:
        with pytest.raises(error, match=words):
            gateway.call(**arguments)
    gateway.close()
    assert failure(lambda: gateway.call(body())).status == 503


def test_a_pause_delays_a_body_too(fake, make):
    fake.says(0.1, "Hi")
    began = time.monotonic()
    assert make().call(body()).text == "Hi" and time.monotonic() - began >= 0.1


def test_a_result_keeps_its_gateway_alive(fake):
    fake.says("Hel", 0.5, "lo")
    reply = Gateway(fake.config()).call(body(stream=True))
    gc.collect()
    assert reply.text == "Hello"
