"""The store of kept answers: its rules, its formats, and what a client gets when it fails."""

import json
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import redis
from msgspec.structs import replace

from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError
from sseproxy.storage.answers.entries import Entry
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import RedisAddress, StoreError
from tests.engine.resume.model import STORY
from tests.kept.conftest import NAME, get, paused, post, the_rest
from tests.support import answers
from tests.support.environment import wait_for
from tests.support.provider import answering

HERE = Path(__file__).parent


@pytest.fixture
def opened():
    def open_store(setting, **server):
        location = RedisAddress(setting, None) if "://" in setting else Path(setting)
        return stack.enter_context(closing(AnswerStore(location, Server(**server))))

    with ExitStack() as stack:
        yield open_store


def answers_file(file):
    return Path(file).with_name("responses-answers.db")


def put(store, name, owner="ada", size=10):
    entry = Entry(name=name, id=name, owner=owner, format="openai", model="m", created=0, state="whole")
    time.sleep(0.002)  # Redis orders them by the millisecond
    return store.swap(None, replace(entry, chunks=1, log_bytes=size), [b"x" * size])


def test_only_a_change_to_the_latest_revision_is_made(opened, store):
    kept = opened(store)
    first = put(kept, "a")
    assert put(kept, "a") is None
    changes = [kept.change(first, replace(first, chunks=3), [name, b"\0\xff"]) for name in (b"one", b"two")]
    assert [each is not None for each in kept.apply(changes)] == [True, False]
    assert [kept.read("a", *span).chunks for span in ((0, 1), (1, 9), (3, 9))] == [[b"x" * 10], [b"one", b"\0\xff"], []]


def test_an_answer_expires_and_leaves_nothing(opened, store):
    kept = opened(store, kept_answers_seconds=0.2)
    put(kept, "a")
    wait_for(lambda: not kept.read("a"))
    kept.tidy()
    if "://" in store:
        with redis.Redis.from_url(store) as server:
            wait_for(lambda: not server.keys())
    else:
        with closing(sqlite3.connect(kept.location)) as db:
            assert not any(db.execute(f"SELECT * FROM {each}").fetchall() for each in ("answers", "chunks", "owners"))
    assert put(kept, "a")


def test_a_full_store_drops_the_oldest_of_the_owner_that_holds_most(opened, store):
    kept = opened(store, kept_answers_bytes=50_000)
    put(kept, "modest", "bob", 9000)
    for number in range(20):
        put(kept, f"n{number}", "ada", 9000)
    assert kept.read("modest") and [number for number in range(20) if kept.read(f"n{number}")] == [17, 18, 19]


def test_answers_leave_room_in_redis(opened, redis_server):
    kept = opened(redis_server.address.url)
    with redis_server.client() as server:
        server.config_set("maxmemory", server.info()["used_memory"] + 6_000_000)
        for number in range(100):
            put(kept, f"n{number}", size=100_000)
        assert kept.read("n99") and server.set("rows", "x" * 1_000_000)


def test_a_newer_format_stops_the_start(opened, store):
    put(opened(store), "a")
    if "://" in store:
        with redis.Redis.from_url(store) as server:
            server.hset("sseproxy:answers", "version", 2)
    else:
        with closing(sqlite3.connect(answers_file(store))) as db:
            db.execute("PRAGMA user_version = 2")
    with pytest.raises(ConfigError, match=r"has format 2.*upgrade"):
        opened(store).check()


def test_version_1_opens(single, provider, store):
    """It has a whole answer, and one that its worker gave up. Both were made to last for decades."""
    if "://" in store:
        with redis.Redis.from_url(store) as server:
            for command in json.loads((HERE / "answers-redis-version-1.json").read_text(encoding="utf-8")):
                server.execute_command(*command)
    else:
        shutil.copy(HERE / "answers-version-1.db", answers_file(store))
    gateway = single(stored_responses=store, on_cut="continue")
    assert post(gateway, headers={"idempotency-key": "whole"}).read().text == STORY.text and not provider.calls
    provider.script("m", the_rest)
    assert post(gateway, "anthropic").read().text == STORY.text and b"ferry" in provider.calls[0].body


@pytest.fixture(params=["locked file", "deleted file", "stopped Redis", "emptied Redis", "full Redis"])
def fault(request, file, monkeypatch):
    """The setting for a store, and a function that breaks that store."""
    monkeypatch.setattr("sseproxy.storage.sqlite.TIMEOUT", 0.1)
    if request.param == "deleted file":
        yield file, lambda: shutil.rmtree(Path(file).parent)
    elif request.param == "locked file":
        with closing(sqlite3.connect(answers_file(file))) as db:
            yield file, lambda: db.execute("BEGIN IMMEDIATE")
    else:
        server = request.getfixturevalue("redis_server")
        with server.client() as client:
            faults = {
                "stopped": server.stop,
                "emptied": client.flushall,
                "full": lambda: client.config_set("maxmemory", 1),
            }
            yield server.address.url, faults[request.param.split()[0]]


def test_a_store_that_fails_breaks_no_first_clients_stream(single, provider, fault, go_on):
    store, break_it = fault
    gateway = single(stored_responses=store, on_cut="continue")
    provider.script("m", paused(go_on), answering(STORY))
    during = post(gateway)
    during.read_until(b"ferry")
    break_it()
    go_on.set()
    assert during.read().text == STORY.text and gateway.record().ending == "clean"
    assert post(gateway, headers={"idempotency-key": "later"}).read().text == STORY.text


def test_an_answer_that_is_larger_than_the_store_reaches_its_first_client(single, provider, store):
    gateway, long = single(stored_responses=store, kept_answers_bytes=9000), answers.Answer(("word " * 4000, "end."))
    provider.script("m", answering(long))
    assert post(gateway).read().text == long.text and get(gateway).status == 404


def test_a_store_that_comes_back_gets_what_it_missed(single, provider, file, go_on, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.sqlite.TIMEOUT", 0.1)
    gateway = single(stored_responses=file)
    provider.script("m", paused(go_on))
    first = post(gateway)
    with closing(sqlite3.connect(answers_file(file))) as db:
        db.execute("BEGIN IMMEDIATE")
        go_on.set()
        assert first.read().text == STORY.text
    assert post(gateway).body == first.body and len(provider.calls) == 1


@pytest.mark.parametrize("failing", range(2, 6))
def test_a_write_whose_reply_was_lost_is_not_made_twice(single, provider, file, go_on, monkeypatch, failing):
    def apply(self, changes):
        results.append(real(self, changes))
        if len(results) == failing:
            raise StoreError("timed out")
        return results[-1]

    real, results = AnswerStore.apply, []
    monkeypatch.setattr(AnswerStore, "apply", apply)
    gateway = single(stored_responses=file)
    provider.script("m", paused(0.5))
    first = post(gateway, headers=NAME)
    assert first.read().text == STORY.text and post(gateway).body == first.body and len(provider.calls) == 1


def test_a_reader_does_not_wait_for_ever_on_a_store_that_is_gone(single, provider, redis_server, go_on, monkeypatch):
    monkeypatch.setattr("sseproxy.engine.kept.reader.PATIENCE", 0.2)
    gateway = single(stored_responses=redis_server.address.url)
    provider.script("m", paused(go_on))
    first, second = post(gateway), post(gateway)
    redis_server.stop()
    assert "cannot reach" in second.read().error and get(gateway).status == 503
    go_on.set()
    assert first.read().text == STORY.text
