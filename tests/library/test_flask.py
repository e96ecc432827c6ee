"""The Flask extension."""

import json
import socket

import flask
import httpx2
import pytest

from sseproxy import ConfigError, User
from sseproxy.flask import SSEProxy
from sseproxy.web.access import Who
from sseproxy.web.routes import ROUTES
from sseproxy.web.threaded import serving
from tests.library.conftest import body
from tests.support.environment import PATIENCE, wait_for
from tests.support.serve import run_python

CHAT = "/llm/v1/chat/completions"
ADA, ROOT = {"x-user": "ada"}, {"x-user": "root"}
FAR_AWAY = {"REMOTE_ADDR": "192.0.2.1"}


def by_header(request):
    name = request.headers.get("x-user")
    return User(name, admin=name == "root") if name else None


@pytest.fixture
def llm():
    return SSEProxy()


@pytest.fixture
def create(llm, fake, tmp_path):
    apps = []

    def create_app(config=None, name="chat", admin_at=None):
        app = flask.Flask(name, instance_path=str(tmp_path / name), root_path=str(tmp_path))
        app.config["SSEPROXY"] = config or fake.config()
        llm.init_app(app)
        app.register_blueprint(llm.api, url_prefix="/llm")
        if admin_at:
            app.register_blueprint(llm.admin, url_prefix=admin_at)
        app.add_url_rule("/ask", "ask", lambda: llm.call(body(stream=True)).response(), methods=["GET", "POST"])
        apps.append(app)
        return app

    yield create_app
    for app in apps:
        app.extensions["sseproxy"].close()


def status(app, path, headers=None, **options):
    method = options.pop("method", "POST" if path == CHAT else "GET")
    sent = body() if method == "POST" else None
    return app.test_client().open(path, method=method, json=sent, headers=headers, buffered=True, **options).status_code


def test_each_app_has_its_own_gateway_stores_and_context(llm, create, fake, tmp_path):
    seen = []
    llm.identify(by_header)
    llm.on_request(lambda incoming: seen.append(flask.g.get("plan")))
    first, second = create(name="first"), create(name="second")
    llm.on_answer(lambda answer: seen.append((flask.current_app.name, answer.text, flask.g.get("plan"))))  # late
    first.before_request(lambda: setattr(flask.g, "plan", "gold"))
    fake.says("a").says("b")
    assert [status(first, CHAT, ADA), status(second, "/ask", ADA)] == [200, 200]
    assert seen == ["gold", ("first", "a", None), None, ("second", "b", None)]
    for app in (first, second):
        app.extensions["sseproxy"].close()
        assert (tmp_path / app.name / "sseproxy.db").exists()


def test_whose_call_it_is(llm, create, fake, records):
    llm.identify(by_header)
    llm.on_complete(records.append)
    app = create()
    fake.says("a").says("b").says("c").says("d")
    assert status(app, "/ask") == 401  # and never the program's own
    assert status(app, "/ask", ADA | {"origin": "https://other.example"}, method="POST") == 403
    assert status(app, "/ask", ADA) == 200
    with app.app_context():
        llm.call(body())
    with app.test_request_context(headers=ADA):
        llm.call(body(), user=User("bob"))
        httpx2.Client(transport=llm.transport()).post("http://gateway/v1/chat/completions", json=body())
    assert [record.key for record in records] == [None, "user:ada", "user:ada", "(program)", "user:bob", "user:ada"]


def test_without_identify_a_view_may_call_but_a_blueprint_is_not_open(create, fake):
    app = create(admin_at="/ops")
    fake.says("a").says("b")
    assert status(app, "/ask", environ_base=FAR_AWAY) == 200
    assert [status(app, CHAT), status(app, CHAT, environ_base=FAR_AWAY), status(app, "/ops/")] == [200, 403, 403]


