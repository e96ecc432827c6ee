"""Addresses, errors and frame meanings of Anthropic Messages."""

import re
from collections.abc import Callable
from typing import Any

from sseproxy.errors import ApiError
from sseproxy.formats.base import VERSION, Signal, Watcher, Wire, count, plain, value_of
from sseproxy.jsontext import Json
from sseproxy.quirks import Quirks
from sseproxy.record import Tokens

MIN_BUDGET = 1024
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")


class AnthropicWire(Wire):
    name = family = "anthropic"
    route = re.compile(VERSION + "(?P<path>/messages|/messages/count_tokens)")
    paths = {"generate": "/v1/messages", "count": "/v1/messages/count_tokens"}
    key_header = "x-api-key"
    client_mark = "anthropic-version"
    own_paths = re.compile("/messages")
    default_headers = {"anthropic-version": "2023-06-01"}
    passed_headers = ("anthropic-version", "anthropic-beta")
    history_field = "messages"
    limit_field = "max_tokens"
    overflow_mark = "prompt is too long"
    call_id = re.compile(r"[\w-]+", re.ASCII)
    object_arguments = True

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        super().cap_output(body, cap, quirks)
        if cap and count(thinking := value_of(body, "thinking", dict, "an object"), "budget_tokens") >= cap:
            body["thinking"] = thinking | {"budget_tokens": cap - 1} if cap > MIN_BUDGET else {"type": "disabled"}

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        messages, found = plain(body["messages"]), False
        for message in messages:
            if isinstance(blocks := message["content"], list):
                message["content"] = [b for b in blocks if not is_foreign(b.get("signature") or b.get("data"))]
                found = found or len(message["content"]) < len(blocks)
        if found:
            body["messages"] = [message for message in messages if message["content"]]
            if needs_signed_thinking(body["messages"]):
                body.pop("thinking", None)
                body.pop("context_management", None)  # its edits presume that thinking is on
        return found

    def error_body(self, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        message = error.message
        if error.overflow and self.overflow_mark not in message:
            message = f"{self.overflow_mark}: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def is_error_body(self, data: Json, status: int) -> bool:
        error = data.get("error")
        return (
            data.get("type") == "error" and isinstance(error, dict) and bool(error.get("type") and error.get("message"))
        )

    def model_entry(self, name: str) -> Json:
        return {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z"}

    def model_list(self, entries: list[Json]) -> Json:
        ids = [entry["id"] for entry in entries] or [None]
        return {"data": entries, "has_more": False, "first_id": ids[0], "last_id": ids[-1]}


def needs_signed_thinking(messages: list[Json]) -> bool:
    """With thinking on, the assistant's turn under way must have begun with a signed block."""
    turn: list[Json] = []
    for message in messages:
        blocks = message["content"] if isinstance(message["content"], list) else [{"type": "text"}]
        if message["role"] == "assistant":
            turn += blocks
        elif message["role"] == "user" and not any(block["type"] == "tool_result" for block in blocks):
            turn = []
    return bool(turn) and turn[0]["type"] not in ("thinking", "redacted_thinking")


class AnthropicWatcher(Watcher):
    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._usage = dict.fromkeys(_COUNTS, 0)
        self._said = Signal.OUTPUT

    def frame(self, data: Json) -> Signal:
        kind = data.get("type")
        if kind == "error" or data.get("error"):
            return Signal.ERROR
        if kind == "content_block_delta":
            return self._said
        if kind == "message_start":
            self._count(data["message"].get("usage"))
            return Signal.OUTPUT if data["message"].get("content") else Signal.OPENING
        if kind == "ping" or (kind == "content_block_start" and _is_empty_text(data["content_block"])):
            return Signal.OPENING
        if kind == "message_delta":
            self._count(data.get("usage"))
            if (data.get("delta") or {}).get("stop_reason"):
                self._said = Signal.FINISH
        return Signal.END if kind == "message_stop" else self._said

    def body(self, data: Json) -> Signal:
        self._count(data.get("usage"))
        if data.get("type") == "error" or data.get("error"):
            return Signal.ERROR
        return Signal.LAST if isinstance(data.get("content"), list) else Signal.END

    def _count(self, usage: Json | None) -> None:
        """Counts are cumulative, and a later frame may leave out or zero an earlier one."""
        if usage:
            self._usage |= {name: count(usage, name) for name in _COUNTS if count(usage, name)}
            fresh, cached, written, output = self._usage.values()
            reasoning = count(usage.get("output_tokens_details"), "thinking_tokens")
            total = fresh + cached + written
            self.tokens = Tokens(input=total, output=output, cached=cached, cache_write=written, reasoning=reasoning)


def _is_empty_text(block: Json) -> bool:
    return block.get("type") == "text" and not block.get("text")
