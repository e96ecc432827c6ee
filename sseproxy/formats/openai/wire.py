"""Routes, errors and passthrough edits of Chat Completions."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Fields, Json
from sseproxy.core.quirks import Quirks
from sseproxy.formats.interfaces import VERSION, ClientRequest, Wire, plain, value_of

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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
    route = re.compile(VERSION + "(?P<path>/chat/completions|/embeddings)")
    operations = {"/chat/completions": "generate", "/embeddings": "embed"}
    history_field = "messages"
    limit_field = "max_tokens"
    call_id = re.compile(r".{1,40}", re.DOTALL)
    unique_call_ids = False

    def read(self, route: re.Match[str], query: Mapping[str, str], fields: Fields) -> ClientRequest:
        asked = super().read(route, query, fields)
        options = value_of(fields, "stream_options", dict, "an object") or {}
        choices = value_of(fields, "n", int, "a whole number") or 1
        return replace(asked, wants_usage=options.get("include_usage") is True, choices=choices)

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        if quirks.max_tokens_field != self.limit_field and self.limit_field in body:
            body.setdefault(quirks.max_tokens_field, body.pop(self.limit_field))
        super().cap_output(body, cap, quirks)
        if cap and (value_of(body, "max_completion_tokens", int, "a whole number") or 0) > cap:
            body["max_completion_tokens"] = cap

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        messages = plain(body["messages"])
        signed = [m for m in messages if any(is_foreign(d.get("data")) for d in m.get("reasoning_details") or ())]
        for message in signed:
            del message["reasoning_details"]
            message.pop("reasoning_content", None)
            body["messages"] = messages
        return bool(signed)
