"""The store by itself, in SQLite and in Redis."""

import json
import random
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import redis

from sseproxy import Config, ConfigError
from sseproxy.config.schema import Server
from sseproxy.core.errors import GatewayError
from sseproxy.storage import sqlite
from sseproxy.storage.responses.nodes import Tree, read_lists
from sseproxy.storage.responses.store import DAY, Account, Store, responses_location

HERE = Path(__file__).parent


@pytest.fixture
def store_at():
    with ExitStack() as stack:
        yield lambda location, **server: stack.enter_context(closing(Store(location, Server(**server))))


def said(text, role="user"):
    return json.dumps({"role": role, "content": text}).encode()


def response(name, text="Hello", **more):
    return {"id": f"resp_{name}", "output": [{"id": f"msg_{name}", "type": "message", "content": text}], **more}


def used(location):
    """Bytes of content, and how many nodes and names there are."""
    if isinstance(location, Path):
        with closing(sqlite3.connect(location)) as db:
            query = "SELECT total(length(data) + length(children)), count(*) + (SELECT count(*) FROM names) FROM nodes"
            return db.execute(query).fetchone()
    with redis.Redis.from_url(location.url) as server:
        fields = server.hgetall("sseproxy:responses")
    return sum(len(v) for k, v in fields.items() if k[:5] == b"node:"), sum(b":" in k for k in fields)


def pass_days(monkeypatch, days):
    later = time.time() + days * DAY
    monkeypatch.setattr(time, "time", lambda: later)


def test_what_was_kept_comes_back_to_its_owner_alone(store_at, location):
    store, kept = store_at(location), response("a", "北 \ud83d \0", instructions="Be brief.", tools=[{"name": "t"}])
    store.keep("team", kept, [said("Hi"), said("Hi")])
    store.note_holder("team", ["resp_b", "rs_b"], Account("pool", "KEY_B"))
    other_worker = store_at(location)
    assert other_worker.response("team", "resp_a")[:2] == (kept, [said("Hi"), said("Hi")])
    assert json.loads(other_worker.items("team", ["msg_a"])["msg_a"]) == kept["output"][0]
    assert other_worker.response("team", "resp_b") == Account("pool", "KEY_B")
    assert other_worker.items("team", ["rs_b", "resp_a", "none"]) == {"rs_b": Account("pool", "KEY_B")}
    for stranger in ("other", None):
        assert store.response(stranger, "resp_a") is store.response(stranger, "resp_b") is None
        assert store.items(stranger, ["msg_a", "rs_b"]) == {}


@pytest.mark.parametrize("habit", ["resends it all", "changes its first message", "keeps a window"])
def test_space_grows_in_proportion_to_a_conversation(store_at, location, habit):
    store, turns, sizes = store_at(location), [], {}
    for turn in range(1, 201):
        turns += [said(f"Question {turn} " * 20), said(f"Answer {turn} " * 20, "assistant")]
        sent = {"changes its first message": [said(f"It is {turn}."), *turns], "keeps a window": turns[-150:]}
        store.keep(None, response(turn, instructions="Long. " * 2000), sent.get(habit, turns))
        if turn in (100, 200):
            sizes[turn] = used(location)[0]
    assert sizes[200] < 2.5 * sizes[100]
    assert sizes[200] < 6 * sum(map(len, turns))


@pytest.mark.parametrize("seed", range(3))
def test_keeping_and_deleting_at_random_loses_nothing_and_leaves_nothing(store_at, location, seed):
    chance, store, expected = random.Random(seed), store_at(location), {}
    for _ in range(60):
        name = chance.randrange(8)
        if chance.random() < 0.3:
            store.delete(None, f"resp_{name}", response(name)["output"])
            expected.pop(name, None)
        else:
            start = chance.choice([[], *expected.values()])
            expected[name] = start + [said(chance.randrange(4)) for _ in range(chance.randrange(40))]
            store.keep(None, response(name), expected[name])
        found = {name: store.response(None, f"resp_{name}") for name in range(8)}
        assert {name: kept.input for name, kept in found.items() if kept} == expected
    for name in expected:
        store.delete(None, f"resp_{name}", response(name)["output"])
    assert used(location) == (0, 0)


