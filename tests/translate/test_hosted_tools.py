"""A hosted tool that the answer depends on is served by the provider's own, or refused."""

import pytest

from tests.translate.rig import CROSS, having, others, through
from tests.translate.transcripts import declare

SEARCH = {
    "openai": {"web_search_options": {}},
    "responses": {"tools": [{"type": "web_search"}]},
    "anthropic": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    "gemini": {"tools": [{"googleSearch": {}}]},
}
FORCE = {"responses": {"type": "web_search"}, "anthropic": {"type": "tool", "name": "web_search"}}


@pytest.mark.parametrize(("client", "provider"), CROSS)
def test_a_search_alone_uses_the_providers_own_or_is_refused(client, provider):
    trip = through(client, provider, SEARCH[client])
    if provider == "openai":
        trip.assert_refused("tools[0]")
    else:
        assert trip.sent["tools"] == SEARCH[provider]["tools"] and trip.dropped == []


@pytest.mark.parametrize(("client", "provider"), [(client, each) for client in FORCE for each in others(client)])
def test_a_forced_search_is_kept_beside_functions(client, provider):
    tools = declare(client, {"a": {"type": "object"}})["tools"] + SEARCH[client]["tools"]
    trip = through(client, provider, {"tools": tools, "tool_choice": FORCE[client]})
    if provider == "openai":
        trip.assert_refused("tools[1]")
    else:
        assert trip.sent["tools"][-1:] == SEARCH[provider]["tools"]
        assert "search" in str(trip.sent.get("tool_choice") or trip.sent["systemInstruction"]).lower()


def test_limits_on_domains_carry_over_or_are_refused():
    fields = {"tools": [SEARCH["anthropic"]["tools"][0] | {"allowed_domains": ["a.example"], "max_uses": 8}]}
    trip = through("anthropic", "responses", fields)
    assert having(trip.sent, "allowed_domains") == [["a.example"]] and trip.dropped == ["web search: max_uses"]
    assert "web_search_call.action.sources" in trip.sent["include"]
    through("anthropic", "gemini", fields).assert_refused("tools[0]")


@pytest.mark.parametrize(
    ("client", "tool"),
    [
        ("gemini", {"urlContext": {}}),
        ("responses", {"type": "code_interpreter"}),
        ("anthropic", {"type": "web_fetch_20250910", "name": "web_fetch"}),
    ],
)
def test_another_hosted_tool_alone_is_refused(client, tool):
    for provider in others(client):
        through(client, provider, {"tools": [tool]}).assert_refused("tools[0]")


def test_a_search_that_may_not_be_used_is_dropped():
    trip = through("responses", "openai", SEARCH["responses"] | {"tool_choice": "none"})
    assert trip.dropped == ["tools[0]: web_search"]


def test_a_past_search_leaves_its_text():
    used = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    found = [{"type": "web_search_result", "url": "https://a.example", "title": "A", "encrypted_content": ""}]
    blocks = [
        used,
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
        {"type": "text", "text": "A."},
    ]
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": "!"},
    ]
    assert having(through("anthropic", "openai", {"messages": messages}).sent, "content") == ["?", "A.", "!"]
