"""Tells what each frame of a Chat Completions reply means, and reads the usage of both of OpenAI's formats."""

from typing import Any

from sseproxy.core.jsontext import Json
from sseproxy.core.record import Billing, Tokens
from sseproxy.formats.interfaces import Classifier, Signal, count
from sseproxy.formats.outcome import CHAT, billing_of, breakdown, meaning
from sseproxy.formats.reading import is_filled

TICKS_PER_USD = 10**10  # xAI's unit
MAX_USD = 10**6
_CACHED = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens", "num_cached_tokens")
_WRITTEN = ("cache_write_tokens", "cache_creation_input_tokens", "cache_creation_tokens")

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking", "thinking_content", "thought")
_OUTPUT_FIELDS = ("content", "tool_calls", "function_call", "refusal", *REASONING_FIELDS)


class ChatClassifier(Classifier):
    ends_on_done = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._calling: set[int] = set()
        self._latest: Json = {}

    def frame(self, data: Json) -> Signal:
        if usage := data.get("usage") or (data.get("x_groq") or {}).get("usage"):
            self._count(usage, data)
        choices = data.get("choices")
        if data.get("error") or (choices is None and (data.get("message") or data.get("detail"))):
            return Signal.ERROR
        has_output = more = False
        for choice in filter(None, choices or ()):
            index, delta = choice.get("index") or 0, choice.get("delta") or choice.get("message") or {}
            if delta.get("tool_calls") or ("function_call" in delta and is_filled(delta["function_call"])):
                self._calling.add(index)
                self.calling = True
            if index not in self._finished:
                self._open.add(index)
            elif any(is_filled(delta.get(name)) for name in _OUTPUT_FIELDS):
                more = True
            if "usage" in choice and not usage:
                self._count(choice["usage"], data)
            if reason := choice.get("finish_reason") and finish_reason(choice):
                if reason == "error":
                    return Signal.ERROR
                self._finish(index, reason, data)
            if reason or delta.get("content") or any(is_filled(v) for name, v in delta.items() if name != "role"):
                has_output, self._latest = True, data
        if not has_output and not (self._finished and self._open):
            return Signal.OPENING
        if self._open or len(self._finished) < self.choices:
            return Signal.OUTPUT
        return Signal.MORE if more else Signal.FINISH

    def body(self, data: Json) -> Signal:
        if self.frame(data) is Signal.ERROR:
            return Signal.ERROR
        return Signal.LAST if any(data.get("choices") or ()) else Signal.END

    def missing_finish(self) -> Json | None:
        if not self._open:
            return None
        choices: list[Json] = [
            {"index": index, "delta": {}, "finish_reason": "tool_calls" if index in self._calling else "stop"}
            for index in self._open
        ]
        head: Json = {name: self._latest[name] for name in ("id", "object", "created", "model") if name in self._latest}
        return {**head, "choices": choices}

    def _finish(self, index: int, reason: str, data: Json) -> None:
        self._finished.add(index)
        self._open.discard(index)
        if meaning(CHAT, reason):
            self.breakdown = self.breakdown or breakdown(CHAT, reason)
        elif "unknown_finish_reason" not in self.repairs:
            self.repairs.append("unknown_finish_reason")
        if "timings" in data and not self.tokens:
            self._count(usage_from_timings(data["timings"]), data)

    def _count(self, usage: Any, data: Json) -> None:
        """Some servers pad their chunks with a usage of zeros."""
        if isinstance(usage, dict):
            tokens, billing = read_usage(usage, data)
            if tokens.input or tokens.output or billing.usd:
                self.tokens, self.billing = tokens, billing


def finish_reason(choice: Json) -> str | None:
    reason: str | None = choice.get("finish_reason")
    if not reason or reason.lower() in ("null", "none"):
        return None
    # OpenRouter says `stop` for a vendor's reason that it does not know, and gives that one beside it.
    native = choice.get("native_finish_reason")
    hidden = meaning(CHAT, reason) == "stop" and isinstance(native, str) and meaning(CHAT, native) not in ("stop", None)
    return native if hidden else reason


def read_usage(usage: Json, reply: Json, **fees: int) -> tuple[Tokens, Billing]:
    """Reads usage under each name that servers give it.

    `reply` is the body or chunk around `usage`, and `fees` counts the hosted tools' calls.
    """
    prompt = _object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    answer = _object(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    tokens = Tokens(
        input=count(usage, "prompt_tokens") or count(usage, "input_tokens"),
        output=count(usage, "completion_tokens") or count(usage, "output_tokens"),
        cached=_first_count(_CACHED, prompt, usage),
        cache_write=_first_count(_WRITTEN, prompt, usage),
        reasoning=_first_count(("reasoning_tokens",), answer, usage),
    )
    unexplained = count(usage, "total_tokens") - tokens.input - tokens.output
    units: dict[str, float] = dict(fees)
    if unexplained == tokens.reasoning:  # xAI counts reasoning beside the completion, not in it
        tokens.output += unexplained
    elif unexplained in (tokens.cached + tokens.cache_write, count(prompt, "audio_tokens")):
        # A server in front of Claude counts the cache beside the prompt, and Voxtral its audio.
        tokens.input += unexplained
    elif unexplained > 0 and tokens.input and tokens.output:  # Gemini's Chat API has reasoning in the total alone
        units["output_tokens"] = tokens.output + unexplained
    if tokens.cached <= tokens.input < tokens.cached + tokens.cache_write:
        # OpenRouter's Gemini writes a cache and reads it in one call, and counts those tokens as both.
        tokens.cached = max(tokens.cached - tokens.cache_write, 0)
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
    vendor_cost = _amount(_object(usage.get("cost_details")).get("upstream_inference_cost"))
    return None if vendor_cost is None else cost + vendor_cost


def _amount(value: Any, most: float = MAX_USD) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= most else None


def _first_count(names: tuple[str, ...], *places: Json) -> int:
    for place in places:
        for name in names:
            if name in place and (found := count(place, name)):
                return found
    return 0


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