@pytest.mark.parametrize("length", [0, 1, 2, 33, 5000])
@pytest.mark.parametrize("kinds", [1, 2, 10**9])
def test_a_list_survives_its_tree(length, kinds):
    chance, tree = random.Random(length), Tree(None)
    items = [b"%d" % chance.randrange(kinds) for _ in range(length)]
    root = tree.add_list(items)
    assert read_lists([root], lambda names: {name: tree.nodes[name] for name in names}) == [items]


def test_an_old_response_expires_and_its_sequel_stays_whole(store_at, location, monkeypatch):
    store = store_at(location, stored_responses_days=2)
    store.keep(None, response("old", "x" * 10_000), [said("first")])
    pass_days(monkeypatch, 1.5)
    store.keep(None, response("new"), [said("first"), said("second")])
    pass_days(monkeypatch, 1)
    assert store.response(None, "resp_old") is None and store.items(None, ["msg_old"]) == {}
    store.check()
    assert used(location)[0] < 1000
    assert store.response(None, "resp_new").input == [said("first"), said("second")]


def test_redis_forgets_by_itself_when_no_gateway_is_left(store_at, redis_server):
    store_at(redis_server.address, stored_responses_days=2).keep(None, response("a"), [])
    with redis_server.client() as server:
        assert [round(server.ttl(key) / DAY) for key in server.scan_iter()] == [2] * 4


def test_past_the_size_limit_the_oldest_go(store_at, location, caplog):
    store = store_at(location, stored_responses_bytes=300_000)
    for number in range(40):
        store.keep(None, response(number), [said(f"{number:5}" * 4000)])
    left = [number for number in range(40) if store.response(None, f"resp_{number}")]
    assert left == list(range(left[0], 40)) and 10 <= len(left) < 15
    store.keep(None, response("huge"), [said("x" * 400_000)])
    assert store.response(None, "resp_huge") is None and store.response(None, f"resp_{left[0]}")
    assert "stored_responses_bytes" in caplog.text


def test_a_conversation_of_too_many_items_is_not_kept(store_at, file, caplog):
    store = store_at(file)
    store.keep(None, response("a"), [said("Hi")] * 20_000)
    assert store.response(None, "resp_a") is None and "more than 20000 items" in caplog.text


def test_workers_and_threads_write_at_once(store_at, location):
    stores = [store_at(location) for _ in range(3)]

    def keep(number):
        stores[number % 3].keep(None, response(number), [said("shared"), said(number)])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(keep, range(60)))
    assert [stores[0].response(None, f"resp_{n}").input[1] for n in range(60)] == [said(n) for n in range(60)]


@pytest.mark.parametrize("made_by_hand", [False, True])
def test_only_the_files_owner_can_read_it(store_at, file, made_by_hand):
    if made_by_hand:
        file.touch(0o644)
    store_at(file).keep(None, response("a"), [])
    assert {each.name: each.stat().st_mode & 0o777 for each in file.parent.iterdir()} == {
        f"responses.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm")
    }


def test_deleted_words_leave_the_disk(store_at, file):
    store = store_at(file)
    store.keep(None, response("a", "secret answer"), [said("secret question " * 1000)])
    store.delete(None, "resp_a", response("a")["output"])
    assert not any(b"secret" in each.read_bytes() for each in file.parent.iterdir())


def test_a_locked_file_costs_a_response_and_one_line_of_log(store_at, file, caplog, monkeypatch):
    monkeypatch.setattr(sqlite, "TIMEOUT", 0.01)
    store = store_at(file)
    store.keep(None, response("before"), [])
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN IMMEDIATE")
        for name in "abc":
            store.keep(None, response(name), [])
        assert store.response(None, "resp_before") and store.response(None, "resp_a") is None
    while not store.response(None, "resp_after"):
        store.keep(None, response("after"), [])
    assert ["locked" in line for line in caplog.messages] == [True, False]


def test_redis_may_go_and_come_back(store_at, redis_server):
    store = store_at(redis_server.address)
    store.keep(None, response("a"), [])
    redis_server.stop()
    store.check()
    store.keep(None, response("b"), [])
    with pytest.raises(GatewayError, match="cannot reach its stored responses"):
        store.response(None, "resp_a")
    redis_server.start()
    assert store.response(None, "resp_a")


