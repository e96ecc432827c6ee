"""Teams, the admin API and the pages, with real requests whose answers are flawed, kept or cached."""

import csv
import re
from contextlib import closing

import flask
import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

import sseproxy
from sseproxy.flask import SSEProxy
from tests.ops.pages import text_of
from tests.support import answers
from tests.support.provider import answering
from tests.support.questions import question, route

NAMED = {"idempotency-key": "first"}
MARKUP = "=<img src=x>"


def identify(request):
    name = request.headers.get("x-name")
    return sseproxy.User(name, team="search") if name else sseproxy.User("root", admin=True)


class Program:
    """Its users are in one team, and each answer costs $1."""

    def __init__(self, app, prefix):
        self.client, self.prefix = Client(app), prefix

    def ask(self, name, model="fast", headers=None):
        sent = {"json": question("openai", model), "headers": {"x-name": name} | (headers or {})}
        return self.client.post(self.prefix + route("openai"), buffered=True, **sent)

    def open(self, path, method="GET", **options):
        response = self.client.open(self.prefix + path, method=method, **options)
        assert response.status_code in (200, 201), response.text
        return response

    def set_budget(self, usd):
        self.open("/admin/teams/search", "PUT", json={"usd_per_day": usd})

    def rows(self):
        return self.open("/admin/requests").json[::-1]


@pytest.fixture(params=["mounted", "flask"])
def program(request, site, provider):
    tables = {
        "server": {"ledger": str(site.folder / "sseproxy.db"), "stored_responses": str(site.folder / "responses.db")},
        "providers": {"p": provider.table("openai")},
        "models": {"fast": "p/small", "cached": {"targets": "p/small", "cache": 60}},
        "prices": {"p/*": {"input": 0, "output": 0, "per_request": 1}},
        "keys": {"ci/main": {"key_env": "TEAM_KEY"}},
    }
    if request.param == "mounted":
        gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), identify=identify)
        app = DispatcherMiddleware(NotFound(), {"/llm": gateway})
    else:
        app = flask.Flask(__name__, instance_path=str(site.folder))
        app.config["SSEPROXY"] = tables
        llm = SSEProxy(app)
        llm.identify(identify)
        app.register_blueprint(llm.api, url_prefix="/llm")
        app.register_blueprint(llm.admin, url_prefix="/llm")
        gateway = app.extensions["sseproxy"]
    with closing(gateway):
        made = Program(app, "/llm")
        made.set_budget(100)
        yield made


def test_a_flawed_answer_that_was_asked_for_again_and_rejoined_has_one_story(program, provider, site):
    provider.script("small", answering(answers.Answer()), answering(answers.TEXT))
    assert program.ask("ada", headers=NAMED).json == program.ask("ada", headers=NAMED).json
    rows = sorted(program.rows(), key=lambda row: row["started_at"])
    assert [row["operation"] for row in rows] == ["generate", "rejoin"]
    for row in rows:
        story = text_of(program.open(f"/requests/{row['id']}").text, "answer")
        assert re.search(r"cost \$2.00 in all.* user:ada began it at p/small .*\$2.00 .* user:ada rejoined", story)
        shown = site.run(f"show {row['id']}").stdout
        assert "user:ada rejoined: clean" in shown and "it cost $2.00, and budgets were charged $2.00" in shown
    assert "Flaw empty" in text_of(program.open(f"/requests/{rows[0]['id']}").text, "attempts")
    assert [row["id"] for row in program.open("/admin/requests?flaw=empty").json] == [rows[0]["id"]]


def test_a_team_pays_once_for_an_answer_that_is_cached_or_rejoined(program, provider):
    program.set_budget(2)
    assert [program.ask("ada", "cached").headers["x-sseproxy-cache"] for _ in range(2)] == ["miss", "hit"]
    assert program.ask("bob", headers=NAMED).status_code == 200
    refused = program.ask("eve", headers=NAMED)
    assert refused.status_code == 429 and "team 'search' has reached its limit" in refused.text
    assert program.ask("bob", headers=NAMED).status_code == 200
    [usage] = program.open("/admin/usage?by=team").json
    assert (usage["team"], usage["requests"], usage["usd"], len(provider.calls)) == ("search", 5, 2, 2)
    assert program.open("/admin/teams/search").json["used"]["usd_today"] == 2
    program.set_budget(3)
    assert program.ask("eve").status_code == 200


def test_links_keep_the_prefix_and_a_users_name_stays_text(program):
    program.ask(MARKUP)
    [row] = program.rows()
    for path in "/", "/keys", "/keys/ci/main", "/requests", f"/requests/{row['id']}", "/spend", "/spend?by=user":
        page = program.open(path).text
        assert "<img" not in page
        addresses = re.findall(r'(?:href|action)="(/.*?)"', page)
        assert addresses and all(each.startswith("/llm/") for each in addresses)
    _, line = csv.reader(program.open("/spend.csv?by=user").text.splitlines())
    assert line[0] == f"'{MARKUP}"


def test_a_name_or_id_may_hold_a_slash(program):
    program.ask("ada", headers={"x-request-id": "ticket/7"})
    assert program.open("/admin/keys/ci%2Fmain").json["name"] == "ci/main"
    assert program.open("/admin/requests/ticket%2F7").json["caller_request_id"] == "ticket/7"


@pytest.mark.parametrize("login", [{"cookie": "session=1"}, {"authorization": "Basic YTpi"}], ids=["cookie", "basic"])
def test_a_browsers_login_makes_no_change_through_the_api(program, login):
    program.open("/admin/keys", "POST", json={"name": "laptop"})
    before = [program.open(path).json for path in ("/admin/keys", "/admin/teams")]
    client = Client(program.client.application, use_cookies=False)
    changes = ["POST /keys", "PATCH /keys/laptop", "POST /keys/laptop/rotate", "DELETE /keys/laptop"]
    for method, path in map(str.split, [*changes, "PUT /teams/search", "DELETE /teams/search"]):
        for headers in login, login | {"origin": "http://localhost"}:
            assert client.open(f"/llm/admin{path}", method=method, json={}, headers=headers).status_code == 403
    assert [program.open(path).json for path in ("/admin/keys", "/admin/teams")] == before
