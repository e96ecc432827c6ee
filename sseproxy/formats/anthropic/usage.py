"""Anthropic's usage, as tokens and as what else bears on the price."""

from typing import Any

from sseproxy.core.billing import Billing
from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.billing import billing_of
from sseproxy.formats.interfaces import count

MAX_SIDE_CALLS = 100


def read_usage(usage: Json, model: Any) -> tuple[Tokens, Billing]:
    """The top level leaves out compactions and an advisor's calls, which are billed all the same."""
    own = [usage, *_iterations(usage, "compaction")]
    for fallback in _iterations(usage, "fallback_message"):
        model = fallback.get("model")
    searches = count(usage.get("server_tool_use"), "web_search_requests")
    units: dict[str, float] = {"cache_write_1h_tokens": _written_for_an_hour(own), "web_searches": searches}
    billing = billing_of(model, units, service_tier=usage.get("service_tier"), speed=usage.get("speed"))
    billing.side_calls = [_side_call(each) for each in _iterations(usage, "advisor_message")[:MAX_SIDE_CALLS]]
    return _tokens(own), billing


def _iterations(usage: Json, kind: str) -> list[Json]:
    listed = usage["iterations"] if isinstance(usage.get("iterations"), list) else ()
    return [each for each in listed if isinstance(each, dict) and each.get("type") == kind]


def _tokens(usages: list[Json]) -> Tokens:
    tokens = Tokens()
    for usage in usages:
        cached, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        tokens.input += count(usage, "input_tokens") + cached + written
        tokens.output += count(usage, "output_tokens")
        tokens.cached += cached
        tokens.cache_write += written
        tokens.reasoning += count(usage.get("output_tokens_details"), "thinking_tokens")
    return tokens


def _written_for_an_hour(usages: list[Json]) -> int:
    return sum(count(usage.get("cache_creation"), "ephemeral_1h_input_tokens") for usage in usages)


def _side_call(usage: Json) -> Billing:
    tokens = _tokens([usage])
    units: dict[str, float] = {
        "input_tokens": tokens.input,
        "output_tokens": tokens.output,
        "cache_read_tokens": tokens.cached,
        "cache_write_tokens": tokens.cache_write,
        "cache_write_1h_tokens": _written_for_an_hour([usage]),
    }
    return billing_of(usage.get("model"), units)
