"""The admin API, teams, rotation, and who may change them."""

import json
import re
from contextlib import closing

import flask
import pytest
from werkzeug.test import Client

import sseproxy
from sseproxy.flask import SSEProxy
from tests.support.environment import made_up_key, wait_for
from tests.support.questions import question, route

ROOT = made_up_key("TEAM_KEY")
BEARER = {"authorization": f"Bearer {ROOT}"}
SETTINGS = """
keys.root = {key_env = "TEAM_KEY", admin = true}
teams.fixed = {}
prices."p/*" = {input = 1e6, output = 1e6}
"""
OWN_PAGE = {"origin": "http://localhost"}


def admin(gateway, method, path, body=None, status=None):
    response = Client(gateway.app).open(f"/admin{path}", method=method, json=body, headers=BEARER)
    assert response.status_code in ((status,) if status else (200, 201)), response.text
    return response.json


@pytest.fixture
def gateway(site):
    site.configure(SETTINGS)
    return site.gateway()


def test_two_instances_follow_a_key_and_its_team_through_the_api(anywhere, caplog):
    anywhere.configure(SETTINGS)
    one, other = anywhere.gateway(), anywhere.gateway()
    admin(one, "PUT", "/teams/search", {"usd_per_month": 1000})
    old = admin(other, "POST", "/keys", {"name": "laptop", "team": "search", "models": ["fast"]}, 201)["key"]
    one.comes_to(200, old)
    new = admin(one, "POST", "/keys/laptop/rotate", {"overlap": 600})["key"]
    other.comes_to(200, new)
    assert [other.ask(old).status_code, other.ask(new, "slow").status_code] == [200, 403]

    shown = admin(other, "GET", "/keys/laptop")
    assert (shown["team"], shown["last_change"]["by"], bool(shown["overlap_ends"])) == ("search", "root", True)
    assert [each["name"] for each in admin(one, "GET", "/keys")] == ["laptop", "root"]
    assert not re.search("ssep-|[0-9a-f]{64}", json.dumps(admin(one, "GET", "/keys")) + caplog.text)
    wait_for(lambda: admin(one, "GET", "/teams/search")["used"] == admin(other, "GET", "/keys/laptop")["used"])
    assert other.get("/v1/key", new).json["team_limits"]["usd_per_month"] == 1000

    admin(one, "PUT", "/teams/search", {"usd_per_day": 1})
    assert admin(other, "GET", "/teams/search")["usd_per_month"] is None
    other.comes_to(429, new)
    assert admin(other, "PATCH", "/keys/laptop", {"team": None})["models"] == ["fast"]
    admin(one, "DELETE", "/teams/search")
    one.comes_to(200, new)
    assert [each["name"] for each in admin(other, "GET", "/teams")] == ["fixed"]
    assert admin(one, "DELETE", "/keys/laptop")["state"] == "revoked"
    assert [one.ask(key).status_code for key in (old, new)] == [401, 401]
    other.comes_to(401, new)
    assert [line for line in caplog.messages if line.startswith("root ")] == [
        "root set the team search: usd_per_month=1000",
        'root added the key laptop: team="search" models=["fast"]',
        "root rotated the key laptop: overlap=600",
        "root set the team search: usd_per_day=1",
        "root changed the key laptop: team=null",
        "root deleted the team search",
        "root revoked the key laptop",
    ]


def test_a_rotation_ends_every_earlier_secret_within_its_overlap(site, gateway):
    secrets = [site.keys("add laptop --tokens-per-day 100000")]
    secrets += [site.keys("rotate laptop --overlap 600") for _ in range(2)]
    gateway.comes_to(200, secrets[-1])
    assert [gateway.ask(each).status_code for each in secrets] == [200] * 3
    secrets.append(site.keys("rotate laptop"))
    gateway.comes_to(200, secrets[-1])
    assert [gateway.ask(each).status_code for each in secrets] == [401, 401, 401, 200]
    assert admin(gateway, "GET", "/requests?ending=failed&key_name=laptop")[0]["status"] == 401
    own = gateway.get("/v1/key", secrets[-1]).json
    assert (own["tokens_per_day"], own["expires"]) == (100000, None)


