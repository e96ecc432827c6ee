"""Several owners in one store, and a store in the ledger's Redis."""

import json
import random
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
import redis
import trustme

from sseproxy import Config
from sseproxy.core.errors import CallerError, GatewayError
from sseproxy.engine.conversation import gather
from sseproxy.formats.responses.history import as_input, heads_of
from sseproxy.storage.location import StoreError
from sseproxy.storage.redis import RedisConnection
from sseproxy.storage.responses import store as stores
from sseproxy.storage.responses.store import responses_location
from tests.ops.programs import program
from tests.stored.test_store import HERE, assert_version_1_is_whole, response, said, store_at  # noqa: F401
from tests.support.environment import free_port, wait_for

# ruff: noqa: F811 (the fixture)


def large(number, size=20_000):
    return said(random.Random(number).randbytes(size // 2).hex())


def holdings(location):
    if isinstance(location, Path):
        with closing(sqlite3.connect(location)) as db:
            return dict(db.execute("SELECT * FROM owners"))
    with redis.Redis.from_url(location.url) as server:
        return dict(server.zrange("sseproxy:responses:owners", 0, -1, withscores=True))


def load(location, version):
    if isinstance(location, Path):
        shutil.copy(HERE / f"responses-version-{version}.db", location)
        return
    saved = json.loads((HERE / f"responses-redis-version-{version}.json").read_text(encoding="utf-8"))
    with redis.Redis.from_url(location.url) as server:
        server.hset("sseproxy:responses", mapping=saved.pop("hash"))
        for name, members in saved.items():
            server.zadd(f"sseproxy:responses:{name}", members)


@pytest.mark.parametrize("habit", ["stores", "stores twice and deletes the first", "notes holders"])
def test_a_full_store_drops_from_the_owner_that_holds_most(store_at, location, habit):
    store = store_at(location, stored_responses_bytes=400_000)
    store.keep("modest", response("own"), [large(0)])
    for number in range(40):
        if habit == "notes holders":
            store.note_holder(
                "greedy", [f"resp_{number}", *(f"{number}_{n}" for n in range(99))], stores.Account("p", None)
            )
            continue
        store.keep("greedy", response(number), [large(number)])
        if habit != "stores":
            store.keep("greedy", response(f"{number}b"), [large(number)])
            store.delete("greedy", f"resp_{number}", response(number)["output"])
    assert store.response("modest", "resp_own").input == [large(0)]
    left = [n for n in range(40) if store.response("greedy", f"resp_{n}") or store.response("greedy", f"resp_{n}b")]
    assert 39 in left and 0 not in left


def test_nothing_is_counted_for_an_owner_who_has_deleted_all(store_at, location):
    store = store_at(location)
    for owner in ("a", "b", "a"):
        store.keep(owner, response("same"), [said(n % 7) for n in range(50)])
    first, second = holdings(location).values()
    assert abs(first - second) < first / 2
    for owner in "ab":
        store.delete(owner, "resp_same", response("same")["output"])
    assert holdings(location) == {}


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_and_outlasts_a_greedy_owner(store_at, location, version):
    load(location, version)
    store = store_at(location, stored_responses_days=50_000, stored_responses_bytes=300_000)
    assert_version_1_is_whole(store)
    for number in range(30):
        store.keep("greedy", response(number), [large(number)])
    assert_version_1_is_whole(store)
    store_at(location, stored_responses_days=50_000, stored_responses_bytes=1).tidy()
    assert store.response("team", "resp_a") is None and holdings(location) == {}


def test_an_owners_slow_read_holds_up_only_its_own_reads(store_at, location, monkeypatch):
    monkeypatch.setattr(stores, "READ_WAIT", 0.01)
    store, reading, done = store_at(location), threading.Event(), threading.Event()
    store.keep("reader", response("long"), [said("Hi")])
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(store.response, "reader", "resp_long", lambda weight: (reading.set(), done.wait(10)))
        reading.wait(10)
        with pytest.raises(GatewayError, match="your requests"):
            store.response("reader", "resp_long")
        store.keep("other", response("own"), [])
        assert store.response("other", "resp_own")
        done.set()
        assert slow.result()


def test_a_read_that_has_the_file_fails_no_write(store_at, file):
    store = store_at(file)
    with store._backend._reader.opened():
        store.keep("other", response("own"), [])
    assert store.response("other", "resp_own")


def test_a_conversation_cannot_grow_past_a_requests_values(store_at, file):
    store, dense = store_at(file), b'{"x":[%b0]}' % (b"0," * 600_000)
    store.keep(None, response("a"), [dense])
    with pytest.raises(CallerError, match="JSON values"):
        gather(store, None, "resp_a", [dense], heads_of(as_input([dense])), 1 << 26, lambda weight: None)


def test_responses_give_way_as_redis_fills_with_rows(store_at, redis_server):
    store = store_at(redis_server.address)
    with redis_server.client() as server:
        server.config_set("maxmemory", 12_000_000)
        for number in range(60):
            store.keep("team", response(number), [large(number, 200_000)])
        assert store.response("team", "resp_59") and server.info("memory")["used_memory"] < 7_000_000
        for number in range(160):
            server.set(f"row:{number}", "x" * 48_000)
            store.tidy()


def test_a_redis_that_version_1_has_filled_is_freed(store_at, redis_server):
    load(redis_server.address, 1)
    with redis_server.client() as server:
        server.config_set("maxmemory", 1)
        store_at(redis_server.address, stored_responses_days=50_000).tidy()
        assert server.dbsize() == 0


def test_rediss_trusts_ca_file_and_checks_the_name(tmp_path):
    ca, port, pem = trustme.CA(), free_port(), tmp_path / "redis.pem"
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)

    def ping(host="127.0.0.1", **server):
        server["stored_responses"] = f"rediss://{host}:{port}"
        address = responses_location(Config.from_dict({"server": server, "providers": {"ollama": {}}}))
        with closing(RedisConnection(address)) as connection, connection.opened() as client:
            return client.ping()

    def is_up():
        if process.poll() is not None:
            pytest.skip("this Redis has no TLS")
        with suppress(StoreError):
            return ping(ca_file=str(tmp_path / "ca.pem"))

    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no".split()
    command = [program("redis-server", "valkey-server"), *options, "--tls-cert-file", pem, "--tls-key-file", pem]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_up, "an answer over TLS")
            for settings in ({}, {"host": "localhost", "ca_file": str(tmp_path / "ca.pem")}):
                with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
                    ping(**settings)
        finally:
            process.kill()
