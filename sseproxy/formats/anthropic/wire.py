"""Routes, errors and passthrough edits of Anthropic Messages."""

import re
from collections.abc import Callable
from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Json, without
from sseproxy.core.profile import SAMPLING, Quirks
from sseproxy.formats.interfaces import Wire, count, plain, value_of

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


class AnthropicWire(Wire):
    name = family = "anthropic"
    operations = {"/messages": "generate", "/messages/count_tokens": "count"}
    paths = tuple(operations)
    client_mark = "anthropic-version"
    own_paths = re.compile("/messages")
    passed_headers = ("anthropic-version", "anthropic-beta")
    history_field = "messages"
    limit_field = "max_tokens"
    overflow_mark = "prompt is too long"
    context_field = "max_input_tokens"
    call_id = re.compile(r"[\w-]+", re.ASCII)
    object_arguments = True

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        super().cap_output(body, cap, quirks)
        if cap and count(thinking := value_of(body, "thinking", dict, "an object"), "budget_tokens") >= cap:
            body["thinking"] = thinking | {"budget_tokens": cap - 1} if cap > MIN_BUDGET else {"type": "disabled"}

    def apply_quirks(self, body: Json, quirks: Quirks) -> list[str]:
        """Thinking that `extra_body` turns on must suit the rest of each request."""
        if "thinking" not in quirks.extra_body or not isinstance(thinking := body["thinking"], dict):
            return []
        if thinking.get("type") == "disabled":
            return []
        limit, budget = value_of(body, "max_tokens", int, "a whole number"), count(thinking, "budget_tokens")
        if (limit and budget and limit <= MIN_BUDGET) or not can_think(body):
            del body["thinking"]
            return ["thinking"]
        dropped = [name for name in SAMPLING if name not in quirks.extra_body and name in body]
        for name in dropped:
            del body[name]
        if limit and budget >= limit:
            body["thinking"] = thinking | {"budget_tokens": max(limit // 2, MIN_BUDGET)}
            dropped.append("thinking budget above the limit")
        return dropped

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        messages, found = plain(body["messages"]), False
        for message in messages:
            if isinstance(blocks := message["content"], list):
                message["content"] = _without_foreign_searches(
                    [b for b in blocks if not is_foreign(b.get("signature") or b.get("data"))]
                )
                found = found or message["content"] != blocks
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


def _without_foreign_searches(blocks: list[Json]) -> list[Json]:
    """Results and citations that came through a translation lack Anthropic's encrypted fields."""
    results = [block for block in blocks if block.get("type") == "web_search_tool_result"]
    foreign = {each["tool_use_id"] for each in results if _is_unsigned(each.get("content"), "encrypted_content")}
    return [
        without(block, "citations") if _is_unsigned(block.get("citations"), "encrypted_index") else block
        for block in blocks
        if (block.get("tool_use_id") or block.get("id")) not in foreign
    ]


def _is_unsigned(items: Any, field: str) -> bool:
    return isinstance(items, list) and any(item.get(field) == "" for item in items)


def can_think(body: Json) -> bool:
    forced = (value_of(body, "tool_choice", dict, "an object") or {}).get("type") in ("any", "tool")
    return not forced and not needs_signed_thinking(plain(body["messages"]))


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
