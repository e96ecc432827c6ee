"""Every request has an owner, and one owner reaches nothing of another's."""

import gc
import json
import re
import weakref
from contextlib import ExitStack, closing
from itertools import product

import flask
import pytest
from werkzeug import Request
from werkzeug.test import Client

import sseproxy
from sseproxy.web.access import Who
from sseproxy.web.program import Program
from sseproxy.web.routes import ROUTES
from tests.support import answers
from tests.support.environment import made_up_key
from tests.support.provider import answering
from tests.support.questions import question

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
SECRET = "the-first-owners-words"
ELSEWHERE = {"REMOTE_ADDR": "192.0.2.1"}  # a value in the environ; nothing connects to it
GUARDED = [rule for rule in ROUTES.iter_rules() if rule.endpoint.who is not Who.ANYONE]


def name_of(rule):
    return f"{min(rule.methods)} {rule.rule}"


def by_header(request):
    name = request.headers.get("x-name")
    return sseproxy.User(name, admin=name == "root") if name else None


@pytest.fixture
def make(provider, tmp_path):
    """`make(format, server, **hooks)` is a gateway with all its stores, and with its records in `records`."""

    def make(format="openai", server=None, keys=None, **hooks):
        stores = {"ledger": str(tmp_path / "ledger.db"), "stored_responses": True}
        tables = {"server": stores | (server or {}), "providers": {"p": provider.table(format)}, "keys": keys or {}}
        records = []
        gateway = sseproxy.Gateway(sseproxy.Config.from_dict(tables), on_complete=records.append, **hooks)
        gateway.records = records
        return stack.enter_context(closing(gateway))

    with ExitStack() as stack:
        yield make


def as_view(gateway):
    return Request.application(gateway.handle)


def visit(app, path, body=None, name="", method=None, at=ELSEWHERE, **headers):
    headers = {"x-name": name} | {header.replace("_", "-"): value for header, value in headers.items()}
    method = method or ("POST" if body else "GET")
    return Client(app).open(path, method=method, json=body, headers=headers, environ_base=at, buffered=True)


def requests_for(rule, ids):
    """Each method and path of a rule, with each of these ids in each place that varies."""

    def filled(place, id):
        choices = re.match(r"any\((\w+)", place[1])
        return choices[1] if choices else id

    paths = {re.sub("<(.*?)>", lambda place, id=id: filled(place, id), rule.rule) for id in ids}
    return product(sorted(rule.methods), sorted(paths))


def test_only_the_health_check_is_open_to_anyone():
    assert [rule.rule for rule in ROUTES.iter_rules() if rule not in GUARDED] == ["/healthz"]


@pytest.mark.parametrize("rule", GUARDED, ids=name_of)
def test_a_caller_with_no_owner_is_refused(make, provider, rule):
    with_users, keyless = make(identify=by_header), make()
    for method, path in requests_for(rule, ["m"]):
        statuses = [
            visit(app, path, question("openai", "m"), method=method).status_code
            for app in (with_users, as_view(with_users), keyless)
        ]
        assert statuses == [401, 401, 403]
    assert not provider.calls


@pytest.mark.parametrize("format", ["openai", "responses"])
@pytest.mark.parametrize("rule", GUARDED, ids=name_of)
def test_a_second_owner_reaches_nothing_of_the_first(make, provider, format, rule):
    gateway = make(format, identify=by_header)
    first = {"idempotency_key": "first", "x_sseproxy_tags": f"note={SECRET}"}
    made = visit(gateway, RESPONSES, {"model": "m", "input": SECRET}, "ada", **first)
    ids = [made.json["id"], made.json["output"][0]["id"], made.headers["x-sseproxy-request-id"], "first", "user:ada"]
    bodies = [
        {"model": "m", "input": "Hi", "previous_response_id": ids[0]},
        {"model": "m", "input": [{"type": "item_reference", "id": ids[1]}]},
    ]
    for (method, path), body in product(requests_for(rule, ids), bodies):
        provider.calls.clear()
        response = visit(gateway, path, body, "bob", method)
        assert SECRET not in response.text and response.status_code != 500
        assert response.status_code == 403 or rule.endpoint.who is Who.OWNER
        for call in provider.calls:
            assert SECRET.encode() not in call.body and RESPONSES not in call.path
    assert visit(gateway, RESPONSES, bodies[0], "ada").status_code == 200


