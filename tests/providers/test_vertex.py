"""`google_auth`, against a token server on loopback."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import answers
from tests.support.client import ask
from tests.support.provider import JSON, Provider, Reply, answering, refusal
from tests.support.reader import assert_same

HEALTHY = answering(answers.TEXT)


class TokenServer(Provider):
    lifetime, reply = 3600, None

    def reply_to(self, call):
        self.calls.append(call)
        token = {"access_token": f"made-up-token-{len(self.calls)}", "expires_in": self.lifetime}
        return self.reply or Reply(answers.encode(token), content_type=JSON)


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@pytest.fixture
def tokens(private_key, tmp_path, monkeypatch):
    with TokenServer() as server:
        account = {
            "type": "service_account",
            "project_id": "made-up",
            "client_email": "gateway@made-up.invalid",
            "private_key": private_key.decode(),
            "token_uri": server.url + "/token",
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        # With that variable set, google-auth looks no further. Should it ever, these keep it on loopback.
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        for variable in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(variable, server.url.removeprefix("http://"))
        yield server


@pytest.fixture
def gateway(tokens, provider, embed):
    providers = {"v": provider.table("vertex", google_auth=True, project="made-up"), "o": provider.table("openai")}
    return embed(providers, {"m": ["v/m"], "either": ["v/m", "o/other"]})


def tokens_used(provider):
    return [int(call.headers["authorization"].removeprefix("Bearer made-up-token-")) for call in provider.calls]


def test_one_token_serves_every_request_while_it_is_valid(gateway, tokens, provider):
    assert not tokens.calls
    with ThreadPoolExecutor() as clients:
        assert all(clients.map(lambda _: ask(gateway.url, "openai").read().stop, range(4)))
    assert tokens_used(provider) == [1] * 4 and len(tokens.calls) == 1
    assert provider.calls[0].path.startswith("/v1/projects/made-up/locations/global/")


def test_a_token_is_renewed_before_it_expires(gateway, tokens, provider):
    tokens.lifetime = 60
    for _ in range(2):
        assert ask(gateway.url, "gemini").read().stop
    assert tokens_used(provider) == [1, 2]


def test_a_401_brings_one_new_token_and_one_retry(gateway, provider):
    provider.script("m", refusal("vertex", 401), HEALTHY)
    assert_same(ask(gateway.url, "anthropic", stream=True).read(), answers.TEXT)
    assert tokens_used(provider) == [1, 2] and provider.calls[0].body == provider.calls[1].body
    assert gateway.record().ending == "clean"


def test_a_second_401_is_final_and_shows_no_token(gateway, provider):
    provider.script("m", refusal("vertex", 401, "Neither made-up-token-1 nor made-up-token-2 is valid"))
    response = ask(gateway.url, "vertex")
    assert (response.status, response.read().error) == (401, "Neither [redacted] nor [redacted] is valid")
    assert tokens_used(provider) == [1, 2]


@pytest.mark.parametrize(
    "body",
    [
        b'{"error": "invalid_grant"}',
        b"<html>",
        b"[]",
        b'{"access_token": "a\\r\\nx: y"}',
        b'{"access_token": "a", "expires_in": "?"}',
    ],
)
def test_without_a_token_the_next_target_takes_over(gateway, tokens, provider, body):
    tokens.reply = Reply(body, status=400 if b"error" in body else 200, content_type=JSON)
    assert ask(gateway.url, "openai", "either").read().stop
    assert [call.model for call in provider.calls] == ["other"]
    assert "No Google access token" in gateway.record().attempts[0].error


def test_credentials_that_are_missing_at_first_are_found_later(gateway, tmp_path):
    (tmp_path / "account.json").replace(tmp_path / "away.json")
    response = ask(gateway.url, "openai")
    assert response.status == 502 and "DefaultCredentialsError" in response.read().error
    (tmp_path / "away.json").replace(tmp_path / "account.json")
    assert ask(gateway.url, "openai").read().stop


def test_requests_that_wait_for_a_token_get_keep_alives_and_share_its_failure(tokens, provider, embed):
    all_waiting = threading.Event()
    tokens.reply = Reply(b'{"error": "invalid_grant"}', status=400, content_type=JSON, before=all_waiting)
    gateway = embed({"v": provider.table("vertex", google_auth=True, project="made-up")}, keepalive=0.02)
    responses = [ask(gateway.url, "openai", stream=True) for _ in range(5)]
    assert all(response.read_until(b": keep-alive\n" * 5) for response in responses)
    all_waiting.set()
    assert all("No Google access token" in response.read().error for response in responses)
    assert len(tokens.calls) == 1


@pytest.mark.parametrize("headers, project", [({}, "pays"), ({"X-Goog-User-Project": "own"}, "own")])
def test_the_project_that_pays_is_named(tokens, provider, embed, monkeypatch, headers, project):
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "pays")
    gateway = embed({"v": provider.table("vertex", google_auth=True, project="made-up", headers=headers)})
    assert ask(gateway.url, "gemini").read().stop
    assert provider.calls[0].headers.get_all("x-goog-user-project") == [project]
