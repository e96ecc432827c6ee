"""A provider's settings shape what it gets, in passthrough and in translation."""

import json

import pytest
from msgspec import Raw

from sseproxy.core.profile import Profile
from sseproxy.formats.defaults import DEFAULTS
from tests.support.questions import FORMATS, PAIRS
from tests.translate.rig import having, others, through
from tests.translate.test_parameters import limit
from tests.translate.transcripts import Said, System, User, spell


@pytest.mark.parametrize(("client", "provider"), PAIRS)
def test_the_output_cap_lowers_only_a_limit_above_it(client, provider):
    for wanted, expected in ((128000, 4000), (100, 100)):
        sent = through(client, provider, limit(client, wanted), max_output_tokens=4000).sent
        assert limit(provider, expected).items() <= sent.items()


@pytest.mark.parametrize(("model", "expected"), [("small-1", 100), ("large", 256)])
def test_the_output_cap_can_depend_on_the_model(model, expected):
    assert through("anthropic", "openai", model=model, max_output_tokens={"small*": 100}).sent["max_tokens"] == expected


def test_the_output_cap_bounds_the_default_limit_and_the_thinking_in_it():
    sent = through("openai", "anthropic", {"reasoning_effort": "high"}, max_output_tokens=4000).sent
    assert 1024 <= sent["thinking"]["budget_tokens"] < sent["max_tokens"] == 4000


@pytest.mark.parametrize("client", FORMATS)
def test_openai_itself_gets_the_limit_under_its_newer_name(client):
    sent = through(client, "openai", limit(client, 100), preset="openai", model="o3").sent
    assert sent["max_completion_tokens"] == 100 and "max_tokens" not in sent


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_headers_and_body_fields_are_added_and_dropped(client):
    settings = {
        "headers": {"X-Title": "Mine"},
        "extra_body": {"top_k": 5},
        "drop_fields": ["temperature", "stream_options"],
    }
    trip = through(client, "openai", {"temperature": 1}, stream=True, **settings)
    assert trip.calls[0].headers["x-title"] == "Mine"
    assert trip.sent["top_k"] == 5 and not trip.sent.keys() & {"temperature", "stream_options"}


@pytest.mark.parametrize("client", ["openai", "gemini"])
def test_an_extra_table_adds_to_the_object_of_its_name(client):
    sent = through(client, "gemini", limit(client, 100), extra_body={"generationConfig": {"seed": 7}}).sent
    assert sent["generationConfig"] == {"maxOutputTokens": 100, "seed": 7}


TURNS = [System("Be brief."), User("One."), Said("1"), User("Two."), Said("2"), User("Three.")]


@pytest.mark.parametrize("client", others("anthropic"))
def test_anthropic_gets_cache_marks_on_the_prefix_and_the_last_two_user_turns(client):
    sent = through(client, "anthropic", spell(client, TURNS), preset="anthropic").sent
    blocks = sent["system"] + [block for turn in sent["messages"] for block in turn["content"]]
    assert [block["text"] for block in blocks if "cache_control" in block] == ["Be brief.", "Two.", "Three."]


def test_cache_marks_are_left_to_a_client_that_has_them_and_are_off_by_default():
    assert not having(
        through("anthropic", "anthropic", spell("anthropic", TURNS), cache_marks=True).sent, "cache_control"
    )
    assert not having(through("openai", "anthropic", spell("openai", TURNS)).sent, "cache_control")


@pytest.mark.parametrize("limit", [b"4096", b"4096.0"])
def test_a_default_effort_fits_claudes_limit_however_that_is_spelled(limit):
    defaults = DEFAULTS["anthropic"]({"max_tokens": Raw(limit), "messages": Raw(b'[{"role":"user","content":"Hi"}]')})
    defaults.effort("high", Profile(thinking="budget"))
    assert json.loads(bytes(defaults.fields["thinking"])) == {"type": "enabled", "budget_tokens": 2048}
