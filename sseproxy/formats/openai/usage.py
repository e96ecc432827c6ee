"""Usage in OpenAI's formats, under each name that servers give it."""

from typing import Any

from sseproxy.core.billing import Billing
from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.billing import billing_of
from sseproxy.formats.interfaces import count

TICKS_PER_USD = 10**10  # xAI's unit
MAX_USD = 10**6
_CACHED = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens", "num_cached_tokens")
_WRITTEN = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")


def read_usage(usage: Json, reply: Json, **fees: int) -> tuple[Tokens, Billing]:
    """`reply` is the body or chunk around `usage`, and `fees` counts the hosted tools' calls."""
    prompt = _object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    answer = _object(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    tokens = Tokens(
        input=count(usage, "prompt_tokens") or count(usage, "input_tokens"),
        output=count(usage, "completion_tokens") or count(usage, "output_tokens"),
        cached=_first(_CACHED, prompt, usage),
        cache_write=_first(_WRITTEN, prompt, usage),
        reasoning=_first(("reasoning_tokens",), answer, usage),
    )
    unexplained = count(usage, "total_tokens") - tokens.input - tokens.output
    units: dict[str, float] = dict(fees)
    if unexplained == tokens.reasoning:  # xAI counts reasoning beside the completion, not in it
        tokens.output += unexplained
    elif unexplained == tokens.cached + tokens.cache_write:  # a server in front of Claude counts as Anthropic does
        tokens.input += unexplained
    elif unexplained > 0 and tokens.input and tokens.output:  # Gemini's Chat API has reasoning in the total alone
        units["output_tokens"] = tokens.output + unexplained
    for medium in ("audio", "image"):
        units[f"input_{medium}_tokens"] = count(prompt, f"{medium}_tokens")
        units[f"output_{medium}_tokens"] = count(answer, f"{medium}_tokens")
    return tokens, billing_of(reply.get("model"), units, _reported_cost(usage), service_tier=reply.get("service_tier"))


def usage_from_timings(timings: Json) -> Json:
    """llama.cpp's own counts, which leave the cached part out of the prompt."""
    cached = count(timings, "cache_n")
    prompt = count(timings, "prompt_n") + cached
    return {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": count(timings, "predicted_n")}


def _reported_cost(usage: Json) -> float | None:
    if ticks := _amount(usage.get("cost_in_usd_ticks"), MAX_USD * TICKS_PER_USD):
        return ticks / TICKS_PER_USD
    stated = usage.get("cost", usage.get("estimated_cost"))
    cost = _amount(stated.get("total_cost") if isinstance(stated, dict) else stated)
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the operator's own vendor key, OpenRouter's `cost` is only its fee.
    vendors = _amount(_object(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if vendors is None else cost + vendors


def _amount(value: Any, most: float = MAX_USD) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= most else None


def _first(names: tuple[str, ...], *places: Json) -> int:
    for place in places:
        for name in names:
            if name in place and (found := count(place, name)):
                return found
    return 0


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
