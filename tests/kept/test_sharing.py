"""What kept answers and the cache share with other features, and with other owners."""

import re
import threading
import time
from contextlib import closing

import pytest

import sseproxy
from sseproxy.engine.kept import reader
from tests.engine.resume.model import STORY
from tests.kept.conftest import get, leave_early, paused, post, the_rest
from tests.kept.test_names import ADMIN, TEAM
from tests.support import answers
from tests.support.environment import wait_for
from tests.support.provider import HANG, Reply, answering
from tests.support.questions import question

LONG = answers.Answer(tuple(f"{n:08}" * 8000 for n in range(40)))  # 2.5 MB


@pytest.fixture
def records():
    return []


@pytest.fixture
def library(provider, file, records):
    server = {"stored_responses": file, "max_pending_bytes": 6 * 10**6}
    config = sseproxy.Config.from_dict({"server": server, "providers": {"p": provider.table("openai")}})
    with closing(sseproxy.Gateway(config, on_complete=records.append)) as gateway:
        yield gateway


def test_a_take_over_keeps_the_output_limit_of_its_model(embed, provider, file):
    models = {"m": {"targets": "p/m", "max_output_tokens": 321, "on_cut": "continue"}}
    first, second = (embed({"p": provider.table("openai")}, models, stored_responses=file) for _ in range(2))
    provider.script("m", paused(HANG), the_rest)
    leave_early(first)
    first.app.close()
    assert get(second).read().text == STORY.text
    limits = [call.json.get("max_tokens") or call.json["max_completion_tokens"] for call in provider.calls]
    assert limits[1] <= limits[0] == 321


@pytest.mark.parametrize(
    ("format", "state"), [("responses", {"conversation": "conv_1"}), ("anthropic", {"thread": {"type": "create"}})]
)
def test_a_turn_that_the_provider_adds_to_a_conversation_is_not_cached(embed, provider, file, format, state):
    gateway = embed({"p": provider.table(format)}, {"m": {"targets": "p/m", "cache": 60}}, stored_responses=file)
    assert all(post(gateway, format, headers={}, **state).read().text for _ in range(2))
    assert len(provider.calls) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_the_cache_does_not_replay_a_response_that_was_deleted(embed, provider, file, stream):
    gateway = embed({"p": provider.table("openai")}, {"m": {"targets": "p/m", "cache": 60}}, stored_responses=file)

    def ask():
        response = post(gateway, "responses", headers={}, stream=stream)
        return response.headers["x-sseproxy-cache"], re.search(r"resp_\w+", response.body.decode())[0]

    _, deleted = ask()
    assert ask() == ("hit", deleted)
    assert get(gateway, address=f"/v1/responses/{deleted}", method="DELETE").status == 200
    outcome, new = ask()
    assert outcome == "miss" and get(gateway, address=f"/v1/responses/{new}").status == 200


def test_readers_of_one_owner_leave_slots_for_others(embed, provider, file, go_on):
    keys = {"team": {"key_env": "TEAM_KEY"}, "other": {"key_env": "ADMIN_KEY"}}
    gateway = embed({"p": provider.table("openai")}, keys=keys, stored_responses=file, max_streams=4)
    provider.script("m", paused(go_on), answering(STORY))
    leave_early(gateway, key=TEAM)
    readers = [get(gateway, x_api_key=TEAM), post(gateway, key=TEAM)]
    refused = post(gateway, key=TEAM)
    assert refused.status == 503 and b"max_streams" in refused.body
    assert post(gateway, key=ADMIN).read().text == STORY.text
    go_on.set()
    assert [each.read().text for each in readers] == [STORY.text] * 2
    gateway.record(5)
    assert post(gateway, key=TEAM).read().text == STORY.text


def test_what_first_clients_have_not_read_shares_one_limit(library, provider, records):
    provider.script("m", answering(LONG))
    first = library.call(question("openai", stream=True), key="fits")
    wait_for(lambda: records)
    second = library.call(question("openai", stream=True), key="waits")
    time.sleep(1)
    assert len(records) == 1
    assert first.text == LONG.text
    wait_for(lambda: len(records) == 2)
    assert second.text == LONG.text


def test_a_reader_that_fell_behind_makes_room_before_it_reads(library, provider, records, monkeypatch):
    room, go_on, frames = [], threading.Event(), answers.stream("openai", LONG).whole
    monkeypatch.setattr(reader, "STALE_SECONDS", 0.2)
    monkeypatch.setattr(reader, "make_room", lambda call, size: room.append(size))
    provider.script("m", Reply(*frames[:3], go_on, *frames[3:]))
    library.call(question("openai", stream=True), key="a", wait=False)
    behind = library.call(question("openai", stream=True), key="a")
    time.sleep(0.3)
    go_on.set()
    wait_for(lambda: records)
    assert behind.text == LONG.text and max(room) > len(LONG.text) * 0.9