def test_an_overlap_ends_by_itself(site, gateway):
    old = site.keys("add laptop")
    new = site.keys("rotate laptop --overlap 0.3")
    gateway.comes_to(200, new)
    gateway.comes_to(401, old)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("POST", "/keys", {}, 400, "Name a key"),
        ("POST", "/keys", {"name": ["a"]}, 400, "Name a key"),
        ("POST", "/keys", ["a"], 400, "JSON object"),
        ("POST", "/keys", {"name": "a" * 70000}, 413, ""),
        ("POST", "/keys", {"name": "laptop"}, 409, "exists"),
        ("POST", "/keys", {"name": "a", "usd_per_dya": 1}, 400, "did you mean usd_per_day?"),
        ("POST", "/keys", {"name": "a", "key_env": "HOME"}, 400, "key_env: unknown"),
        ("POST", "/keys", {"name": "a", "team": "serach"}, 400, "no team named 'serach'"),
        ("PATCH", "/keys/laptop", {"admin": "no"}, 400, "admin: expected true or false"),
        ("PATCH", "/keys/laptop", {"expires": 5}, 400, "expires: write a day"),
        ("PATCH", "/keys/root", {"admin": False}, 409, "configuration"),
        ("POST", "/keys/laptop/rotate", {"overlap": -1}, 400, "overlap: expected"),
        ("POST", "/keys/laptop/rotate", {"overlap": "5"}, 400, "overlap: expected"),
        ("POST", "/keys/laptop/rotate", {"overlay": 5}, 400, "only `overlap`"),
        ("POST", "/keys/nobody/rotate", None, 404, "no key named"),
        ("GET", "/keys/nobody", None, 404, "no key named"),
        ("PUT", "/teams/search", {"models": []}, 400, "models: unknown"),
        ("PUT", "/teams/search", {"usd_per_day": -1}, 400, "usd_per_day: expected"),
        ("PUT", "/teams/:a", {}, 400, "Name a team"),
        ("PUT", "/teams/fixed", {}, 409, "configuration"),
        ("DELETE", "/teams/search", None, 409, "still has keys, such as laptop"),
        ("DELETE", "/teams/nobody", None, 404, "no team named"),
        ("GET", "/usage?by=colour", None, 400, "'colour' is not one of"),
        ("GET", "/usage?since=2030-02-01&until=2030-01-01", None, 400, "later than"),
        ("GET", "/requests?until=soon", None, 400, "until: write"),
        ("GET", "/requests?open=yes", None, 400, "true or false"),
        ("GET", "/requests/nothing", None, 404, "No request"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(site, gateway, method, path, body, status, message):
    site.run("teams set search")
    site.keys("add laptop --team search")
    before = admin(gateway, "GET", "/keys"), admin(gateway, "GET", "/teams")
    assert message in admin(gateway, method, path, body, status)["error"]["message"]
    assert (admin(gateway, "GET", "/keys"), admin(gateway, "GET", "/teams")) == before


def test_usage_and_requests_are_what_the_commands_give(site, gateway):
    request_id = gateway.ask(site.keys("add laptop --team fixed")).headers["x-sseproxy-request-id"]
    usage = admin(gateway, "GET", "/usage?by=team&by=key")
    assert usage[0]["team"] == "fixed" and usage == json.loads(site.run("usage --by team --by key --json").stdout)
    [shown] = json.loads(site.run(f"show {request_id} --json").stdout)
    assert admin(gateway, "GET", f"/requests/{request_id}") == shown | {"open": False}


def test_the_teams_command_keeps_what_it_is_not_given(site, caplog):
    for words in "set a --usd-per-day 5 --tokens-per-day 9", "set a --tokens-per-day none", "set b", "delete b":
        assert site.run(f"teams {words}").exit_code == 0
    assert site.run("teams list").stdout.split() == ["name", "limits", "a", "usd_per_day=5.0"]
    assert "(command line) deleted the team b" in caplog.text
    assert site.gateway().ask().status_code == 200  # a team alone makes no key needed


def test_a_team_that_is_not_defined_lifts_no_budget(site):
    site.configure('keys.root = {key_env = "TEAM_KEY", admin = true, team = "serach"}')
    gateway = site.gateway()
    assert (refused := gateway.ask(ROOT)).status_code == 403 and "'serach' is not defined" in refused.text
    assert "its team 'serach' is not defined" in site.run("validate").stderr
    admin(gateway, "PUT", "/teams/serach")
    assert gateway.ask(ROOT).status_code == 200


def with_users(site, identify):
    return closing(sseproxy.Gateway(sseproxy.Config.from_file(site.folder / "sseproxy.toml"), identify=identify))


def test_users_share_their_teams_rate(site):
    site.run("teams set search --requests-per-minute 2")
    with with_users(site, lambda request: sseproxy.User(request.args["name"], team="search")) as app:
        asked = [Client(app).post(f"{route('openai')}?name={n}", json=question("openai", "fast")) for n in "abc"]
        assert [(each.get_data(), each.status_code)[1] for each in asked] == [200, 200, 429]


@pytest.mark.parametrize("settings", ["", "server.no_auth = true"])
def test_without_an_admin_key_nothing_can_be_changed_even_on_loopback(site, settings):
    site.configure(settings)
    client = Client(site.gateway().app)
    refused = [client.get("/admin/keys"), client.post("/admin/keys", json={"name": "a"})]
    refused.append(client.post("/keys", data={"name": "a"}, headers=OWN_PAGE))
    assert [each.status_code for each in refused] == [403] * 3 and "--admin" in refused[0].text
    assert "Add a key" not in client.get("/keys").text and site.keys("list --json") == "[]"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/admin/keys", {}, 403),
        ("/admin/keys?key=wrong", OWN_PAGE, 403),
        ("/admin/keys", {"x-api-key": ROOT}, 201),
        ("/keys", {}, 403),
        ("/keys", {"origin": "null"}, 403),
        ("/keys", {"origin": "http://other.invalid"}, 403),
        ("/keys", OWN_PAGE | {"sec-fetch-site": "same-site"}, 403),
        ("/keys", OWN_PAGE, 200),
        ("/keys", {"origin": "https://proxy.invalid", "sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_a_saved_login_changes_keys_only_through_the_pages_own_form(site, gateway, path, headers, status):
    client, body = Client(gateway.app), {"json" if "admin" in path else "data": {"name": "new"}}
    assert client.get("/admin/keys", auth=("any", ROOT)).status_code == 200
    assert client.post(path, headers=headers, auth=("any", ROOT), **body).status_code == status
    assert ("new" in site.keys("list")) == (status != 403)


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/admin/keys", {"cookie": "session=1"}, 403),
        ("/admin/keys", {"origin": "http://listed.invalid"}, 403),
        ("/admin/keys", {"origin": "http://listed.invalid", "authorization": "Bearer own"}, 403),
        ("/admin/keys", {"cookie": "session=1", "authorization": "Bearer own"}, 201),
        ("/admin/keys", {"x-token": "own"}, 201),
        ("/keys", {"cookie": "session=1", "origin": "http://listed.invalid"}, 403),
        ("/keys", {"cookie": "session=1"} | OWN_PAGE, 200),
    ],
)
def test_nor_can_a_users_cookie_be_borrowed(site, caplog, path, headers, status):
    site.configure('server.cors_origins = ["http://listed.invalid"]')
    with with_users(site, lambda request: sseproxy.User("ada", admin=True)) as app:
        body = {"json" if "admin" in path else "data": {"name": "new"}}
        assert Client(app, use_cookies=False).post(path, headers=headers, **body).status_code == status
    assert ("user:ada added the key new" in caplog.text) == (status != 403)


def test_a_form_stores_only_what_was_changed_on_it(site, gateway):
    site.keys("add laptop --usd-per-day 5 --tokens-per-day 7 --admin")
    client = Client(gateway.app)
    page = client.get("/keys/laptop", headers=BEARER).text
    hidden = dict(re.findall(r'name="(was_\w+)" value="(.*?)"', page))
    form = hidden | {name.removeprefix("was_"): text for name, text in hidden.items()} | {"do": "change"}
    site.keys("set laptop --usd-per-day 9")

    def send(**fields):
        return client.post("/keys/laptop", data=form | fields, headers=BEARER | OWN_PAGE)

    assert "tokens_per_day: expected a whole number" in (refused := send(tokens_per_day="<many>")).text
    assert refused.status_code == 400 and 'value="&lt;many&gt;"' in refused.text
    assert send(tokens_per_day="", admin="", models="fast, slow").status_code == 303
    shown = admin(gateway, "GET", "/keys/laptop")
    assert [shown[name] for name in ("usd_per_day", "tokens_per_day", "admin")] == [9, None, False]
    assert shown["models"] == ["fast", "slow"]


def test_a_flask_app_serves_the_api_and_the_forms_in_its_admin_blueprint(site):
    app = flask.Flask(__name__, instance_path=str(site.folder))
    app.config["SSEPROXY"] = str(site.folder / "sseproxy.toml")
    llm = SSEProxy(app)
    llm.identify(lambda request: sseproxy.User("ada", admin=True))
    app.before_request(lambda: flask.request.form.get("token"))  # as a CSRF check does
    app.register_blueprint(llm.admin, url_prefix="/llm")
    with closing(app.extensions["sseproxy"]):
        client = app.test_client()
        assert client.put("/llm/admin/teams/search", json={}).status_code == 200
        sent = {"headers": OWN_PAGE, "content_type": "multipart/form-data"}
        assert "ssep-" in client.post("/llm/keys", data={"name": "a", "team": "search"}, **sent).text
        assert client.post("/llm/keys/a", data={"do": "revoke"}, **sent).location == "/llm/keys/a"


def test_the_variable_may_hold_the_configuration_itself(site, monkeypatch):
    path = site.folder / "sseproxy.toml"
    monkeypatch.setenv("SSEPROXY_CONFIG", text := path.read_text() + "# a long remark\n" * 500)
    path.unlink()
    key = site.keys("add laptop")
    with closing(sseproxy.create_app()) as app:
        body, headers = question("openai", "fast"), {"x-api-key": key}
        assert Client(app).post(route("openai"), json=body, headers=headers, buffered=True).status_code == 200
    assert "laptop" in site.run("usage --by key").stdout
    assert site.run("validate").stdout == "$SSEPROXY_CONFIG is valid.\n"
    for broken in text + "=", text + "server.prot = 1":
        monkeypatch.setenv("SSEPROXY_CONFIG", broken)
        with pytest.raises(sseproxy.ConfigError) as raised:
            sseproxy.create_app()
        errors = [site.run(words).stderr for words in ("serve", "validate", "keys list", "usage", "show a")]
        assert all("$SSEPROXY_CONFIG: " in each and "remark" not in each for each in (str(raised.value), *errors))
