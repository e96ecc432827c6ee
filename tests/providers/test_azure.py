"""`azure_auth` against a token server on loopback, and Claude on Foundry."""

from urllib.parse import parse_qs

import pytest
import trustme

from tests.providers.clouds import Cloud, whole
from tests.support import answers
from tests.support.client import ask
from tests.support.environment import made_up_key
from tests.support.provider import answering, refusal


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "assertion").write_text("made-up-assertion")

    def token(call):
        return whole({"access_token": f"made-up-token-{len(server.calls)}", "expires_in": server.lifetime})

    with Cloud(ca=authority) as server:
        server.replies, server.lifetime = [token], 3600
        variables = {
            "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",  # no managed identity, and no developer's tool
            "AZURE_AUTHORITY_HOST": server.url,
            "AZURE_TENANT_ID": "made-up",
            "AZURE_CLIENT_ID": "made-up",
            "AZURE_FEDERATED_TOKEN_FILE": str(tmp_path / "assertion"),
            "REQUESTS_CA_BUNDLE": str(tmp_path / "ca.pem"),
            "HTTP_PROXY": server.url,  # should the library ever look elsewhere, these keep it on loopback
            "HTTPS_PROXY": server.url,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def gateway(tokens, cloud, embed):
    return embed({name: {"base_url": cloud.url, "azure_auth": True} for name in ("azure", "foundry")})


def tokens_used(cloud):
    return [int(call.headers["authorization"].removeprefix("Bearer made-up-token-")) for call in cloud.calls]


@pytest.mark.parametrize("name, audience", [("azure", "cognitiveservices.azure.com"), ("foundry", "ai.azure.com")])
def test_one_token_serves_while_it_is_valid(gateway, tokens, cloud, name, audience):
    assert not tokens.calls
    assert all(ask(gateway.url, "openai", f"{name}/m").read().stop for _ in range(2))
    assert tokens_used(cloud) == [1, 1] and "api-key" not in str(cloud.calls[0].headers)
    assert parse_qs(tokens.calls[0].body.decode())["scope"] == [f"https://{audience}/.default"]


def test_a_token_is_renewed_before_it_expires(gateway, tokens, cloud):
    tokens.lifetime = 60
    assert all(ask(gateway.url, "openai", "azure/m").read().stop for _ in range(2))
    assert tokens_used(cloud) == [1, 2]


def test_a_401_brings_a_token_that_is_really_new(gateway, cloud):
    cloud.replies = [refusal("openai", 401), answering(answers.TEXT)]
    assert ask(gateway.url, "openai", "azure/m").read().stop
    assert tokens_used(cloud) == [1, 2]


def test_a_refused_login_is_the_providers_failure(gateway, tokens, cloud):
    tokens.replies = [whole({"error": "invalid_client", "error_description": "made-up-assertion"}, status=400)]
    response = ask(gateway.url, "openai", "azure/m")
    assert (response.status, cloud.calls) == (502, [])
    assert response.read().error == "No Entra access token could be had (ClientAuthenticationError)."


def test_foundry_takes_anthropics_own_request_with_a_key(cloud, embed):
    gateway = embed({"foundry": {"base_url": cloud.url + "/anthropic/", "api_key_env": "KEY_A"}})
    assert ask(gateway.url, "anthropic", "claude-sonnet-4-6", stream=True).read().stop
    [call] = cloud.calls
    assert (call.path, call.headers["x-api-key"]) == ("/anthropic/v1/messages", made_up_key("KEY_A"))
