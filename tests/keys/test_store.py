"""The store's format, and a store that is down, lost or foreign."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.environment import made_up_key, wait_for

HERE = Path(__file__).parent
TEAM = made_up_key("TEAM_KEY")
SAMPLES = {"laptop": "made-up-laptop-key", "gone": "made-up-revoked-key"}  # whose hashes the files hold


def assert_opens_version_1(site):
    gone, laptop = json.loads(site.keys("list --json"))
    assert (gone["state"], gone["revoked"]) == ("revoked", "2026-12-02T00:00:00Z")
    assert laptop == {
        "name": "laptop",
        "state": "active",
        "created": "2026-12-01T00:00:00Z",
        "revoked": None,
        "models": ["fast"],
        "requests_per_minute": 60,
        "tokens_per_day": 100000,
        "usd_per_day": 2.5,
        "usd_per_month": 40,
        "expires": "2999-01-31T00:00:00Z",
        "admin": True,
        "team": None,
    }
    gateway = site.gateway()
    assert [gateway.ask(key).status_code for key in SAMPLES.values()] == [200, 401]
    gateway.comes_to(200, site.keys("add new"))
    assert len(json.loads(site.keys("list --json"))) == 3


def test_a_file_of_version_1_opens(site):
    shutil.copy(HERE / "keys-version-1.db", site.folder / "sseproxy.keys.db")
    assert_opens_version_1(site)


def test_a_redis_hash_of_version_1_opens(on_redis, redis_server):
    redis_server.client().hset("sseproxy:client-keys", mapping=json.loads((HERE / "keys-version-1.json").read_text()))
    assert_opens_version_1(on_redis)


def test_a_store_of_version_2_opens(anywhere, request):
    if anywhere.ledger.startswith("redis:"):
        fields = json.loads((HERE / "keys-version-2.json").read_text())
        request.getfixturevalue("redis_server").client().hset("sseproxy:client-keys", mapping=fields)
    else:
        shutil.copy(HERE / "keys-version-2.db", anywhere.folder / "sseproxy.keys.db")
    gateway = anywhere.gateway()
    statuses = {"laptop": 200, "revoked": 401, "new": 200, "overlapping": 200, "ended": 401}
    assert {name: gateway.ask(f"made-up-{name}-key").status_code for name in statuses} == statuses
    member = gateway.get("/admin/keys/member", SAMPLES["laptop"]).json
    assert (member["team"], member["last_change"]) == ("search", {"at": "2026-12-03T00:00:00Z", "by": "user:ada"})
    [team] = gateway.get("/admin/teams", SAMPLES["laptop"]).json
    assert (team["name"], team["usd_per_month"], team["requests_per_minute"]) == ("search", 100, 600)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 3", "upgrade sseproxy"),
        ("PRAGMA application_id = 1", "is not a file of sseproxy's keys"),
        ("UPDATE keys SET json = '{'", "sseproxy.keys.db"),
    ],
)
def test_a_file_that_cannot_be_understood_lets_nobody_in_and_is_left_alone(site, statement, message):
    key, path = site.keys("add laptop"), site.folder / "sseproxy.keys.db"
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)
    before = path.read_bytes()
    assert message in site.run("keys revoke laptop").stderr and path.read_bytes() == before
    assert [site.gateway().ask(each).status_code for each in (key, None)] == [503, 503]


def test_a_newer_format_in_redis_is_refused(on_redis, redis_server):
    redis_server.client().hset("sseproxy:client-keys", ":version", 3)
    assert "upgrade sseproxy" in on_redis.run("keys add laptop").stderr


def test_while_redis_is_down_the_keys_last_read_hold_and_nobody_else_gets_in(on_redis, redis_server, caplog):
    kept, gone, gateway = on_redis.keys("add kept"), on_redis.keys("add gone"), on_redis.gateway()
    on_redis.keys("revoke gone")
    gateway.comes_to(401, gone)
    redis_server.stop()
    wait_for(lambda: "Stored keys cannot be read" in caplog.text)
    assert [gateway.ask(key).status_code for key in (kept, gone, "unknown", None)] == [200, 401, 401, 401]
    assert on_redis.ledger in on_redis.run("keys add later").stderr
    redis_server.start()
    gateway.comes_to(200, on_redis.keys("add later"))
    assert caplog.text.count("Stored keys cannot be read") == 1


def test_a_gateway_that_starts_while_redis_is_down_takes_only_configured_keys(on_redis, redis_server):
    stored = on_redis.keys("add laptop")
    redis_server.stop()
    without = on_redis.gateway()
    assert [without.ask(key).status_code for key in (stored, None)] == [503, 503]
    assert without.get("/healthz").status_code == 200
    on_redis.configure('keys.team.key_env = "TEAM_KEY"')
    assert [on_redis.gateway().ask(key).status_code for key in (TEAM, stored)] == [200, 503]
    redis_server.start()
    without.comes_to(200, stored)


def test_with_no_auth_a_store_that_was_never_read_stops_nobody(on_redis, redis_server):
    redis_server.stop()
    on_redis.configure("server.no_auth = true")
    assert on_redis.gateway().ask().status_code == 200


def test_a_deleted_store_does_not_open_the_gateway(site, caplog):
    key, gateway = site.keys("add laptop"), site.gateway()
    assert gateway.ask(key).status_code == 200
    (site.folder / "sseproxy.keys.db").unlink()
    wait_for(lambda: "has lost its keys" in caplog.text)
    assert [gateway.ask(each).status_code for each in (key, None)] == [200, 401]


def test_a_gateway_makes_no_store_and_its_thread_ends_with_it(site):
    before, gateway = set(threading.enumerate()), site.gateway()
    assert gateway.ask().status_code == 200
    [thread] = [each for each in set(threading.enumerate()) - before if each.name == "sseproxy-keys"]
    gateway.app.close()
    assert not thread.is_alive() and not (site.folder / "sseproxy.keys.db").exists()


@pytest.mark.parametrize("settings", ["", "server.no_auth = true"])
def test_a_store_that_was_emptied_opens_no_later_gateway(anywhere, request, settings, caplog):
    anywhere.configure(settings)
    lost = anywhere.keys("add laptop")
    if anywhere.ledger.startswith("redis:"):
        request.getfixturevalue("redis_server").client().flushall()
    else:
        (anywhere.folder / "sseproxy.keys.db").unlink()
    gateway = anywhere.gateway()
    assert [gateway.ask(None).status_code, gateway.ask(lost).status_code, gateway.get("/requests").status_code] == [
        503
    ] * 3
    [marker] = anywhere.folder.glob("*.keys.needed")
    assert marker.name in caplog.text
    marker.unlink()
    assert anywhere.gateway().ask().status_code == 200
    gateway.comes_to(200, anywhere.keys("add new"))
    assert gateway.ask().status_code == 401


def test_a_gateway_remembers_keys_that_were_made_on_another_machine(on_redis, redis_server):
    redis_server.client().hset("sseproxy:client-keys", mapping=json.loads((HERE / "keys-version-1.json").read_text()))
    assert on_redis.gateway().ask().status_code == 401
    redis_server.client().flushall()
    assert on_redis.gateway().ask().status_code == 503
