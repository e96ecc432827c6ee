"""Addresses, errors and frame meanings of the Gemini family."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from sseproxy.errors import ApiError, bad_request
from sseproxy.formats.base import VERSION, Ask, Operation, Signal, Watcher, Wire, count, fields_of, plain, value_of
from sseproxy.jsontext import Fields, Json, present, without
from sseproxy.quirks import Quirks
from sseproxy.record import Tokens

UNSIGNED = "skip_thought_signature_validator"  # Google's stand-in for a call that Gemini did not make

_VERBS: dict[str, Operation] = {
    "generateContent": "generate",
    "streamGenerateContent": "generate",
    "countTokens": "count",
    "embedContent": "embed",
    "batchEmbedContents": "embed",
}
_VERB = f":(?P<verb>{'|'.join(_VERBS)})"
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
    529: "UNAVAILABLE",
}


class GeminiWire(Wire):
    name = family = "gemini"
    route = re.compile(f"{VERSION}/models/(?P<model>.+){_VERB}", re.DOTALL)
    key_header = "x-goog-api-key"
    client_mark = "x-goog-api-key"
    own_paths = re.compile("/v1(beta|alpha|internal)|/publishers/|/models/.*:[a-z]+[A-Z]")
    history_field = "contents"
    overflow_mark = "exceeds the maximum number of tokens"
    count_field = "totalTokens"
    tool_name = re.compile(r"[A-Za-z_][\w.:-]{0,63}", re.ASCII)
    call_id = re.compile(r".+", re.DOTALL)
    unique_call_ids = False
    object_arguments = True
    streams_arrays = True
    takes_call_ids = True
    enveloped = False

    def read(self, route: re.Match[str], query: Mapping[str, str], fields: Fields) -> Ask:
        parts = {name: value for name, value in route.groupdict().items() if value}
        stream = parts["verb"] == "streamGenerateContent"
        ask = Ask(operation=_VERBS[parts["verb"]], model=parts.get("model", ""), stream=stream, fields=fields)
        ask.array, ask.route = stream and query.get("alt") != "sse", parts
        ask.choices = count(_generation_config(fields)[1], "candidateCount") or 1
        return ask

    def path(self, ask: Ask, model: str, stream: bool, quirks: Quirks) -> str | None:
        if ask.operation == "embed" and not ask.route:
            return None
        verb = {"generate": "generateContent", "count": "countTokens"}.get(ask.operation) or ask.route["verb"]
        if stream:
            verb = "streamGenerateContent" if ask.array else "streamGenerateContent?alt=sse"
        return f"{self._resource(ask, quote(model.removeprefix('models/'), safe='@'), quirks)}:{verb}"

    def _resource(self, ask: Ask, model: str, quirks: Quirks) -> str:
        asked = ask.route.get("version")
        return f"/{asked if asked in ('v1', 'v1alpha') and 'vertex' not in ask.route else 'v1beta'}/models/{model}"

    def address(self, body: Json, ask: Ask, model: str, stream: bool, quirks: Quirks) -> Json:
        named = {"model": f"models/{model.removeprefix('models/')}"}
        if ask.operation == "count" and body.keys() - {"contents", "model"}:
            return {"generateContentRequest": counted(body) | named}  # the only place for tools and system text
        if ask.operation == "embed" and "requests" in body:
            body["requests"] = [each | named for each in plain(body["requests"])]
        return body | named if "model" in body else body

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        field, config = _generation_config(body) if cap else ("", {})
        for name in ("maxOutputTokens", "max_output_tokens"):
            if cap and count(config, name) > cap:
                body[field] = config | {name: cap}

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        contents, found = plain(body.get("contents")) or [], False
        for content in contents:
            parts = content.get("parts") or []
            signed = [(p, n) for p in parts for n in ("thoughtSignature", "thought_signature") if is_foreign(p.get(n))]
            for part, name in signed:
                del part[name]
            if signed:
                found, body["contents"] = True, contents
                content["parts"] = [p for p in parts if p != {"text": ""} and not p.get("thought")] or parts
                vouch_for_first_call(parts)
        return found

    def error_body(self, error: ApiError) -> Json:
        name = _STATUS_NAMES.get(error.status, "INVALID_ARGUMENT" if error.status < 500 else "INTERNAL")
        message = error.message
        if error.overflow and self.overflow_mark not in message:
            message = f"The input token count {self.overflow_mark} allowed: {message}"
        return {"error": {"code": error.status, "message": message, "status": name}}

    def is_error_body(self, data: Json, status: int) -> bool:
        error = data.get("error")
        return len(data) == 1 and isinstance(error, dict) and error.get("code") == status and bool(error.get("message"))

    def model_entry(self, name: str) -> Json:
        methods = ["generateContent", "countTokens"]
        return {"name": f"models/{name}", "displayName": name, "supportedGenerationMethods": methods}

    def model_list(self, entries: list[Json]) -> Json:
        return {"models": entries}


class VertexWire(GeminiWire):
    name = "vertex"
    route = re.compile(
        f"{VERSION}(/projects/[^/]+/locations/[^/]+)?/(?P<vertex>publishers)/google/models/(?P<model>.+){_VERB}",
        re.DOTALL,
    )
    takes_call_ids = False

    def _resource(self, ask: Ask, model: str, quirks: Quirks) -> str:
        """The project is the operator's, like the credentials, whichever one the client named."""
        version = "v1beta1" if ask.route.get("version") in ("v1beta", "v1beta1") else "v1"
        place = f"/projects/{quote(quirks.project)}/locations/{quote(quirks.location)}" if quirks.project else ""
        return f"/{version}{place}/publishers/google/models/{model}"

    def address(self, body: Json, ask: Ask, model: str, stream: bool, quirks: Quirks) -> Json:
        return without(counted(body) if ask.operation == "count" else body, "model")


