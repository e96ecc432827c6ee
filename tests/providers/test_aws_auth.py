"""`aws_auth`, with made-up credentials."""

import hashlib
import hmac
import re
from urllib.parse import quote

import openai
import pytest

from tests.providers.clouds import CLAUDE, NOVA, whole
from tests.support.client import ask

TOKEN = "made-up-session-token"


@pytest.fixture
def gateway(embed, cloud, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    table = {"preset": "bedrock", "base_url": cloud.url, "region": "eu-west-1", "aws_auth": True}
    return lambda **settings: embed({"b": table | settings})


@pytest.fixture
def in_environment(monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "AKIDEXAMPLE", "SECRET_ACCESS_KEY": "secret", "SESSION_TOKEN": TOKEN}.items():
        monkeypatch.setenv(f"AWS_{name}", value)


def verified(call, secret="secret"):
    """The scope and the signed headers, once the signature has been computed again from what arrived."""
    pattern = r"AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    scope, names, signature = re.fullmatch(pattern, call.headers["authorization"]).groups()
    headers = "".join(f"{name}:{call.headers[name]}\n" for name in names.split(";"))
    request = "\n".join(["POST", quote(call.path), "", headers, names, hashlib.sha256(call.body).hexdigest()])
    key = f"AWS4{secret}".encode()
    text = ["AWS4-HMAC-SHA256", call.headers["x-amz-date"], scope, hashlib.sha256(request.encode()).hexdigest()]
    for step in [*scope.split("/"), "\n".join(text)]:
        key = hmac.digest(key, step.encode(), "sha256")
    assert key.hex() == signature
    return scope.split("/")[1:3], names


@pytest.mark.parametrize("model", [NOVA, CLAUDE, "arn:aws:bedrock:eu-west-1:1:application-inference-profile/a"])
def test_the_signature_covers_what_is_sent(gateway, cloud, in_environment, model):
    assert ask(gateway().url, "anthropic", model, stream=True, prompt="Grüße").read().stop
    assert verified(cloud.calls[0]) == (["eu-west-1", "bedrock"], "content-type;host;x-amz-date;x-amz-security-token")


def test_mantle_signs_under_its_own_name(gateway, cloud, in_environment):
    assert ask(gateway(preset="bedrock-mantle-anthropic").url, "anthropic").read().stop
    assert verified(cloud.calls[0])[0] == ["eu-west-1", "bedrock-mantle"]


def test_an_error_that_repeats_the_session_token_is_cleaned(gateway, cloud, in_environment):
    cloud.replies = [whole({"message": f"It should have been x-amz-security-token:{TOKEN}"}, status=403)]
    assert ask(gateway().url, "openai", NOVA).read().error.endswith("x-amz-security-token:[redacted]")


def test_a_profile_that_is_missing_at_first_is_found_later(gateway, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    url = gateway(aws_profile="team").url
    assert ask(url, "openai", NOVA).read().error == "No AWS credentials could be had (ProfileNotFound)."
    (tmp_path / "credentials").write_text("[team]\naws_access_key_id = AKIDEXAMPLE\naws_secret_access_key = other\n")
    assert ask(url, "openai", NOVA).read().stop
    assert verified(cloud.calls[0], "other")[1] == "content-type;host;x-amz-date"


def test_without_credentials_nothing_is_sent(gateway, cloud):
    response = ask(gateway().url, "openai", NOVA)
    assert (response.status, cloud.calls) == (502, []) and "NoCredentialsError" in response.read().error


def test_an_upload_is_signed_too(gateway, cloud, in_environment):
    cloud.replies = [whole({"text": "Hi"})]
    with openai.OpenAI(base_url=gateway(preset="bedrock-mantle").url + "/v1", api_key="none") as client:
        assert client.audio.transcriptions.create(model="m", file=("a.wav", bytes(300_000))).text == "Hi"
    assert len(cloud.calls[0].body) > 300_000 and verified(cloud.calls[0])
