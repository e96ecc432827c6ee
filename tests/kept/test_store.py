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
from sseproxy.storage.answers.backends import SqliteBackend
from sseproxy.storage.answers.entries import Entry, name_of
from sseproxy.storage.answers.store import AnswerStore
from sseproxy.storage.location import RedisAddress, StoreError
from tests.engine.resume.model import STORY
from tests.kept.conftest import NAME, get, paused, post, the_rest
from tests.support import answers
from tests.support.environment import wait_for
from tests.support.provider import answering

HERE = Path(__file__).parent
READS, WRITES = {"read"}, {"apply", "mark_read"}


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


@pytest.fixture
def outage(monkeypatch):
    """A set of the names of the store's methods that fail. It starts empty."""

    def fail_when_named(name, real):
        def method(self, *arguments):
            if name in failing:
                raise StoreError("timed out")
            return real(self, *arguments)

        monkeypatch.setattr(AnswerStore, name, method)

    failing = set()
    for name in READS | WRITES:
        fail_when_named(name, getattr(AnswerStore, name))
    return failing


@pytest.mark.parametrize("failing", [WRITES, READS | WRITES], ids=["writes", "all"])
def test_a_retry_of_an_answer_that_began_in_an_outage_makes_no_second_call(single, provider, store, outage, failing):
    gateway = single(stored_responses=store)
    provider.script("m", answering(STORY))
    outage |= failing
    first = post(gateway)
    assert first.read().text == STORY.text and post(gateway).status == 503
    outage.clear()
    assert wait_for(lambda: (again := post(gateway)).status == 200 and again).body == first.body
    assert len(provider.calls) == 1


def test_answers_do_not_pile_up_in_an_outage(single, provider, file, outage):
    gateway = single(stored_responses=file, max_streams=2)
    outage |= READS | WRITES
    names = [{"idempotency-key": f"n{number}"} for number in range(5)]
    for number, name in enumerate(names, 1):
        assert post(gateway, headers=name).read().text
        gateway.record(number)
    time.sleep(0.3)  # for a save to fail
    assert 200 in [post(gateway, headers=name).status for name in names]  # one that was given up is made anew


def test_a_lease_that_lapsed_in_an_outage_is_not_taken_by_a_retry(single, provider, store, outage, go_on, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.answers.entries.LEASE_SECONDS", 0.6)
    monkeypatch.setattr("sseproxy.engine.kept.writer.SAVE_SECONDS", 0.2)  # so that the retry comes before the save
    writing, other = single(stored_responses=store), single(stored_responses=store)
    provider.script("m", paused(go_on))
    first = post(writing)
    first.read_until(b"ferry")
    outage |= WRITES
    time.sleep(0.7)
    assert post(other).status == 503
    outage.clear()
    retry = post(other)
    go_on.set()
    assert first.read().text == retry.read().text == STORY.text and len(provider.calls) == 1


def test_a_first_client_keeps_its_answer_if_another_took_its_name_in_an_outage(
    single, provider, file, outage, go_on, opened
):
    gateway = single(stored_responses=file)
    provider.script("m", paused(go_on))
    put(opened(file), name_of(None, "key", "first"))
    outage |= READS | WRITES
    first = post(gateway)
    first.read_until(b"ferry")
    outage.clear()
    wait_for(lambda: post(gateway).status == 422)
    time.sleep(0.2)  # for the writer to find that out
    go_on.set()
    assert first.read().text == STORY.text


@pytest.mark.parametrize("headers", [NAME, {}], ids=["named", "unnamed"])
def test_a_background_response_that_cannot_be_kept_is_waited_for(single, provider, file, outage, headers):
    outage |= READS | WRITES
    gateway = single(stored_responses=file)
    assert post(gateway, "responses", headers=headers, stream=False, background=True).json["status"] == "completed"


@pytest.mark.parametrize("failing", range(1, 6))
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


@pytest.mark.parametrize("paused_in", range(1, 4))
def test_a_time_out_that_only_a_pause_caused_is_no_outage(single, provider, file, monkeypatch, caplog, paused_in):
    def apply(self, changes, max_bytes):
        results = real(self, changes, max_bytes)
        writes.extend(changes[:1])
        if len(writes) == paused_in:
            time.sleep(0.1)
            raise StoreError("timed out")
        return results

    real, writes = SqliteBackend.apply, []
    monkeypatch.setattr(SqliteBackend, "apply", apply)
    monkeypatch.setattr("sseproxy.storage.answers.store.LEASE_SECONDS", 0.1)
    gateway = single(stored_responses=file)
    provider.script("m", paused(0.3))
    first = post(gateway)
    assert first.read().text == STORY.text and post(gateway).body == first.body and len(provider.calls) == 1
    assert len(writes) > paused_in and "cannot be kept" not in caplog.text


def test_a_reader_does_not_wait_for_ever_on_a_store_that_is_gone(single, provider, redis_server, go_on, monkeypatch):
    monkeypatch.setattr("sseproxy.engine.kept.reader.PATIENCE", 0.2)
    gateway = single(stored_responses=redis_server.address.url)
    provider.script("m", paused(go_on))
    first, second = post(gateway), post(gateway)
    redis_server.stop()
    assert "cannot reach" in second.read().error and get(gateway).status == 503
    go_on.set()
    assert first.read().text == STORY.text
