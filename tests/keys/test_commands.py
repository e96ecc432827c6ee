"""`sseproxy keys`, and what running gateways make of it."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.environment import made_up_key, wait_for
from tests.support.serve import run_sseproxy

TEAM = made_up_key("TEAM_KEY")


def test_two_gateways_follow_a_key_from_its_making_to_its_end(anywhere):
    gateways = [anywhere.gateway(), anywhere.gateway()]

    def all_come_to(*expected):
        for gateway in gateways:
            gateway.comes_to(*expected)

    all_come_to(200)
    key = anywhere.keys("add laptop --models fast")
    all_come_to(401)
    assert [each.ask(key, model).status_code for each in gateways for model in ("fast", "slow")] == [200, 403] * 2
    anywhere.keys("set laptop --models none")
    all_come_to(200, key, "slow")
    anywhere.keys("set laptop --tokens-per-day 1")
    all_come_to(429, key)
    anywhere.keys("revoke laptop")
    all_come_to(401, key)
    assert "revoked" in gateways[0].ask(key).text
    assert [each.ask().status_code for each in (*gateways, anywhere.gateway())] == [401] * 3


def test_a_new_key_works_at_once(site, monkeypatch):
    monkeypatch.setattr("sseproxy.storage.keys.directory.INTERVAL", 600)
    monkeypatch.setattr("sseproxy.storage.keys.directory.MIN_INTERVAL", 0)
    gateway = site.gateway()
    assert gateway.ask().status_code == 200
    for name in ("first", "second"):
        assert gateway.get("/v1/key", site.keys(f"add {name}")).json["name"] == name


def test_a_revoked_name_gets_a_new_key_and_the_old_one_stays_dead(anywhere):
    old = anywhere.keys("add ada@example.com --admin")
    anywhere.keys("revoke ada@example.com")
    new, gateway = anywhere.keys("add ada@example.com"), anywhere.gateway()
    assert [gateway.ask(key).status_code for key in (old, new)] == [401, 200]
    assert gateway.get("/metrics", new).status_code == 403


def test_only_a_hash_is_stored_in_a_private_file(site):
    key = site.keys("add laptop")
    assert site.gateway().ask(key).status_code == 200
    assert not any(key[-32:].encode() in path.read_bytes() for path in site.folder.iterdir())
    assert stat.S_IMODE((site.folder / "sseproxy.keys.db").stat().st_mode) == 0o600


def test_set_keeps_what_it_is_not_given_and_list_shows_all(anywhere):
    anywhere.configure('keys.team = {key_env = "UNSET_HERE", admin = true}')
    key = anywhere.keys("add laptop --models fast,slow --usd-per-day 0 --tokens-per-day 5 --expires 2999-01-31")
    anywhere.keys("set laptop --tokens-per-day none --requests-per-minute 60")
    laptop, team = json.loads(anywhere.keys("list --json"))
    assert laptop.pop("created") and laptop == {
        "name": "laptop",
        "state": "active",
        "revoked": None,
        "models": ["fast", "slow"],
        "requests_per_minute": 60,
        "tokens_per_day": None,
        "usd_per_day": 0,
        "usd_per_month": None,
        "expires": "2999-01-31T00:00:00Z",
        "admin": False,
        "team": None,
    }
    assert (team["name"], team["admin"]) == ("team", True)
    table = anywhere.keys("list")
    assert "requests_per_minute=60 usd_per_day=0" in table and "[keys]" in table and key not in table


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("add laptop", "exists"),
        ("add team", "keys.team is set in the configuration"),
        ("revoke team", "keys.team is set in the configuration"),
        ("add :revision", "Name a key with"),
        ("set nobody --admin", "no key named 'nobody'"),
        ("revoke nobody", "no key named 'nobody'"),
        ("set gone --admin", "is revoked"),
        ("set laptop", "Give a setting"),
        ("set laptop --tokens-per-day 0", "--tokens-per-day: expected a whole number >= 1"),
        ("set laptop --tokens-per-day 1,000", "--tokens-per-day: expected a whole number"),
        ("set laptop --usd-per-day nan", "--usd-per-day: expected a number"),
        ("set laptop --expires 01/02/2030", "--expires: write a day such as"),
        ("set laptop --models ,", "name a model"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(site, words, message):
    site.configure('keys.team.key_env = "TEAM_KEY"')
    for step in ("add laptop", "add gone", "revoke gone"):
        site.keys(step)
    before, done = site.keys("list --json"), site.run(f"keys {words}")
    assert done.exit_code != 0 and message in done.stderr and not done.stdout
    assert site.keys("list --json") == before


def test_a_pattern_that_matches_nothing_is_pointed_out(site):
    assert "'fsat' matches no model; did you mean fast?" in site.run("keys add laptop --models fsat").stderr
    assert "the stored key laptop: 'fsat'" in site.run("validate").stderr


def test_without_a_ledger_there_is_no_store(site):
    path = site.folder / "sseproxy.toml"
    path.write_text(path.read_text().replace('"sseproxy.db"', "false"))
    assert "server.ledger is false" in site.run("keys add laptop").stderr


def test_of_several_commands_that_add_one_name_one_wins(anywhere):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run_sseproxy("keys", "add", "same", folder=anywhere.folder), range(3)))
    [key] = [run.stdout.strip() for run in runs if run.stdout]
    assert anywhere.gateway().ask(key).status_code == 200


@pytest.mark.parametrize("expires", ["2020-01-31", "2020-01-31T01:00:00+01:00", '"2020-01-31"', "2020-01-31 00:00:00"])
def test_a_configured_key_expires(site, expires):
    site.configure(f'keys.team = {{key_env = "TEAM_KEY", expires = {expires}}}')
    response = site.gateway().ask(TEAM)
    assert response.status_code == 401 and "expired at 2020-01-31 00:00 UTC" in response.text


def test_a_stored_key_expires_on_every_route_and_can_be_renewed(site):
    key, gateway = site.keys("add laptop --admin --expires 2020-01-31"), site.gateway()
    assert {gateway.get(path, key).status_code for path in ("/", "/metrics", "/v1/models", "/v1/key")} == {401}
    site.keys("set laptop --expires 2999-01-31")
    gateway.comes_to(200, key)


def test_a_configured_name_hides_a_stored_one(site):
    stored = site.keys("add team")
    site.configure('keys.team = {key_env = "TEAM_KEY", admin = true}')
    assert [site.gateway().ask(key).status_code for key in (TEAM, stored)] == [200, 401]
    assert "hides the stored key" in site.run("validate").stderr


def test_a_caller_reads_its_own_limits_and_use_even_when_they_are_spent(anywhere):
    anywhere.configure('prices."p/*" = {input = 1e6, output = 1e6}')
    key, other = anywhere.keys("add laptop --usd-per-day 1"), anywhere.keys("add other")
    first, second = anywhere.gateway(), anywhere.gateway()
    tokens = first.ask(key).json["usage"]["total_tokens"]
    wait_for(lambda: second.get("/v1/key", key).json["used"]["tokens_today"])
    own = second.get("/v1/key", key).json
    assert (own["name"], own["usd_per_day"]) == ("laptop", 1)
    assert own["used"] == {"tokens_today": tokens, "usd_today": tokens, "usd_this_month": tokens}
    assert second.ask(key).status_code == 429
    assert second.get("/v1/key", other).json["used"]["tokens_today"] == 0


def test_without_keys_there_is_no_own_key(site):
    response = site.gateway().get("/v1/key")
    assert response.status_code == 404 and "keys add" in response.text


@pytest.mark.parametrize(
    ("allowed", "model", "refused"),
    [
        ("p/small", "p/models/small", False),
        ("p/models/small", "p/models/small", False),
        ("p/small", "p/models/large", True),
        ("p/m*", "p/models/large", True),
        ("fast", "models/fast", False),
        ("m*", "models/slow", True),
        ("models/*", "p/large", True),
    ],
)
def test_googles_spelling_of_a_model_has_the_same_permission(site, allowed, model, refused):
    key = site.keys(f"add laptop --models {allowed}")
    assert (site.gateway().ask(key, model).status_code == 403) == refused
