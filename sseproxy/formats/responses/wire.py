"""Addresses and frame meanings of OpenAI Responses."""

import re
from collections.abc import Callable
from typing import Any

from sseproxy.formats.base import VERSION, Signal, Watcher, count, plain
from sseproxy.formats.openai.wire import OpenAIWire
from sseproxy.jsontext import Json
from sseproxy.record import Tokens

_OPENING = frozenset(("response.created", "response.queued", "response.in_progress", "ping", "keepalive"))
ENDINGS = frozenset(("response.completed", "response.incomplete", "response.failed"))


class ResponsesWire(OpenAIWire):
    name = family = "responses"
    route = re.compile(VERSION + "(?P<path>/responses|/responses/input_tokens)")
    paths = {"generate": "/responses", "count": "/responses/input_tokens", "embed": "/embeddings"}
    history_field = "input"
    limit_field = "max_output_tokens"
    call_id = re.compile(r".{1,64}", re.DOTALL)
    signs_per_key = True

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        items = plain(body.get("input"))
        if not isinstance(items, list):
            return False
        kept = [i for i in items if i.get("type") != "reasoning" or not is_foreign(i.get("encrypted_content"))]
        if len(kept) == len(items):
            return False
        for item in kept:
            if item.get("type") in ("message", "function_call", "custom_tool_call"):
                item.pop("id", None)  # an id ties the item to the reasoning before it
        body["input"] = kept
        return True


class ResponsesWatcher(Watcher):
    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if "delta" in data:
            return Signal.OUTPUT
        if kind in ENDINGS:
            failed = self.body(data.get("response") or {}) is Signal.ERROR or kind == "response.failed"
            return Signal.ERROR if failed else Signal.LAST
        if kind == "response.output_item.added":
            empty = data["item"].get("type") == "message" and not data["item"].get("content")
        else:
            empty = kind == "response.content_part.added" and _is_empty_text(data["part"])
        return Signal.OPENING if empty or kind in _OPENING else Signal.OUTPUT

    def body(self, data: Json) -> Signal:
        if usage := data.get("usage"):
            details = usage.get("input_tokens_details")
            self.tokens = Tokens(
                input=count(usage, "input_tokens") or count(usage, "prompt_tokens"),  # the latter for embeddings
                output=count(usage, "output_tokens"),
                cached=count(details, "cached_tokens"),
                cache_write=count(details, "cache_write_tokens"),
                reasoning=count(usage.get("output_tokens_details"), "reasoning_tokens"),
            )
        if data.get("error") or data.get("status") == "failed":
            return Signal.ERROR
        return Signal.LAST if "output" in data else Signal.END


def _is_empty_text(part: Json) -> bool:
    return not (part.get("text") or part.get("refusal"))
