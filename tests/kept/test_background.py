"""Responses' `background`, where the gateway runs it and where the provider does, and a model's `cache`."""

import json

import pytest

from tests.engine.resume.model import STORY
from tests.kept.conftest import NAME, get, paused, post, the_rest
from tests.support import answers, reader
from tests.support import provider as scripted
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import HANG, JSON, RESET, Reply, answering, refusal
from tests.support.questions import FORMATS


def begin(gateway, headers=None, **fields):
    """The address of a new response."""
    response = post(gateway, "responses", headers=headers, stream=False, background=True, **fields).json
    assert response["status"] in ("queued", "in_progress") and response["background"]
    return f"/v1/responses/{response['id']}"


def ended(gateway, address):
    return wait_for(
        lambda: (found := get(gateway, address=address).json)["status"] not in ("queued", "in_progress") and found
    )


def numbers_in(response):
    return [json.loads(data)["sequence_number"] for _, data in reader.events(response.body)]


@pytest.mark.parametrize("upstream", ["openai", "anthropic", "gemini"])
def test_it_is_polled_streamed_and_continued(single, provider, store, go_on, upstream):
    gateway = single(upstream, stored_responses=store, unread_timeout=0.01)
    provider.script("m", paused(go_on), answering(STORY))
    address = begin(gateway, metadata={"a": "b"})
    wait_for(lambda: get(gateway, address=address).json["status"] == "in_progress")
    live = get(gateway, "responses", f"{address}?stream=true")
    go_on.set()
    done = ended(gateway, address)
    assert live.read().text == reader.read_json("responses", json.dumps(done)).text == STORY.text
    assert address.endswith(done["id"]) and done["id"].encode() in live.body and done["metadata"] == {"a": "b"}
    numbers = numbers_in(live)
    for cursor in (2, numbers[-1]):
        assert (
            numbers_in(get(gateway, address=f"{address}?stream=true&starting_after={cursor}")) == numbers[cursor + 1 :]
        )
    assert get(gateway, address=f"{address}?stream=true&starting_after=x").status == 400
    assert get(gateway, address=f"{address}/cancel", method="POST").status == 400
    assert post(gateway, "responses", headers={}, previous_response_id=done["id"]).body
    assert b"ferry" in provider.calls[1].body and b"background" not in provider.calls[0].body
    assert [get(gateway, address=address, method=method).status for method in ("DELETE", "GET")] == [200, 404]


def test_it_is_cancelled(single, provider, store):
    gateway = single(stored_responses=store)
    provider.script("m", paused(HANG))
    address = begin(gateway)
    live = get(gateway, "responses", f"{address}?stream=true")
    assert [get(gateway, address=f"{address}/cancel", method="POST").json["status"] for _ in range(2)] == [
        "cancelled"
    ] * 2
    wait_for(lambda: provider.calls[0].hung_up_at)
    assert "cancelled" in live.read().error and ended(gateway, address)["status"] == "cancelled"


def test_it_is_cancelled_while_it_holds_the_last_slot(single, provider, file):
    gateway = single(stored_responses=file, max_streams=1)
    provider.script("m", paused(HANG))
    address = begin(gateway)
    provider.wait_for_call()
    assert post(gateway, headers={}).status == 503
    assert get(gateway, address=f"{address}/cancel", method="POST").json["status"] == "cancelled"
    wait_for(lambda: provider.calls[0].hung_up_at)


@pytest.mark.parametrize("reply", [refusal("openai", 500), Reply(*answers.stream("openai").cut, RESET)])
def test_one_that_fails_says_so(single, provider, file, reply):
    gateway = single(stored_responses=file)
    provider.script("m", reply)
    done = ended(gateway, address := begin(gateway))
    assert done["status"] == "failed" and done["error"]["message"] and address.endswith(done["id"])


@pytest.mark.parametrize("before_output", [False, True])
def test_polling_takes_it_over(single, provider, file, before_output):
    first, second = (single(stored_responses=file, on_cut="continue") for _ in range(2))
    provider.script("m", Reply(HANG) if before_output else paused(HANG), the_rest)
    address = begin(first)
    provider.wait_for_call()
    wait_for(lambda: before_output or get(first, address=address).json["status"] == "in_progress")
    first.app.close()
    done = ended(second, address)
    assert reader.read_json("responses", json.dumps(done)).text == STORY.text
    assert get(second, address=f"{address}/input_items").status == 200


def test_with_a_name_it_is_begun_once(single, provider, file):
    gateway = single(stored_responses=file)
    provider.script("m", paused(HANG))
    assert begin(gateway, NAME) == begin(gateway, NAME) and provider.wait_for_call() and len(provider.calls) == 1


