"""Tags, the end user's id and the caller's request id."""

import pytest

from tests.support.client import ask
from tests.support.questions import FORMATS


@pytest.mark.parametrize("format", FORMATS)
def test_tags_and_the_callers_id_are_recorded_and_tags_stay_here(single, provider, format):
    gateway = single()
    headers = {"x-sseproxy-tags": " project = atlas,,city=Zürich, sum=a=b, unset=,".encode(), "x-request-id": "t-5"}
    assert ask(gateway.url, format, headers=headers).status == 200
    record, [call] = gateway.record(), provider.calls
    assert (record.tags, record.caller_request_id) == ({"project": "atlas", "city": "Zürich", "sum": "a=b"}, "t-5")
    assert "atlas" not in f"{call.path}{call.headers}{call.body}"


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ("atlas", "'atlas' has no value"),
        ("a=1,a=2", "'a' has two values"),
        ("my team=x", "the name 'my team'"),
        ("=x", "the name ''"),
        ("n" * 65 + "=x", "1 to 64"),
        ("a=" + "x" * 257, "at most 256"),
        ("a=x\x1by", "printable"),
        (",".join(f"t{number}=x" for number in range(17)), "at most 16"),
    ],
)
def test_a_tag_that_cannot_be_recorded_is_refused(single, provider, tags, message):
    gateway = single()
    response = ask(gateway.url, "openai", headers={"x-sseproxy-tags": tags})
    assert response.status == 400 and message in response.json["error"]["message"]
    assert not provider.calls and gateway.record().tags == {}


def test_tags_at_the_limits_pass(single):
    gateway, tags = single(), {f"{number:064}": "x" * 256 for number in range(16)}
    assert ask(gateway.url, "openai", headers={"x-sseproxy-tags": ",".join(map("=".join, tags.items()))}).body
    assert gateway.record().tags == tags


@pytest.mark.parametrize(
    ("format", "fields", "user"),
    [
        ("openai", {"user": "u-17"}, "u-17"),
        ("openai", {"user": 17}, "17"),
        ("openai", {"user": None, "safety_identifier": "s"}, "s"),
        ("responses", {"safety_identifier": "s"}, "s"),
        ("responses", {"user": "u", "safety_identifier": "s"}, "u"),
        ("anthropic", {"metadata": {"user_id": "u"}}, "u"),
        ("anthropic", {"metadata": None}, None),
        ("openai", {"user": {"id": 1}, "metadata": "x"}, None),
        ("openai", {"user": "x" * 1000}, "x" * 256),
        ("openai", {"user": "a\nb\ud83d"}, "a\ufffdb\ufffd"),
    ],
)
def test_the_end_user(single, format, fields, user):
    gateway = single(format)
    assert ask(gateway.url, format, **fields).status == 200
    assert gateway.record().user == user


def test_a_caller_with_no_key_leaves_its_id_but_no_tags(embed, provider):
    gateway = embed({"p": provider.table("openai")}, keys={"team": {"key_env": "TEAM_KEY"}})
    assert ask(gateway.url, "openai", headers={"x-sseproxy-tags": "a=b", "x-request-id": "i" * 300}).status == 401
    assert (gateway.record().tags, gateway.record().caller_request_id) == ({}, "i" * 256)
