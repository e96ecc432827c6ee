"""What only a provider knows: who holds a thread, which models it has, and which hints it refuses."""

import re
import threading
from contextlib import closing

import pytest
import responses
from werkzeug.test import Client

import sseproxy
from sseproxy.engine import catalog
from sseproxy.engine.hints import changes_for, refuses_outright
from tests.translate.rig import asked, candidate, message

ADA, BOB = ({"x-api-key": f"made-up-key-of-{name}-0123456789"} for name in ("ada", "bob"))


@pytest.fixture
def mock():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        yield mock


@pytest.fixture
def gateway(monkeypatch, tmp_path):
    monkeypatch.setenv("ADA", ADA["x-api-key"])
    monkeypatch.setenv("BOB", BOB["x-api-key"])

    def make(format, names, models):
        tables = {
            "server": {"stored_responses": str(tmp_path / "responses.db")},
            "providers": {name: {"format": format, "base_url": f"http://{name}.invalid"} for name in names},
            "models": models,
            "keys": {"ada": {"key_env": "ADA"}, "bob": {"key_env": "BOB", "models": ["m", "small-*"]}},
        }
        return closing(sseproxy.Gateway(sseproxy.Config.from_dict(tables)))

    return make


@pytest.mark.parametrize("format", ["anthropic", "gemini"])
def test_state_stays_with_its_holder_and_its_owner(gateway, mock, format):
    if format == "anthropic":
        path, reply = "/v1/messages", message({"type": "text", "text": "Hi."})
        first, later = {"thread": {"type": "create"}}, {"thread": {"type": "continue", "previous_message_id": "msg"}}
    else:
        path, reply = "/v1beta/models/m:generateContent", candidate({"text": "Hi."})
        reply["candidates"][0]["continuationToken"] = "dA=="
        first, later = {}, {"continuationToken": "dA=="}
    mock.post(re.compile(".*"), json=reply)
    with gateway(format, "ab", {"m": {"targets": ["a/m", "b/m"], "weights": [1, 1]}}) as app:

        def ask(fields, key, words="First."):
            history = {"messages": [{"role": "user", "content": words}]}
            history = history if format == "anthropic" else {"contents": [{"role": "user", "parts": [{"text": words}]}]}
            return Client(app).post(path, json=asked(format, history | fields), headers=key, buffered=True).status_code

        assert {ask(first, ADA), *(ask(later, ADA, f"Turn {number}.") for number in range(12))} == {200}
        assert ask(later, BOB) == 404
    assert len(mock.calls) == 13 and len({call.request.url for call in mock.calls}) == 1


@pytest.mark.parametrize(("models", "names"), [({}, ["small-1", "big-1"]), ({"big-*": ["a/*"]}, ["big-1"])])
def test_the_model_list_has_the_providers_own(gateway, mock, models, names):
    mock.get("http://a.invalid/models", json={"data": [{"id": "small-1"}, {"id": "big-1", "max_model_len": 4096}]})
    with gateway("openai", "a", models) as app:
        for_ada, for_bob = (Client(app).get("/v1/models", headers=key).json["data"] for key in (ADA, BOB))
    assert [each["id"] for each in for_ada] == names and for_ada[-1]["context_length"] == 4096
    assert [each["id"] for each in for_bob] == names[:-1]
    assert len(mock.calls) == 1


def test_a_silent_provider_does_not_hold_up_the_model_list(gateway, mock, monkeypatch):
    monkeypatch.setattr(catalog, "WAIT_SECONDS", 0.2)
    released = threading.Event()
    mock.add_callback("GET", "http://a.invalid/models", lambda _: (released.wait(30), (200, {}, '[{"id": "x"}]'))[1])
    with gateway("openai", "a", {"m": ["a/m"], "*": ["a/*"]}) as app:
        assert [each["id"] for each in Client(app).get("/v1/models", headers=ADA).json["data"]] == ["m"]
        released.set()


@pytest.mark.parametrize(
    ("complaint", "lasts"),
    [
        ("top_p must be 1 when using greedy sampling.", False),
        ("top_p is not supported when temperature is 0", False),
        ("top_p is not allowed with greedy decoding", False),
        ("top_p: input should be a valid number", False),
        ("top_p is not supported with this model.", True),
        ("temperature and top_p cannot both be specified for this model.", True),
    ],
)
def test_only_what_holds_for_every_value_is_remembered(complaint, lasts):
    assert [lasting for _, lasting in changes_for(complaint, {"top_p": 0.5, "temperature": 0})] == [lasts]


def test_cache_marks_are_given_up_only_if_none_is_taken():
    assert refuses_outright("messages.0.cache_control: extra inputs are not permitted")
    assert not refuses_outright("cache_control.type: input should be 'ephemeral'")
    assert not refuses_outright("cache_control is not supported for thinking blocks")
