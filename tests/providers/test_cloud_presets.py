"""The clouds' addresses and settings. Nothing here is called."""

import sys

import pytest

from sseproxy import Config, ConfigError, Gateway

VERTEX = {"google_auth": True, "project": "p"}
AWS = {"aws_auth": True, "region": "eu-west-1"}


def configured(name, table):
    return Config.from_dict({"providers": {name: table}})


@pytest.mark.parametrize(
    "name, table, address",
    [
        ("vertex", VERTEX, "aiplatform.googleapis.com"),
        ("vertex", VERTEX | {"location": "eu"}, "aiplatform.eu.rep.googleapis.com"),
        ("vertex", VERTEX | {"location": "us-east5"}, "us-east5-aiplatform.googleapis.com"),
        ("vertex", VERTEX | {"location": "us-east5", "base_url": "https://own.invalid"}, "own.invalid"),
        ("bedrock", AWS, "bedrock-runtime.eu-west-1.amazonaws.com"),
        ("bedrock-openai", AWS, "bedrock-runtime.eu-west-1.amazonaws.com/openai/v1"),
        ("bedrock-mantle-anthropic", AWS, "bedrock-mantle.eu-west-1.api.aws/anthropic"),
    ],
)
def test_the_address_follows_the_region(name, table, address):
    assert configured(name, table).providers[name].base_url == f"https://{address}"


def test_the_region_may_come_from_the_usual_variable(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert configured("bedrock", {"aws_auth": True}).providers["bedrock"].region == "us-west-2"
    assert configured("bedrock", AWS).providers["bedrock"].region == "eu-west-1"


@pytest.mark.parametrize(
    "name, table, words",
    [
        ("bedrock", {"aws_auth": True}, "providers.bedrock.region: missing"),
        ("own", {"format": "converse", "base_url": "https://own.invalid", "aws_auth": True}, "region: missing"),
        ("bedrock", AWS | {"region": "own.invalid/"}, "is not a region's name"),
        ("vertex", VERTEX | {"api_key_env": "A_KEY"}, "google_auth: api_key_env is set too"),
        ("vertex", VERTEX | {"location": "own.invalid/"}, "providers.vertex.location"),
        ("bedrock", AWS | {"api_key_env": "KEY"}, "keep one of them"),
        ("bedrock", {"region": "eu-west-1"}, "AWS_BEARER_TOKEN_BEDROCK"),
    ],
)
def test_a_mistake_is_named(name, table, words):
    with pytest.raises(ConfigError, match=words):
        configured(name, table)


@pytest.mark.parametrize(
    "module, name, table, extra",
    [
        ("botocore", "bedrock", {"base_url": "https://own.invalid"}, "aws"),
        ("botocore", "bedrock-mantle", AWS, "aws"),
        ("azure", "azure", {"base_url": "https://own.invalid", "azure_auth": True}, "azure"),
        ("google", "vertex", VERTEX, "vertex"),
    ],
)
def test_a_missing_extra_stops_the_start(monkeypatch, module, name, table, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=f"providers.{name}.*the `{extra}` extra"):
        Gateway(configured(name, table))
