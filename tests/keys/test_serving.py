"""Keys, `env_file` and reloads under `sseproxy serve`."""

import signal

import pytest

from sseproxy import Config
from tests.support.client import ask, send
from tests.support.environment import made_up_key, wait_for
from tests.support.serve import run_sseproxy

TEAM = made_up_key("TEAM_KEY")
KEYS = 'keys.team = {key_env = "TEAM_KEY", admin = true}'


def test_two_instances_on_redis_follow_a_key(serve, provider, redis_server):
    tables = {
        "server": {"ledger": redis_server.address.url, "workers": 2},
        "providers": {"p": provider.table("openai")},
    }
    first, second = serve(tables), serve(tables)

    def statuses(key):
        return {ask(each.url, "openai", key=key).status for each in (first, second) for _ in range(6)}

    key = run_sseproxy("keys", "add", "laptop", folder=first.folder).stdout.strip()
    wait_for(lambda: (statuses(key), statuses("wrong")) == ({200}, {401}))
    run_sseproxy("keys", "revoke", "laptop", folder=second.folder)
    wait_for(lambda: statuses(key) == {401})


@pytest.mark.parametrize(("settings", "keyless"), [("", 401), ("server.no_auth = true", 200)])
def test_only_no_auth_lets_a_reload_turn_keys_off(site, settings, keyless, monkeypatch):
    monkeypatch.setattr("sseproxy.web.program.take_over", lambda log_format: None)
    site.configure(KEYS)
    gateway = site.gateway()
    site.configure(settings)
    for _ in range(2):
        gateway.app.reload(Config.from_file("sseproxy.toml"))
        assert [gateway.ask(key).status_code for key in (None, TEAM)] == [keyless] * 2


def test_a_stored_key_lets_serve_listen_beyond_loopback(site):
    site.configure('server.host = "0.0.0.0"')
    assert "is open to other machines" in site.run("validate").stderr
    site.keys("add laptop")
    assert site.run("validate").exit_code == 0


def test_a_reload_rotates_a_providers_key_and_a_failed_one_shows_until_the_next(serve, provider, tmp_path):
    env, config = tmp_path / ".env", tmp_path / "sseproxy.toml"
    env.write_text("OWN_KEY=first-0123456789\nTEAM_KEY=loses-to-the-process")
    config.write_text(f"""
        server = {{env_file = ".env", workers = 2}}
        providers.p = {{format = "openai", base_url = "{provider.url}/v1", api_key_env = "OWN_KEY"}}
        {KEYS}
    """)
    gateway = serve(arguments=("sseproxy", "serve", "--config", config, "--port", "0"), env={"TEAM_KEY": TEAM})

    def sent():
        assert {ask(gateway.url, "openai", key=TEAM).status for _ in range(6)} == {200}
        return {call.headers["authorization"] for call in provider.calls[-6:]}

    def shown(path, text):
        return {text in send(gateway.url + path, headers={"x-api-key": TEAM}).body for _ in range(6)}

    env.write_text("")
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: shown("/metrics", b"sseproxy_reload_failed 1") == {True})
    wait_for(lambda: shown("/", b"OWN_KEY is not set") == {True})
    assert sent() == {"Bearer first-0123456789"}
    env.write_text("OWN_KEY=second-0123456789")
    gateway.signal(signal.SIGHUP)
    wait_for(lambda: sent() == {"Bearer second-0123456789"})
    wait_for(lambda: shown("/metrics", b"sseproxy_reload_failed 0") == {True})
    assert "0123456789" not in gateway.log