def test_a_mounted_gateway_without_keys_answers_only_this_machine(make):
    refused = visit(make(), CHAT, question("openai"))
    assert refused.status_code == 403 and all(way in refused.text for way in ("identify", "keys add", "no_auth"))
    assert visit(make(), CHAT, question("openai"), at={}, origin="http://localhost").status_code == 200
    assert visit(make(server={"no_auth": True}), CHAT, question("openai")).status_code == 200


@pytest.mark.parametrize("format", ["openai", "responses"])
def test_a_view_without_identify_stores_nothing(make, format, tmp_path):
    view = as_view(make(format))
    made = visit(view, RESPONSES, {"model": "m", "input": SECRET}).json["id"]
    further = [{"previous_response_id": made}, {"conversation": "conv_1"}]
    refused = [visit(view, RESPONSES, {"model": "m", "input": "Hi"} | each) for each in further]
    refused += [visit(view, f"{RESPONSES}/{made}"), visit(view, "/requests"), visit(view, "/metrics")]
    assert [each.status_code for each in refused] == [400, 400, 404, 403, 403]
    assert all("identify" in each.text for each in refused) and not (tmp_path / "responses.db").exists()
    assert visit(view, "/v1/models").status_code == 200


def test_no_auth_makes_a_views_callers_one_owner_but_opens_no_page(make):
    view = as_view(make(server={"no_auth": True}))
    made = visit(view, RESPONSES, {"model": "m", "input": "Hi"}).json["id"]
    assert [visit(view, path).status_code for path in (f"{RESPONSES}/{made}", "/")] == [200, 403]


def test_among_several_owners_an_id_without_a_known_owner_is_refused(make, provider):
    gateway = make("responses", {"stored_responses": False}, identify=by_header)
    refused = visit(gateway, RESPONSES, {"model": "m", "input": "Hi", "previous_response_id": "resp_1"}, "ada")
    assert refused.status_code == 400 and "stored_responses" in refused.text and not provider.calls


def test_a_user_has_a_keys_limits_and_its_own_name_in_the_record(make):
    gateway = make(identify=lambda request: sseproxy.User(17, models=["m"], requests_per_minute=2))
    bodies = [question("openai", model) | {"user": "somebody else"} for model in ("m", "other", "m")]
    assert [visit(gateway, CHAT, body).status_code for body in bodies] == [200, 403, 429]
    assert {(record.key, record.user) for record in gateway.records} == {("user:17", "17")}
    assert visit(gateway, "/v1/key").json["requests_per_minute"] == 2


def test_only_an_admin_sees_the_pages(make):
    gateway = make(identify=by_header)
    assert [visit(gateway, "/requests", name=name).status_code for name in ("root", "ada", "")] == [200, 403, 401]