class CloudCodeWire(GeminiWire):
    name = "cloudcode"
    route = re.compile(f"(/v1)?/v1internal{_VERB}")
    key_header = "authorization"
    enveloped = True

    def read(self, route: re.Match[str], query: Mapping[str, str], fields: Fields) -> Ask:
        inner = fields_of(fields.get("request", b""), "request")
        ask = super().read(route, query, inner)
        model = value_of(fields, "model", str, "a string") or value_of(inner, "model", str, "a string")
        if not model:
            raise bad_request("model", "is required.")
        ask.model, ask.envelope = model.removeprefix("models/"), without(fields, "request")
        return ask

    def _resource(self, ask: Ask, model: str, quirks: Quirks) -> str:
        return "/v1internal"

    def address(self, body: Json, ask: Ask, model: str, stream: bool, quirks: Quirks) -> Json:
        if ask.operation == "count":
            return {"request": counted(body) | {"model": f"models/{model}"}}
        return {**(ask.envelope or {}), **present(project=quirks.project), "model": model, "request": body}


class GeminiWatcher(Watcher):
    ends_on_close = True

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._open: set[int] = set()
        self._finished: set[int] = set()
        self._usage: Json = {}
        self._finish: Json | None = None

    def frame(self, data: Json) -> Signal:
        if data.get("error") or (data := unwrapped(data)).get("error"):
            return Signal.ERROR
        if (usage := data.get("usageMetadata")) and usage != self._usage:
            self._count(usage)
        if "promptFeedback" in data and (data["promptFeedback"] or {}).get("blockReason"):
            return Signal.FINISH
        if data == self._finish:
            return Signal.STRAY
        said = False
        for candidate in data.get("candidates") or ():
            index = candidate.get("index") or 0
            if finish_reason(candidate):
                self._finished.add(index)
                self._open.discard(index)
                self._finish = data
            elif index not in self._finished:
                self._open.add(index)
            parts = (candidate.get("content") or {}).get("parts") or ()
            said = said or self._finish is data or any(any(part.values()) for part in parts)
        if not said:
            return Signal.OPENING
        return Signal.OUTPUT if self._open or len(self._finished) < self.choices else Signal.FINISH

    def body(self, data: Json) -> Signal:
        signal = self.frame(data)
        if signal is Signal.ERROR:
            return signal
        return Signal.END if signal is Signal.OPENING else Signal.LAST

    def _count(self, usage: Json) -> None:
        self._usage = usage
        if "promptTokenCount" in usage or "candidatesTokenCount" in usage:
            thoughts = count(usage, "thoughtsTokenCount")
            self.tokens = Tokens(
                input=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
                output=count(usage, "candidatesTokenCount") + thoughts,
                cached=count(usage, "cachedContentTokenCount"),
                reasoning=thoughts,
            )


def unwrapped(data: Json) -> Json:
    """A reply without its Cloud Code envelope, if it has one."""
    return data["response"] if isinstance(data.get("response"), dict) else data


def counted(body: Json) -> Json:
    """The request whose tokens a countTokens body asks for."""
    inner = value_of(body, "generateContentRequest", dict, "an object")
    return inner or value_of(body, "generate_content_request", dict, "an object") or body


def finish_reason(candidate: Json) -> str | None:
    reason = candidate.get("finishReason")
    return None if reason == "FINISH_REASON_UNSPECIFIED" else reason


def vouch_for_first_call(parts: list[Json]) -> None:
    first = next((part for part in parts if "functionCall" in part or "function_call" in part), None)
    if first and "thought_signature" not in first:
        first.setdefault("thoughtSignature", UNSIGNED)


def _generation_config(body: Json) -> tuple[str, Json]:
    field = "generation_config" if "generation_config" in body else "generationConfig"
    return field, value_of(body, field, dict, "an object") or {}
