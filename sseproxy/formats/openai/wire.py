"""Routes, errors and passthrough edits of Chat Completions."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Fields, Json
from sseproxy.core.profile import Quirks
from sseproxy.formats.interfaces import SHORT_ID, ClientRequest, Wire, count, digest, plain, value_of

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_REASONING_CONTENT = re.compile(b'"reasoning_content"')


class _Shape(msgspec.Struct):
    """Enough of a tool or a tool choice to tell whose spelling it has."""

    type: str | None = None
    name: str | None = None
    function: msgspec.Raw = msgspec.Raw()
    custom: msgspec.Raw = msgspec.Raw()

    def is_borrowed(self) -> bool:
        is_flat = self.name and self.type in (None, "function", "custom", "tool")
        return bool(is_flat or self.type in ("auto", "none", "any")) and not (self.function or self.custom)


_read_shapes = msgspec.json.Decoder(list[_Shape] | _Shape | str | None).decode


class OpenAIWire(Wire):
    """What OpenAI's two formats share."""

    passed_headers = ("openai-beta", "x-client-request-id")
    embeddings = "openai"
    overflow_mark = "context_length_exceeded"

    def error_body(self, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
        code = self.overflow_mark if error.overflow else error.code
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}

    def is_error_body(self, data: Json, status: int) -> bool:
        error = data.get("error")
        shaped = isinstance(error, dict) and error.get("message") and "type" in error
        return bool(shaped) and not data.keys() & {"choices", "type"}

    def model_entry(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": 0, "owned_by": "sseproxy"}

    def model_list(self, entries: list[Json]) -> Json:
        return {"object": "list", "data": entries}


class ChatWire(OpenAIWire):
    name = family = "openai"
    operations = {"/chat/completions": "generate", "/embeddings": "embed"}
    paths = tuple(operations)
    history_field = "messages"
    limit_field = "max_tokens"
    call_id = re.compile(r".{1,40}", re.DOTALL)
    unique_call_ids = False

    def read(self, route: Mapping[str, str], query: Mapping[str, str], fields: Fields) -> ClientRequest:
        asked = super().read(route, query, fields)
        options = value_of(fields, "stream_options", dict, "an object") or {}
        choices = value_of(fields, "n", int, "a whole number") or 1
        return replace(asked, wants_usage=options.get("include_usage") is True, choices=choices)

    def spelled_in(self, fields: Fields) -> str | None:
        """Cursor sends Responses' bodies here, and Anthropic's tools, which this format's own parser reads."""
        if "messages" not in fields or len(fields["messages"]) <= len("null"):
            return "responses" if "input" in fields else "gemini" if "contents" in fields else None
        for name in fields.keys() & {"tools", "tool_choice"}:
            with suppress(ValueError, RecursionError):  # then the provider says what is wrong with it
                value = _read_shapes(fields[name])
                shapes = value if isinstance(value, list) else [value]
                if any(isinstance(shape, _Shape) and shape.is_borrowed() for shape in shapes):
                    return self.name
        return None

    def output_limit(self, fields: Fields) -> int:
        newer = count({"limit": plain(fields.get("max_completion_tokens"))}, "limit")
        return max(super().output_limit(fields), newer)

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        if quirks.max_tokens_field != self.limit_field and self.limit_field in body:
            limit = body.pop(self.limit_field)
            if plain(body.get(quirks.max_tokens_field)) is None:
                body[quirks.max_tokens_field] = limit
        super().cap_output(body, cap, quirks)
        if cap and (value_of(body, "max_completion_tokens", int, "a whole number") or 0) > cap:
            body["max_completion_tokens"] = cap

    def apply_quirks(self, body: Json, quirks: Quirks) -> list[str]:
        """A client's history is parsed only if it may need a change, and keeps its bytes if it needs none."""
        given, rule = body.get("messages"), quirks.reasoning_content
        if rule == "never" and isinstance(given, msgspec.Raw) and not _REASONING_CONTENT.search(given):
            rule = "given"
        if given is None or (rule == "given" and not quirks.short_call_ids):
            return []
        messages, dropped = plain(given), False
        for message in messages:
            changed = quirks.short_call_ids and _shorten_ids(message)
            if rule == "never" and "reasoning_content" in message:
                dropped |= bool(message.pop("reasoning_content"))
                changed = True
            elif rule == "always" and message.get("role") == "assistant" and message.get("reasoning_content") is None:
                message["reasoning_content"] = shown if isinstance(shown := message.get("reasoning"), str) else ""
                changed = True
            if changed:
                body["messages"] = messages
        return ["unsigned reasoning"] if dropped else []

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        messages, found = plain(body["messages"]), False
        for message in messages:
            details = message.get("reasoning_details") or ()
            if any(is_foreign(detail.get("data") or detail.get("signature")) for detail in details):
                del message["reasoning_details"]
                message.pop("reasoning_content", None)
                found, body["messages"] = True, messages
        return found


def _shorten_ids(message: Json) -> bool:
    """Says whether any call id had to change."""
    changed = False
    for holder, name in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls") or ())]:
        if isinstance(call_id := holder.get(name), str) and not SHORT_ID.fullmatch(call_id):
            holder[name], changed = digest(f"1:{call_id}", 9), True
    return changed