@pytest.mark.parametrize("admin_at", ["/ops", "/llm"])
def test_each_route_is_in_its_blueprint(llm, create, admin_at):
    llm.identify(by_header)
    app = create(admin_at=admin_at)
    urls = app.url_map.bind("")
    for rule in ROUTES.iter_rules():
        is_admins, method = rule.endpoint.who is Who.ADMIN, min(rule.methods)
        endpoint, _ = urls.match((admin_at if is_admins else "/llm") + rule.rule, method)
        assert endpoint == ("sseproxy_admin.view" if is_admins else "sseproxy.view")
    assert [status(app, f"{admin_at}/requests", who) for who in (ROOT, ADA, None)] == [200, 403, 401]
    assert f'href="{admin_at}/requests' in app.test_client().get(f"{admin_at}/", headers=ROOT).text


def test_the_api_blueprint_has_no_admin_route_in_any_spelling(llm, create):
    llm.identify(by_header)
    app = create()
    for path in ("/requests", "/metrics/", "/openai/metrics", "/openai/deployments/x/../../metrics", "/%2Fmetrics"):
        assert status(app, f"/llm{path}", ROOT, follow_redirects=True) == 404
    assert [status(app, "/llm/healthz"), status(app, "/llm/models", ADA)] == [200, 200]


def test_before_request_and_preflights(llm, create, fake):
    llm.identify(by_header)
    llm.api.before_request(lambda: flask.abort(418) if "x-banned" in flask.request.headers else None)
    app = create(fake.config(server={"cors_origins": ["https://app.example"]}))
    assert status(app, CHAT, ADA | {"x-banned": "yes"}) == 418
    preflight = app.test_client().options(CHAT, headers={"origin": "https://app.example"})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (204, "https://app.example")


def test_a_browser_that_leaves_a_silent_answer_stops_the_provider(llm, create, fake, records):
    llm.on_complete(records.append)
    fake.says("Hel", 2 * PATIENCE, "lo")
    with serving(create(fake.config(server={"keepalive": 1000}))) as port:
        with socket.create_connection(("127.0.0.1", port)) as browser:
            browser.sendall(b"GET /ask HTTP/1.1\r\nHost: localhost\r\n\r\n")
            browser.recv(1)
        wait_for(lambda: fake.hang_ups and records)
    assert records[0].ending == "abandoned"


def test_the_commands_use_the_apps_configuration(llm, create, fake, monkeypatch):
    monkeypatch.setenv("SSEPROXY_CONFIG", "another.toml")
    llm.identify(by_header)
    app = create({"providers": {"fake": fake.table()}})

    def run(*arguments):
        result = app.test_cli_runner().invoke(args=["sseproxy", *arguments])
        assert result.exit_code == 0, result.output
        return result.stdout

    key = run("keys", "add", "job").strip()
    fake.says("a")
    assert status(app, CHAT, {"x-api-key": key}) == 200
    app.extensions["sseproxy"].close()
    assert [row["key"] for row in json.loads(run("usage", "--by", "key", "--json"))] == ["job"]
    assert "valid" in run("validate") and "  serve" not in run("--help")


def test_a_file_is_found_beside_the_app_and_its_ledger_is_respected(create, tmp_path):
    (tmp_path / "llm.toml").write_text("[server]\nledger = false\n[providers.ollama]\n")
    assert not (tmp_path / create("llm.toml").name).exists()


def test_mistakes_are_named(llm, create):
    with pytest.raises(ConfigError, match="SSEPROXY"):
        llm.init_app(flask.Flask("bare"))
    with pytest.raises(RuntimeError, match="already"):
        llm.init_app(create())
    with flask.Flask("other").app_context(), pytest.raises(RuntimeError, match="init_app"):
        llm.call(body())


@pytest.mark.parametrize(("package", "code"), [("flask", "import sseproxy.flask"), ("httpx2", "gateway.transport()")])
def test_the_extras_are_optional(package, code, tmp_path):
    script = f"""
import sys; sys.modules["flask"] = sys.modules["httpx2"] = None
import sseproxy, sseproxy.testing
fake = sseproxy.testing.FakeProvider().says("Hi")
gateway = sseproxy.Gateway(fake.config())
print(gateway.call({body()}).text)
{code}
"""
    run = run_python("-c", script, folder=tmp_path)
    assert run.stdout == "Hi\n" and run.stderr.endswith(f"pip install {package}\n")
