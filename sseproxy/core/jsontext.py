"""JSON in and out.

msgspec is quick but refuses what real peers send, such as half a surrogate pair at the edge of a delta or a
log-probability of -Infinity. Such a text goes through the standard library, which keeps those values.
"""

import json
from typing import Any

import msgspec

Json = dict[str, Any]
Fields = dict[str, msgspec.Raw]  # an object whose values keep their bytes

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(Fields).decode
_encode = msgspec.json.Encoder().encode


def loads(text: bytes | str | msgspec.Raw) -> Any:
    try:
        return _decode(text)
    except ValueError:
        return json.loads(text if isinstance(text, str) else str(text, "utf-8", "replace"))


def split_object(text: bytes | msgspec.Raw) -> Fields:
    try:
        return _decode_fields(text)
    except ValueError:
        if not isinstance(value := loads(text), dict):
            raise
        return {name: msgspec.Raw(dumps(each)) for name, each in value.items()}


def dumps(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=loads).encode()


def as_text(value: Any) -> str:
    return dumps(value).decode()


def as_object(text: bytes | str | msgspec.Raw) -> Json | None:
    """The object that `text` spells, or None if it is anything else."""
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return None
    return value if type(value) is dict else None


def present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without(data: Json, *names: str) -> Json:
    return {name: value for name, value in data.items() if name not in names}