def test_another_owner_cannot_reach_it(embed, provider, file):
    keys = {"team": {"key_env": "TEAM_KEY"}, "other": {"key_env": "ADMIN_KEY"}}
    gateway = embed({"p": provider.table("openai")}, keys=keys, stored_responses=file)
    address = begin(gateway, key=made_up_key("TEAM_KEY"))
    for method, rest in (("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", "")):
        assert get(gateway, address=address + rest, method=method, x_api_key=made_up_key("ADMIN_KEY")).status == 404


def test_a_translated_one_needs_a_store(single, provider):
    refused = post(single(), "responses", background=True)
    assert refused.status == 400 and b"stored_responses" in refused.body and not provider.calls


@pytest.fixture
def vendor(provider, monkeypatch, go_on):
    """A provider that runs a response by itself, until `go_on` is set or it is cancelled."""
    done = json.loads(answers.body("responses", STORY))
    pending = done | {"status": "queued", "output": [], "usage": None, "background": True}

    def get_without_body(handler):
        handler.headers["content-length"] = "0"
        handler.do_POST()

    def reply_to(call):
        provider.calls.append(call)
        if call.path.endswith("/cancel"):
            done["status"] = "cancelled"
            go_on.set()
        if "stream=true" in call.path or (call.body and call.stream):
            return paused(go_on)(call)
        return Reply(json.dumps(done if go_on.is_set() and not call.body else pending).encode(), content_type=JSON)

    monkeypatch.setattr(scripted._Handler, "do_GET", get_without_body, raising=False)
    monkeypatch.setattr(provider, "reply_to", reply_to)
    return f"/v1/responses/{done['id']}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("has_store", [False, True])
def test_a_providers_own_is_charged_by_its_usage_unasked(single, provider, vendor, file, go_on, stream, has_store):
    gateway = single("responses", stored_responses=has_store and file)
    client = post(gateway, "responses", headers={}, stream=stream, background=True)
    client.read_until(b"resp")
    client.close()
    provider.wait_for_call(2)
    assert provider.calls[0].json["background"] and not gateway.records
    go_on.set()
    [attempt] = gateway.record().attempts
    assert (attempt.tokens.output, attempt.estimate, gateway.record().tokens.output) == (7, None, 7)


def test_a_providers_own_is_streamed_and_cancelled_there(single, provider, vendor, file):
    gateway = single("responses", stored_responses=file)
    assert begin(gateway) == vendor
    live = get(gateway, "responses", f"{vendor}?stream=true")
    assert get(gateway, address=f"{vendor}/cancel", method="POST").json["status"] == "cancelled"
    assert live.read().text == STORY.text and not any(call.body for call in provider.calls[1:])
    gateway.record(3)
    assert [each.operation for each in gateway.records if each.tokens] == ["generate"]


def test_closing_does_not_wait_for_a_providers_own(single, vendor):
    gateway = single("responses")
    begin(gateway)
    gateway.app.close()
    assert gateway.records[0].attempts[0].estimate


@pytest.fixture
def cached(embed, provider, store):
    return embed({"p": provider.table("openai")}, {"m": {"targets": ["p/m"], "cache": 60}}, stored_responses=store)


def marks(*responses):
    return [each.headers["x-sseproxy-cache"] for each in responses if each.body]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
def test_the_cache_replays_the_same_request_at_no_cost(cached, provider, format, stream):
    first = post(cached, format, headers={}, stream=stream)
    assert marks(first) == ["miss"]
    second, named = post(cached, format, headers={}, stream=stream), post(cached, format, stream=stream)
    assert marks(second, named) == ["hit"] * 2 and first.body == second.body == named.body
    record = cached.record(2)
    assert (record.operation, record.answer_of, record.charged_usd) == ("cached", cached.record().id, 0)
    others = [{"prompt": "Else"}, {"stream": not stream}, {"headers": {"cache-control": "no-cache"}}]
    assert marks(*(post(cached, format, **{"headers": {}, "stream": stream} | each) for each in others)) == ["miss"] * 3


@pytest.mark.parametrize(
    "reply",
    [
        Reply(*answers.stream("openai").cut, RESET),
        Reply(*(each.replace(b'"stop"', b'"error"') for each in answers.stream("openai").whole)),
        answering(answers.Answer()),
    ],
    ids=["cut", "breakdown", "empty"],
)
def test_only_a_sound_answer_is_cached(cached, provider, reply):
    provider.script("m", reply)
    assert [marks(post(cached, headers={})) for _ in range(2)] == [["miss"]] * 2