def test_a_key_still_works_where_identify_knows_nobody(make, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", key := made_up_key("TEAM_KEY"))
    gateway = make(keys={"team": {"key_env": "TEAM_KEY"}}, identify=by_header)
    assert visit(gateway, CHAT, question("openai"), x_api_key=key).status_code == 200
    assert gateway.records[0].key == "team"


@pytest.mark.parametrize(
    ("listed", "headers", "status"),
    [
        ([], {"origin": "http://localhost"}, 200),
        ([], {"origin": "https://app.invalid", "sec_fetch_site": "same-origin"}, 200),
        ([], {"origin": "https://other.invalid"}, 403),
        ([], {"origin": "https://localhost", "sec_fetch_site": "cross-site"}, 403),
        ([], {"origin": "null"}, 403),
        (["*"], {"origin": "https://other.invalid"}, 403),
        (["https://other.invalid"], {"origin": "https://other.invalid"}, 200),
    ],
)
def test_another_sites_page_cannot_act_as_a_user(make, listed, headers, status):
    gateway = make(server={"cors_origins": listed}, identify=by_header)
    assert visit(gateway, CHAT, question("openai"), "ada", **headers).status_code == status


@pytest.mark.parametrize(
    ("identify", "status"),
    [(lambda request: flask.abort(403), 403), (lambda request: "ada", 500), (lambda request: 1 / 0, 500)],
)
def test_an_identify_that_fails_lets_nobody_in(make, provider, identify, status):
    gateway = make(identify=identify)
    assert [visit(gateway, CHAT, question("openai")).status_code, visit(gateway, "/").status_code] == [status] * 2
    assert visit(gateway, "/healthz").status_code == 200 and not provider.calls


@pytest.mark.parametrize("name", [None, "", " ada", "a\nb", "a" * 191])
def test_a_name_that_could_merge_two_users_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        sseproxy.User(name)


def test_a_refusal_is_recorded_under_its_key_and_tags(make, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", key := made_up_key("TEAM_KEY"))
    gateway = make(keys={"team": {"key_env": "TEAM_KEY", "expires": "2001-01-01"}})
    assert visit(gateway, CHAT, question("openai"), x_api_key=key, x_sseproxy_tags="a=b").status_code == 401
    assert (gateway.records[0].key, gateway.records[0].tags) == ("team", {"a": "b"})


def test_a_look_up_passes_the_hook_and_the_rate_and_leaves_a_record(make):
    seen = []
    gateway = make(
        identify=lambda request: sseproxy.User("ada", requests_per_minute=3, tokens_per_day=1),
        on_request=lambda incoming: seen.append(incoming.operation),
    )
    path = f"{RESPONSES}/{visit(gateway, RESPONSES, {'model': 'm', 'input': 'Hi'}).json['id']}"
    assert [visit(gateway, path, method=method).status_code for method in ("GET", "DELETE", "GET")] == [200, 200, 429]
    assert seen == ["generate", "get_response", "delete_response"]
    assert [(record.operation, record.usd) for record in gateway.records[1:3]] == [(name, 0) for name in seen[1:]]


def test_counting_tokens_is_free(make):
    gateway = make("anthropic", identify=by_header)
    assert visit(gateway, "/v1/messages/count_tokens", question("anthropic"), "ada").status_code == 200
    assert gateway.records[0].usd == 0 and not any(visit(gateway, "/v1/key", name="ada").json["used"].values())


def test_counting_a_compaction_trigger_asks_no_model_to_write(make, provider):
    body = {"model": "m", "input": [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]}
    response = visit(make(identify=by_header), f"{RESPONSES}/input_tokens", body, "ada")
    assert response.json["input_tokens"] > 0 and not provider.calls


def test_the_hook_sees_stored_items_and_may_still_choose_the_model(make, provider):
    def vet(incoming):
        seen.append(json.dumps(incoming.body))
        incoming.model = "chosen"

    seen = []
    gateway = make(identify=by_header, on_request=vet)
    made = visit(gateway, RESPONSES, {"model": "m", "input": SECRET}, "ada").json["id"]
    further = visit(gateway, RESPONSES, {"model": "m", "input": "Hi", "previous_response_id": made}, "ada")
    assert SECRET in seen[1] and further.json["previous_response_id"] == made
    assert provider.calls[1].model == "chosen" and provider.calls[1].body.count(SECRET.encode()) == 1


def test_the_body_can_first_be_read_after_the_answer(make):
    seen = []
    visit(make(identify=by_header, on_request=seen.append), CHAT, question("openai") | {"stream": True}, "ada")
    assert seen[0].body["messages"] == question("openai")["messages"]


def test_a_closed_gateway_answers_503_and_frees_its_memory(make):
    gateway = make(identify=by_header)
    assert visit(gateway, RESPONSES, {"model": "m", "input": "Hi"}, "ada").status_code == 200
    setup = gateway._setup
    parts = [weakref.ref(each) for each in (setup.config, setup.resources.recorder, setup.resources.store)]
    del setup
    gateway.close()
    gc.collect()
    assert [part() for part in parts] == [None] * 3
    assert [visit(gateway, CHAT, question("openai")).status_code, visit(gateway, "/healthz").status_code] == [503] * 2


@pytest.mark.parametrize("fault", [{"stored_responses": "postgres://x"}, {"otlp_endpoint": "x"}, {"ca_file": "none"}])
def test_a_reload_that_fails_changes_nothing(provider, fault):
    def config(model, **server):
        providers = {"p": provider.table("openai")}
        tables = {"server": {"ledger": False, **server}, "providers": providers, "models": {"m": f"p/{model}"}}
        return sseproxy.Config.from_dict(tables)

    provider.script("old", answering(answers.TEXT))
    with closing(Program(config("old"))) as gateway:
        with pytest.raises(sseproxy.ConfigError):
            gateway.reload(config("new", **fault))
        assert visit(gateway, CHAT, question("openai", "m"), at={}).headers["x-sseproxy-target"] == "p/old"
