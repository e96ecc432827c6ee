"""Who may call: client keys, and without them Host, Origin and the caller's address."""

import json

import pytest
from werkzeug.test import Client

import sseproxy
from tests.support.environment import made_up_key
from tests.support.questions import FORMATS, key_headers, question, route
from tests.support.serve import run_sseproxy

TEAM, ADMIN = made_up_key("TEAM_KEY"), made_up_key("ADMIN_KEY")
KEYS = """
keys.team = {key_env = "TEAM_KEY", models = ["fast", "claude-*"]}
keys.admin = {key_env = "ADMIN_KEY", admin = true}
"""
PAGE = "https://page.invalid"


@pytest.fixture
def start(provider, tmp_path, monkeypatch):
    """`start(lines of TOML)` is a client of `create_app`, which calls from loopback unless told otherwise."""
    monkeypatch.setenv("TEAM_KEY", TEAM)
    monkeypatch.setenv("ADMIN_KEY", ADMIN)

    def start(settings=""):
        (tmp_path / "sseproxy.toml").write_text(f"""
            server.ledger = false
            providers.p = {{format = "openai", base_url = "{provider.url}/v1"}}
            models = {{fast = "p/small", slow = "p/large", "claude-*" = "p/*"}}
            {settings}
        """)
        return Client(sseproxy.create_app(tmp_path / "sseproxy.toml"))

    return start


def post(client, format="openai", model="fast", *, address="127.0.0.1", query=None, **headers):
    environ = {f"HTTP_{name.upper()}": value for name, value in headers.items()} | {"REMOTE_ADDR": address}
    body = json.dumps(question(format, model))
    return client.post(route(format, model), data=body, query_string=query, environ_overrides=environ, buffered=True)


def with_key(format, key):
    return {name.replace("-", "_"): value for name, value in key_headers(format, key).items()}


@pytest.mark.parametrize("format", FORMATS)
def test_a_client_key_is_needed_and_never_reaches_the_provider(start, provider, format):
    client = start(KEYS)
    for refused in ({}, with_key(format, TEAM[:-1]), with_key(format, TEAM + "x"), with_key(format, "é")):
        response = post(client, format, **refused)
        assert response.status_code == 401 and TEAM[:-1] not in response.text
    assert post(client, format, address="192.0.2.1", host="llm.invalid", **with_key(format, TEAM)).status_code == 200
    [call] = provider.calls
    assert TEAM not in f"{call.path}{call.headers}{call.body}"


def test_a_key_in_the_query_works_and_stays_out_of_the_log(start, provider, capsys):
    assert post(start(KEYS), "gemini", query={"key": TEAM}).status_code == 200
    log = capsys.readouterr().err
    assert "key=team" in log and TEAM not in log + provider.calls[0].path


@pytest.mark.parametrize("value", ["Basic é", "Basic !", "Bearer", "Bearer ==", "Digest a=b", " "])
def test_a_malformed_authorization_is_a_401(start, value):
    client = start(KEYS)
    assert post(client, authorization=value).status_code == 401
    assert client.get("/", environ_overrides={"HTTP_AUTHORIZATION": value}).status_code == 401


@pytest.mark.parametrize("path", ["/", "/metrics", "/v1/models", "/v1beta/models/fast", "/v1/messages", "/unknown"])
def test_every_way_in_but_healthz_needs_a_key(start, path):
    client = start(KEYS)
    assert (client.get(path).status_code, client.post(path, buffered=True).status_code) == (401, 401)
    assert client.get("/healthz").status_code == 200


def test_a_key_reaches_only_its_own_models(start, provider):
    client = start(KEYS)
    statuses = [
        post(client, model=name, x_api_key=TEAM).status_code for name in ("fast", "claude-x", "slow", "p/small")
    ]
    assert statuses == [200, 200, 403, 403] and len(provider.calls) == 2
    for key, listed in ((TEAM, ["fast"]), (ADMIN, ["fast", "slow"])):
        assert [each["id"] for each in client.get("/v1/models", headers={"x-api-key": key}).json["data"]] == listed


def test_a_browsers_saved_password_opens_the_admin_pages_but_cannot_spend(start):
    client = start(KEYS)
    assert [client.get("/metrics", auth=("any", key)).status_code for key in (ADMIN, TEAM)] == [200, 403]
    response = client.post(route("openai"), json=question("openai", "fast"), auth=("any", ADMIN), buffered=True)
    assert response.status_code == 401


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("127.0.0.1", "localhost:8787"),
        ("127.0.0.2", "127.0.0.1"),
        ("::1", "[::1]:8787"),
        ("::ffff:127.0.0.1", "LOCALHOST"),
    ],
)
def test_without_keys_this_machine_is_answered(start, address, host):
    assert post(start(), address=address, host=host).status_code == 200


@pytest.mark.parametrize(
    "caller",
    [
        {"address": "192.0.2.1"},
        {"host": "rebound.invalid:8787"},
        {"host": "127.0.0.1.rebound.invalid"},
        {"host": ""},
        {"x_forwarded_for": "127.0.0.1"},
        {"forwarded": "for=192.0.2.1"},
        {"x_real_ip": "192.0.2.1"},
    ],
    ids=str,
)
def test_without_keys_anyone_else_is_told_how_to_add_one_unless_no_auth_is_set(start, provider, caller):
    response = post(start(), **caller)
    assert response.status_code == 403 and "[keys.NAME]" in response.text and not provider.calls
    assert post(start("server.no_auth = true"), **caller).status_code == 200


def test_without_keys_a_rebound_name_cannot_read_the_pages(start):
    client = start()
    assert {client.get(path, headers={"host": "rebound.invalid"}).status_code for path in ("/", "/metrics")} == {403}


@pytest.mark.parametrize("settings", ["", "server.no_auth = true", 'server.cors_origins = ["https://other.invalid"]'])
@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost:3000"])
def test_a_web_page_cannot_spend_through_a_gateway_without_keys(start, provider, settings, origin):
    client = start(settings)
    for response in (post(client, origin=origin), client.options(route("openai"), headers={"origin": origin})):
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    assert not provider.calls


def test_cors_is_off_with_keys_too(start):
    assert "access-control-allow-origin" not in post(start(KEYS), origin=PAGE, x_api_key=TEAM).headers


@pytest.mark.parametrize("listed", [PAGE, "*"])
def test_a_listed_origin_passes_the_preflight_and_still_needs_a_key(start, listed):
    client = start(f'server.cors_origins = ["{listed}"]' + KEYS)
    preflight = client.options("/v1/messages", headers={"origin": PAGE, "access-control-request-headers": "x-api-key"})
    assert preflight.headers["access-control-allow-headers"] == "x-api-key"
    responses = [preflight, post(client, origin=PAGE), post(client, origin=PAGE, x_api_key=TEAM)]
    assert [each.status_code for each in responses] == [204, 401, 200]
    for each in responses:
        assert (each.headers["access-control-allow-origin"], each.headers["vary"]) == (PAGE, "Origin")
        assert "access-control-allow-credentials" not in each.headers


def test_a_listed_origin_may_call_a_gateway_without_keys(start):
    assert post(start(f'server.cors_origins = ["{PAGE}"]'), origin=PAGE).status_code == 200


def test_serve_does_not_listen_beyond_loopback_without_keys(provider, tmp_path):
    flags = ["--upstream", provider.url, "--format", "anthropic", "--host", "192.0.2.1"]  # an address that nobody has
    ended = run_sseproxy("serve", *flags, folder=tmp_path)
    assert ended.returncode == 1 and "[keys.NAME]" in ended.stderr