def assert_version_1_is_whole(store):
    kept = store.response("team", "resp_a")
    assert kept.response == response("a", "Grüezi 北", instructions="Be brief.", tools=[{"name": "clock"}])
    assert kept.input == [said(f"turn {number}") for number in range(40)]
    assert json.loads(store.items("team", ["msg_a"])["msg_a"])["content"] == "Grüezi 北"
    assert store.response(None, "resp_b") == Account("pool", "KEY_B")


def test_a_file_of_version_1_opens(store_at, file):
    shutil.copy(HERE / "responses-version-1.db", file)
    assert_version_1_is_whole(store_at(file, stored_responses_days=50_000))


def test_redis_of_version_1_opens(store_at, redis_server):
    saved = json.loads((HERE / "responses-redis-version-1.json").read_text(encoding="utf-8"))
    with redis_server.client() as server:
        server.hset("sseproxy:responses", mapping=saved["hash"])
        server.zadd("sseproxy:responses:times", saved["times"])
    assert_version_1_is_whole(store_at(redis_server.address, stored_responses_days=50_000))


def test_a_newer_format_stops_the_start(store_at, location):
    store_at(location).keep(None, response("a"), [])
    if isinstance(location, Path):
        with closing(sqlite3.connect(location)) as db:
            db.execute("PRAGMA user_version = 3")
    else:
        with redis.Redis.from_url(location.url) as server:
            server.hset("sseproxy:responses", "version", 3)
    with pytest.raises(ConfigError, match=r"server\.stored_responses: .* has format 3.*upgrade"):
        store_at(location).check()


@pytest.mark.parametrize(
    "content", [b"My notes.\n" * 100, (HERE.parent / "ops/ledger-version-1.db").read_bytes()], ids=len
)
def test_another_file_is_refused_and_left_alone(store_at, file, content):
    file.write_bytes(content)
    with pytest.raises(ConfigError, match="something other than stored responses"):
        store_at(file).check()
    assert file.read_bytes() == content


def test_a_missing_folder_stops_the_start(store_at, tmp_path):
    with pytest.raises(ConfigError, match="cannot be created"):
        store_at(tmp_path / "nowhere/responses.db").check()


@pytest.mark.parametrize(
    ("server", "standalone", "expected"),
    [
        ({}, True, "responses.db"),
        ({}, False, None),
        ({"ledger": "/data/usage.db"}, True, "/data/responses.db"),
        ({"ledger": "/data/usage.db"}, False, None),
        ({"ledger": "/data/responses.db"}, True, "/data/stored-responses.db"),
        ({"ledger": False}, True, None),
        ({"ledger": "redis://127.0.0.1/2"}, True, "redis://127.0.0.1/2"),
        ({"stored_responses": False}, True, None),
        ({"stored_responses": True}, False, "responses.db"),
        ({"stored_responses": "kept.db", "ledger": False}, False, "kept.db"),
    ],
)
def test_where_responses_are_kept(server, standalone, expected):
    config = Config.from_dict({"server": server, "providers": {"ollama": {}}})
    found = responses_location(config.as_program() if standalone else config)
    assert str(found) == str(expected if not expected or "://" in expected else config.folder / expected)


@pytest.mark.parametrize("setting", ["", "redis://user:hunter2@host", "postgres://host"])
def test_a_wrong_setting_is_named(setting):
    config = Config.from_dict({"server": {"stored_responses": setting}, "providers": {"ollama": {}}})
    with pytest.raises(ConfigError, match=r"server\.stored_responses: ") as raised:
        responses_location(config)
    assert "hunter2" not in str(raised.value)


def test_deleting_the_file_erases_everything_and_workers_meet_in_the_next(store_at, file):
    workers = [store_at(file), store_at(file)]
    for number, store in enumerate(workers):
        store.keep(None, response(number, "secret"), [])
    file.unlink()
    for number, store in enumerate(workers, 2):
        store.keep(None, response(number), [])
    assert [[bool(store.response(None, f"resp_{n}")) for n in range(4)] for store in workers] == [[0, 0, 1, 1]] * 2
    assert not any(b"secret" in each.read_bytes() for each in file.parent.iterdir())
