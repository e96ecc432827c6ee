"""Idempotency-Key, and the routes under /v1/answers."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest
from werkzeug import Request
from werkzeug.test import Client

import sseproxy
from tests.engine.resume.model import STORY
from tests.kept.conftest import ADDRESS, NAME, get, leave_early, paused, post
from tests.support import answers, reader
from tests.support.environment import made_up_key, wait_for
from tests.support.provider import HANG, RESET, Reply, answering, refusal
from tests.support.questions import FORMATS, VARIANTS, question

ASYNC = NAME | {"prefer": "wait=5, respond-async"}
TEAM, ADMIN = made_up_key("TEAM_KEY"), made_up_key("ADMIN_KEY")


def ids_in(body):
    return [each.decode() for each in re.findall(rb"(?m)^id: (.+)$", body)]


def with_keys(embed, provider, store, **limits):
    keys = {"team": {"key_env": "TEAM_KEY", **limits}, "other": {"key_env": "ADMIN_KEY"}}
    return embed({"p": provider.table("openai", api_key_env="KEY_A")}, keys=keys, stored_responses=store)


@pytest.mark.parametrize("format", [*FORMATS, *VARIANTS])
def test_a_client_that_left_rejoins_during_and_after(single, provider, store, go_on, format):
    gateway = single(stored_responses=store)
    provider.script("m", paused(go_on))
    seen = leave_early(gateway, format)
    during = post(gateway, format)
    during.read_until(b"ferry")
    go_on.set()
    assert during.read().text == STORY.text and during.body.startswith(seen) and not ids_in(during.body)
    assert post(gateway, format).body == during.body and len(provider.calls) == 1
    first, *later = (gateway.record(number) for number in (1, 2, 3))
    assert (first.operation, first.ending, first.answer_of, first.tokens.output) == ("generate", "clean", None, 7)
    assert {(each.operation, each.ending, each.answer_of, each.tokens) for each in later} == {
        ("rejoin", "clean", first.id, None)
    }


def test_a_streamed_array_is_kept_too(single, provider, file):
    gateway = single(stored_responses=file)
    first = post(gateway, "gemini", array=True)
    assert first.read().text == answers.TEXT.text and get(gateway).body == first.body


def test_many_at_once_make_one_call(single, provider, store):
    gateway = single(stored_responses=store)
    provider.script("m", answering(STORY, before=0.2))
    with ThreadPoolExecutor(8) as pool:
        bodies = set(pool.map(lambda _: post(gateway, stream=False).body, range(8)))
    assert len(provider.calls) == 1 and [reader.read_json("openai", each).text for each in bodies] == [STORY.text]


@pytest.mark.parametrize("other", [{"model": "n"}, {"stream": False}, {"prompt": "Else"}, {"format": "anthropic"}])
def test_a_name_serves_one_request(single, provider, file, other):
    gateway = single(stored_responses=file)
    assert post(gateway).body
    refused = post(gateway, **other)
    assert refused.status == 422 and b"Idempotency-Key" in refused.body and len(provider.calls) == 1


def test_requests_are_compared_before_the_hook_which_sees_only_the_first(provider, file):
    def stamp(incoming):
        seen.append(incoming.id)
        incoming.body["user"] = incoming.id

    seen, whole = [], []
    config = sseproxy.Config.from_dict(
        {"server": {"stored_responses": file}, "providers": {"p": provider.table("openai")}}
    )
    with closing(sseproxy.Gateway(config, on_request=stamp, on_answer=whole.append)) as gateway:
        first, second = (gateway.call(question("openai"), key="北 / 🙂") for _ in range(2))
        assert first.text == second.text == answers.TEXT.text
        assert (first.record.tokens.output, second.record.answer_of) == (7, first.record.id)
    assert len(seen) == len(whole) == len(provider.calls) == 1


def test_a_hook_may_change_the_stream_mode(provider, file):
    tables = {"server": {"stored_responses": file}, "providers": {"p": provider.table("openai")}}
    config = sseproxy.Config.from_dict(tables)
    with closing(sseproxy.Gateway(config, on_request=lambda incoming: incoming.body.update(stream=True))) as gateway:
        assert [gateway.call(question("openai"), key="k").text for _ in range(2)] == [answers.TEXT.text] * 2


@pytest.mark.parametrize("format", FORMATS)
def test_a_failure_is_shown_to_a_reader_but_not_to_a_retry(single, provider, store, format):
    gateway = single(stored_responses=store)
    provider.script("m", refusal("openai", 429), Reply(*answers.stream("openai").cut, RESET), answering(STORY))
    refused = post(gateway, format)
    assert (refused.status, refused.body) == (429, get(gateway).body)
    cut = post(gateway, format)
    assert cut.read().error and re.sub(rb"(?m)^id: .*\n", b"", shown := get(gateway).body) == cut.body
    assert get(gateway, last_event_id=ids_in(shown)[-1]).status == 204
    assert post(gateway, format).read().text == STORY.text
    assert get(gateway, last_event_id=ids_in(shown)[0]).status == 410


@pytest.mark.parametrize("format", FORMATS)
def test_an_event_source_gets_each_event_once(single, provider, store, go_on, format):
    gateway = single(stored_responses=store, keepalive=0.02)
    provider.script("m", paused(go_on))
    accepted = post(gateway, format, headers=ASYNC)
    assert (accepted.status, accepted.headers["location"]) == (202, ADDRESS)
    assert post(gateway, format, headers=ASYNC).status == 202
    live = get(gateway)
    live.read_until(b"ferry")
    time.sleep(0.1)  # for some keep-alives
    go_on.set()
    ids, events = ids_in(live.body), reader.events(live.body)
    assert len(set(ids)) == len(events) and events == reader.events(post(gateway, format).body)
    for place, last in enumerate(ids[:-1], 1):
        assert reader.events(get(gateway, last_event_id=last).body) == events[place:]
    assert [get(gateway, last_event_id=last).status for last in (ids[-1], "nonsense")] == [204, 400]


def test_a_refusal_is_not_accepted(single, file):
    assert post(single(stored_responses=file), model="../m", headers=ASYNC).status == 400


@pytest.mark.parametrize("format", FORMATS)
def test_delete_stops_the_provider_and_ends_each_reader(single, provider, store, format):
    gateway = single(stored_responses=store, max_streams=2)
    provider.script("m", paused(HANG), answering(STORY))
    clients = [post(gateway, format), post(gateway, format)]
    for client in clients:
        client.read_until(b"ferry")
    assert post(gateway, headers={}).status == 503  # the writer and the reader hold the slots
    assert get(gateway, method="DELETE").status == 200
    assert all("deleted" in client.read().error for client in clients)
    wait_for(lambda: provider.calls[0].hung_up_at)
    assert [get(gateway, method=method).status for method in ("GET", "DELETE")] == [404, 404]
    assert gateway.record(1).ending == "abandoned" and post(gateway, format, prompt="Else").read().text == STORY.text


def test_an_answer_is_stopped_only_when_nobody_reads_it(single, provider, store):
    gateway = single(stored_responses=store, unread_timeout=1)
    provider.script("m", paused(HANG), answering(STORY))
    leave_early(gateway)
    reading = get(gateway)
    time.sleep(2)
    assert not provider.calls[0].hung_up_at
    reading.close()
    gateway.record(2)
    assert "unread_timeout" in get(gateway).read().error and post(gateway).read().text == STORY.text


def test_without_the_header_an_answer_stops_with_its_client_and_nothing_is_written(single, provider, file):
    provider.script("m", paused(HANG))
    leave_early(single(stored_responses=file), headers={})
    wait_for(lambda: provider.calls[0].hung_up_at)
    assert not list(Path(file).parent.iterdir())


def test_a_client_that_does_not_read_does_not_slow_the_writer(single, provider, file):
    gateway, long = single(stored_responses=file), answers.Answer(tuple(f"{n:08}" * 4000 for n in range(500)))
    provider.script("m", answering(long))
    stalled = post(gateway)
    assert gateway.record().ending == "clean" and stalled.read().text == long.text


def test_a_spent_budget_still_reads_rejoins_and_deletes(embed, provider, file):
    gateway, key = with_keys(embed, provider, file, tokens_per_day=5), {"authorization": f"Bearer {TEAM}"}
    first = post(gateway, key=TEAM).body
    gateway.record()
    assert post(gateway, key=TEAM, headers={"idempotency-key": "second"}).status == 429
    assert post(gateway, key=TEAM).body == first and get(gateway, **key).status == 200
    assert get(gateway, method="DELETE", **key).status == 200 and len(provider.calls) == 1


def test_each_owner_has_its_own_names(embed, provider, store):
    gateway = with_keys(embed, provider, store)
    assert post(gateway, key=TEAM).body
    assert [get(gateway, method=method, x_api_key=ADMIN).status for method in ("GET", "DELETE")] == [404, 404]
    assert post(gateway, key=ADMIN, prompt="Else").body and len(provider.calls) == 2


def test_no_key_is_stored_and_a_deleted_answer_leaves_no_text(embed, provider, file):
    keys = {"team": {"key_env": "TEAM_KEY"}}
    gateway = embed(
        {"p": provider.table("openai", api_key_env="KEY_A")}, keys=keys, stored_responses=file, on_cut="hold"
    )
    secrets = [TEAM, made_up_key("KEY_A")]

    def on_disk():
        return b"".join(path.read_bytes() for path in Path(file).parent.iterdir())

    provider.script("m", answering(answers.Answer(("The ferry ", *secrets))))
    assert post(gateway, key=TEAM, headers={"idempotency-key": TEAM}, prompt=f"Repeat {TEAM}").read().stop == "end"
    assert b"ferry" in on_disk() and not any(secret.encode() in on_disk() for secret in secrets)
    assert {path.stat().st_mode & 0o077 for path in Path(file).parent.iterdir()} == {0}
    assert get(gateway, address=f"/v1/answers/{TEAM}", method="DELETE", x_api_key=TEAM).status == 200
    assert b"ferry" not in on_disk() and b"Repeat" not in on_disk()


@pytest.mark.parametrize("name", ["a/b//c/", "<b>?x=1#y %41", "北🙂", "../../models", "*", "n" * 256])
def test_a_name_stays_text(single, store, name):
    gateway = single(stored_responses=store)
    location = post(gateway, headers=ASYNC | {"idempotency-key": name.encode()}).headers["location"]
    assert location == "/v1/answers/" + quote(name, safe="")
    assert get(gateway, address=location).read().text == answers.TEXT.text


@pytest.mark.parametrize("name", ["n" * 257, "a\tb", "..", "//"])
def test_a_name_that_cannot_be_an_address_is_refused(single, provider, file, name):
    refused = post(single(stored_responses=file), headers={"idempotency-key": name})
    assert refused.status == 400 and b"Idempotency-Key" in refused.body and not provider.calls


def test_without_a_store_the_headers_are_ignored(single, provider):
    gateway = single()
    assert [post(gateway, headers=ASYNC).read().text for _ in range(2)] == [answers.TEXT.text] * 2
    assert len(provider.calls) == 2 and b"stored_responses" in get(gateway).body


def test_callers_who_cannot_be_told_apart_keep_nothing(provider, file):
    config = sseproxy.Config.from_dict(
        {"server": {"stored_responses": file}, "providers": {"p": provider.table("openai")}}
    )
    with closing(sseproxy.Gateway(config)) as gateway:
        view = Client(Request.application(gateway.handle))
        assert view.post("/v1/chat/completions", json=question("openai"), headers=ASYNC, buffered=True).json["choices"]
        assert "identify" in view.get(ADDRESS, buffered=True).text and not list(Path(file).parent.iterdir())


def test_the_address_has_the_mount_point(single, file):
    client = Client(single(stored_responses=file).app)
    accepted = client.post("/v1/messages", base_url="http://localhost/llm", json=question("anthropic"), headers=ASYNC)
    assert accepted.headers["location"] == "/llm" + ADDRESS
