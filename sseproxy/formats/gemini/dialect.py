"""Google's spellings: fields in either case style, and its own schema language."""

import re
from typing import Any

from sseproxy.core.jsontext import Json, present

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
