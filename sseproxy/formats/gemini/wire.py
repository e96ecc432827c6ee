"""Gemini's routes and errors, with those of Vertex and Cloud Code, and Google's spellings of fields and schemas."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from sseproxy.core.errors import ApiError, bad_request
from sseproxy.core.jsontext import Fields, Json, present, without
from sseproxy.core.profile import Quirks
from sseproxy.formats.interfaces import ClientRequest, Wire, count, fields_of, plain, value_of

UNSIGNED = "skip_thought_signature_validator"  # Google's stand-in for a call that Gemini did not make

_VERBS: dict[str, str] = {
    "generateContent": "generate",
    "streamGenerateContent": "generate",
    "countTokens": "count",
    "embedContent": "embed",
    "batchEmbedContents": "embed",
}
_AMOUNTS = frozenset(("thinkingBudget", "thinkingLevel"))
_VERB = f":<any({','.join(_VERBS)}):verb>"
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
    paths: ClassVar[Collection[str]] = (f"/models/<model:model>{_VERB}",)
    operations = _VERBS
    embeddings = "gemini"
    client_mark = "x-goog-api-key"
    own_paths = re.compile("/v1(beta|alpha|internal)|/publishers/|/models/.*:[a-z]+[A-Z]")
    history_field = "contents"
    overflow_mark = "exceeds the maximum number of tokens"
    context_field = "inputTokenLimit"
    count_field = "totalTokens"
    tool_name = re.compile(r"[A-Za-z_][\w.:-]{0,63}", re.ASCII)
    call_id = re.compile(r".+", re.DOTALL)
    unique_call_ids = False
    object_arguments = True
    streams_arrays = True
    takes_call_ids = True
    search_options: tuple[str, ...] = ()
    enveloped = False

    def operation(self, route: Mapping[str, str]) -> str:
        return self.operations[route["verb"]]

    def read(self, route: Mapping[str, str], query: Mapping[str, str], fields: Fields) -> ClientRequest:
        stream = route["verb"] == "streamGenerateContent"
        return ClientRequest(
            operation=self.operation(route),
            model=route.get("model", ""),
            stream=stream,
            fields=fields,
            choices=count(_generation_config(fields)[1], "candidateCount") or 1,
            array=stream and query.get("alt") != "sse",
            route=dict(route),
        )

    def output_limit(self, fields: Fields) -> int:
        config = _generation_config(fields)[1]
        return max(count(config, "maxOutputTokens"), count(config, "max_output_tokens"))

    def cap_output(self, body: Json, cap: int | None, quirks: Quirks) -> None:
        field, config = _generation_config(body) if cap else ("", {})
        for name in ("maxOutputTokens", "max_output_tokens"):
            if cap and count(config, name) > cap:
                body[field] = config | {name: cap}

    def apply_quirks(self, body: Json, quirks: Quirks) -> list[str]:
        """A budget and a level together are refused, so the one that `extra_body` sets replaces the other."""
        configured = quirks.extra_body.get("generationConfig", {}).get("thinkingConfig", {}).keys() & _AMOUNTS
        if len(configured) != 1:
            return []
        config, [other] = body["generationConfig"], _AMOUNTS - configured
        if other not in config["thinkingConfig"]:
            return []
        body["generationConfig"] = config | {"thinkingConfig": without(config["thinkingConfig"], other)}
        return [other]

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
    paths = tuple(
        f"{place}/publishers/<any(google):publisher>/models/<model:model>{_VERB}"
        for place in ("", "/projects/<project>/locations/<location>")
    )
    takes_call_ids = False
    search_options = ("blocked_domains",)


class CloudCodeWire(GeminiWire):
    name = "cloudcode"
    paths = (f"/v1internal{_VERB}",)
    enveloped = True

    def read(self, route: Mapping[str, str], query: Mapping[str, str], fields: Fields) -> ClientRequest:
        inner = fields_of(fields.get("request", b""), "request")
        asked = super().read(route, query, inner)
        model = value_of(fields, "model", str, "a string") or value_of(inner, "model", str, "a string")
        if not model:
            raise bad_request("model", "is required.")
        return replace(asked, model=model.removeprefix("models/"), envelope=without(fields, "request"))


def counted(body: Json) -> Json:
    """The request whose tokens a countTokens body asks for."""
    inner = value_of(body, "generateContentRequest", dict, "an object")
    return inner or value_of(body, "generate_content_request", dict, "an object") or body


def vouch_for_first_call(parts: list[Json]) -> None:
    first = next((part for part in parts if "functionCall" in part or "function_call" in part), None)
    if first and "thought_signature" not in first:
        first.setdefault("thoughtSignature", UNSIGNED)


def _generation_config(body: Json) -> tuple[str, Json]:
    field = "generation_config" if "generation_config" in body else "generationConfig"
    return field, value_of(body, field, dict, "an object") or {}


_USER_DATA = frozenset(
    ("args", "response", "parameters", "schema", "labels", "properties", "defs", "example", "default")
)
_LISTS = frozenset(("contents", "parts", "tools", "functionDeclarations"))  # one item may stand alone
_WHOLE_NUMBERS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")


def camel_case(value: Any) -> Any:
    """Respell Google's own field names. Names that the user chose stay as they are."""
    if isinstance(value, list):
        return [camel_case(each) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for name, each in value.items():
        name = _camel(name)
        if name in _LISTS and isinstance(each, dict):
            each = [each]
        fields[name] = each if name in _USER_DATA or name.endswith("Schema") else camel_case(each)
    return fields


def either_schema(standard: Json | None, googles: Json | None) -> Any:
    """Gemini CLI writes Google's dialect, with its upper-case types, in the fields for JSON Schema too."""
    if standard and not str(standard.get("type", "")).isupper():
        return standard
    return json_schema(standard or googles)


def json_schema(schema: Any) -> Any:
    """Google's `Schema` as JSON Schema."""
    if not isinstance(schema, dict):
        return schema
    result: Json = {}
    for name, value in present(**schema).items():  # to Google, null means unset
        name = {"defs": "$defs", "ref": "$ref"}.get(name, _camel(name))
        if name in ("properties", "$defs") and isinstance(value, dict):
            value = {key: json_schema(each) for key, each in value.items()}
        elif name in ("items", "additionalProperties", "anyOf", "oneOf", "allOf", "prefixItems"):
            value = list(map(json_schema, value)) if isinstance(value, list) else json_schema(value)
        elif isinstance(value, str):
            value = _scalar(name, value)
        result[name] = value
    result.pop("propertyOrdering", None)
    if result.get("type") == "type_unspecified":
        del result["type"]
    if result.pop("nullable", False):
        _allow_null(result)
    return result


def _scalar(name: str, value: str) -> str | int:
    if name in _WHOLE_NUMBERS and re.fullmatch("[0-9]{1,18}", value):
        return int(value)
    if name == "$ref":
        return value.replace("#/defs/", "#/$defs/")
    return value.lower() if name == "type" else value


def _allow_null(schema: Json) -> None:
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]
    for name, null in (("anyOf", {"type": "null"}), ("enum", None)):
        if isinstance(schema.get(name), list):
            schema[name] = [*schema[name], null]


def _camel(name: str) -> str:
    return re.sub("_([a-z])", lambda found: found[1].upper(), name) if "_" in name else name
