"""Addresses, errors and frame meanings of Chat Completions."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from sseproxy.errors import ApiError
from sseproxy.formats.base import VERSION, Ask, Signal, Watcher, Wire, count, plain, value_of
from sseproxy.formats.reading import is_filled
from sseproxy.jsontext import Fields, Json
from sseproxy.quirks import Quirks
from sseproxy.record import Tokens

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class OpenAIWire(Wire):
    """What OpenAI's two formats share."""

    passed_headers = ("openai-beta", "x-client-request-id")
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
    paths = {"generate": "/chat/completions", "embed": "/embeddings"}
    history_field = "messages"
    limit_field = "max_tokens"
    call_id = re.compile(r".{1,40}", re.DOTALL)
    unique_call_ids = False

    def read(self, route: re.Match[str], query: Mapping[str, str], fields: Fields) -> Ask:
        ask = super().read(route, query, fields)
        options = value_of(fields, "stream_options", dict, "an object") or {}
        ask.wants_usage = options.get("include_usage") is True
        ask.choices = value_of(fields, "n", int, "a whole number") or 1
        return ask

    def address(self, body: Json, ask: Ask, model: str, stream: bool, quirks: Quirks) -> Json:
        options = plain(body.get("stream_options")) or {}
        if not stream:
            body.pop("stream_options", None)
        elif options.get("include_usage") is not True:
            body["stream_options"] = options | {"include_usage": True}
        return super().address(body, ask, model, stream, quirks)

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


class ChatWatcher(Watcher):
    ends_on_done = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._calling: set[int] = set()
        self._latest: Json = {}

    def frame(self, data: Json) -> Signal:
        if usage := data.get("usage") or ("x_groq" in data and data["x_groq"].get("usage")):
            self.tokens = _tokens(usage)
        choices = data.get("choices")
        if data.get("error") or (choices is None and ("message" in data or "detail" in data)):
            return Signal.ERROR
        said = False
        for choice in choices or ():
            index, delta = choice.get("index") or 0, choice.get("delta") or choice.get("message") or {}
            if delta.get("tool_calls"):
                self._calling.add(index)
            if reason := choice.get("finish_reason"):
                if reason == "error":
                    return Signal.ERROR
                self._finished.add(index)
                self._open.discard(index)
            elif index not in self._finished:
                self._open.add(index)
            if reason or delta.get("content") or any(is_filled(v) for name, v in delta.items() if name != "role"):
                said, self._latest = True, data
        if not said and not (self._finished and self._open):
            return Signal.OPENING
        return Signal.OUTPUT if self._open or len(self._finished) < self.choices else Signal.FINISH

    def body(self, data: Json) -> Signal:
        if self.frame(data) is Signal.ERROR:
            return Signal.ERROR
        return Signal.LAST if data.get("choices") else Signal.END

    def missing_finish(self) -> Json | None:
        choices: list[Json] = [
            {"index": index, "delta": {}, "finish_reason": "tool_calls" if index in self._calling else "stop"}
            for index in self._open
        ]
        head: Json = {name: self._latest[name] for name in ("id", "object", "created", "model") if name in self._latest}
        return {**head, "choices": choices} if choices else None


def _tokens(usage: Json) -> Tokens:
    details = usage.get("prompt_tokens_details")
    tokens = Tokens(
        input=count(usage, "prompt_tokens"),
        output=count(usage, "completion_tokens"),
        cached=count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
        cache_write=count(details, "cache_write_tokens"),
        reasoning=count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )
    if count(usage, "total_tokens") == tokens.input + tokens.output + tokens.reasoning:
        tokens.output += tokens.reasoning  # xAI counts reasoning beside the completion, not in it
    return tokens
