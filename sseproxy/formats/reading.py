"""What the request parsers share: typed bodies with errors that name the field, and media."""

import base64
import mimetypes
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec.inspect import ListType, StructType, Type, UnionType, type_info

from sseproxy.core.errors import ApiError, bad_request
from sseproxy.core.jsontext import Json, present, raw_object
from sseproxy.core.model import Call, Instruction, Media, Message, Part, Request, Text, text_of
from sseproxy.core.profile import SAMPLING
from sseproxy.formats.interfaces import plain

T = TypeVar("T", bound=msgspec.Struct)

_USER_DATA = ("input", "output", "arguments", "args", "response", "parameters")  # objects in which null is a value
_STANDARD_ALPHABET = str.maketrans("-_", "+/")
_PICTURES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
WEB = ("http://", "https://")
_MAX_PATH = 80
_BUCKETS = ("gs://", "s3://")

_type_of = cache(type_info)


class Shape(msgspec.Struct, forbid_unknown_fields=True):
    """An object inside a request. `typed` lists each field that is not declared, so none is lost in silence."""


def loaded(fields: Json, **readers: Callable[[Any], Any]) -> Json:
    """A body's values. A long history has a reader that builds its structs at once, with no dicts in between."""
    return {name: _read(value, readers.get(name, plain)) for name, value in fields.items()}


def _read(value: Any, reader: Callable[[Any], Any]) -> Any:
    try:
        return reader(value)
    except (ValueError, TypeError):  # `typed` then takes it after all, or says what is wrong
        return plain(value)


def typed(body: Json, kind: type[T], dropped: list[str] | None = None) -> T:
    """Adds the unknown fields of each `Shape` to `dropped`. Only a body that has some pays for the search."""
    try:
        return msgspec.convert(body, kind)
    except UnicodeEncodeError:
        raise bad_request("body", "has half a surrogate pair where a number or a name belongs.") from None
    except msgspec.ValidationError as error:
        if str(error).startswith("Object contains unknown field") and dropped is not None:
            return typed(_known(body, _type_of(kind), "", dropped), kind)
        if "got `null`" in str(error) and (filled := _without_nulls(body)) != body:
            return typed(filled, kind, dropped)
        problem, _, path = str(error).partition(" - at `$")
        raise bad_request(path.strip(".`") or "body", f"is not valid: {problem}.") from None


def _known(value: Any, kind: Type, path: str, dropped: list[str]) -> Any:
    """A copy of `value` without the fields that its shapes do not declare."""
    if not value or not isinstance(value, (dict, list)):
        return value
    path = path[-_MAX_PATH:]  # each unknown name repeats it, and blocks may nest deeply
    for option in kind.types if isinstance(kind, UnionType) else (kind,):
        if isinstance(option, ListType) and isinstance(value, list) and not isinstance(value[0], Shape):
            return [_known(each, option.item_type, path, dropped) for each in value]
        if isinstance(option, StructType) and isinstance(value, dict):
            return _known_fields(value, option, path, dropped)
    return value


def _known_fields(value: Json, kind: StructType, path: str, dropped: list[str]) -> Json:
    fields, known = _field_types(kind.cls), {}
    for name, each in value.items():
        if name in fields:
            known[name] = each if type(each) is str else _known(each, fields[name], f"{path}{name}.", dropped)
        elif kind.forbid_unknown_fields and each not in (None, [], {}):
            dropped.append(path + name)
    return known


@cache
def _field_types(kind: type[msgspec.Struct]) -> dict[str, Type]:
    return {field.encode_name: field.type for field in cast(StructType, _type_of(kind)).fields}


def _without_nulls(value: Any, name: str = "") -> Any:
    """Typed clients write every field that they know, the unset ones as null."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    is_schema = name.lower().endswith("schema") and name != "json_schema"  # that one is Chat's wrapper around it
    if not isinstance(value, dict) or is_schema or name in _USER_DATA:
        return value
    return {key: _without_nulls(each, key) for key, each in value.items() if each is not None}


def read_body(data: Json, kind: type[T], refused: Collection[str]) -> tuple[T, Request]:
    """The typed body, and a request that lists all that the type does not know."""
    nested: list[str] = []
    body = typed(data, kind, nested)
    request = new_request(data, body, refused)
    request.dropped += nested
    return body, request


def new_request(body: Json, parsed: msgspec.Struct, refused: Collection[str] = ()) -> Request:
    """A request with its sampling knobs. Fields that `parsed` does not know are refused or noted as dropped."""
    known = ("model", "stream", "stream_options", *parsed.__struct_encode_fields__)
    others = [name for name, value in body.items() if name not in known and value is not None]
    for name in others:
        if name in refused and is_filled(body[name]):
            raise untranslatable(name)
    knobs = {name: getattr(parsed, name, None) for name in SAMPLING}
    return Request(dropped=others, sampling={name: value for name, value in knobs.items() if value is not None})


def is_filled(value: Any) -> bool:
    """Some peers write an absent object with all its fields, each one empty."""
    return any(value.values()) if isinstance(value, dict) else bool(value)


def add_system(request: Request, parts: list[Part]) -> None:
    """Adds system text. Providers take only text there, so instructions with media become a user's turn."""
    if not all(isinstance(part, Text) for part in parts):
        request.messages.append(Message("user", parts))
    elif request.messages:
        request.messages.append(Message("user", [Instruction(text=part.text, cache=part.cache) for part in parts]))
    elif any(part.cache for part in parts):
        request.system += [part.text for part in parts]
        request.system_cache |= {part.text: part.cache for part in parts if part.cache}
    else:
        request.system.append(text_of(parts))


def cache_mark(request: Request, mark: Json | None) -> Json | None:
    """Returns the mark if it is well formed, and notes it as dropped. A renderer that carries it removes the note."""
    if not mark:
        return None
    if mark.get("type") != "ephemeral" or mark.get("ttl") not in (None, "5m", "1h"):
        request.dropped.append("malformed cache_control")
        return None
    request.dropped += ["cache_control", *(f"cache_control.{name}" for name in mark if name not in ("type", "ttl"))]
    return present(type="ephemeral", ttl=mark.get("ttl"))


def text_only(request: Request, modalities: list[str] | None, field: str) -> None:
    """Refuses a request that wants no text, since only text comes back through a translation."""
    wanted = {name.lower() for name in modalities or ()}
    if wanted and "text" not in wanted:
        raise untranslatable(field, "without text")
    request.dropped += [f"{field}: {name}" for name in sorted(wanted - {"text"})]


def untranslatable(field: str, what: str = "") -> ApiError:
    detail = f"({what}) " if what else ""
    return bad_request(field, f"{detail}has no counterpart in the provider's format.")


def choose_tools(request: Request, mode: Any, field: str, modes: Mapping[str, str] | None = None) -> None:
    mode = (modes or {}).get(mode, mode) if isinstance(mode, str) else mode
    if mode not in ("auto", "none", "required"):
        raise untranslatable(field, str(mode))
    request.tool_choice = mode


def choose_tool(request: Request, name: str) -> None:
    """Narrow the choice to a function or, by its name or kind, a hosted tool."""
    hosted = [tool for tool in request.hosted if name in (tool.name, tool.kind)]
    if not hosted or any(tool.name == name for tool in request.tools):
        request.allowed_tools.append(name)
    else:
        hosted[0].forced = True


def inline(mime: str, data: str, field: str, name: str | None = None) -> Part:
    if "-" in data or "_" in data:
        data = data.translate(_STANDARD_ALPHABET)
    if "\n" not in data:
        data += "=" * (-len(data) % 4)
    if not (mime.startswith("text/") or mime == "application/json"):
        return Media(mime=_true_label(mime, data), data=data, name=name, field=field)
    try:
        return Text(text=base64.b64decode(data).decode())
    except ValueError:
        raise bad_request(field, "is not base64 of UTF-8 text.") from None


def _true_label(mime: str, data: str) -> str:
    """Claude refuses a picture whose label is not that of its bytes."""
    with suppress(ValueError):
        head = base64.b64decode(data[:16])
        mime = next((label for label, start in _PICTURES.items() if start.match(head)), mime)
    return "image/jpeg" if mime == "image/jpg" else mime


def check_address(media: Media, schemes: tuple[str, ...] = WEB) -> None:
    """Refuses a file in a bucket that the provider cannot read."""
    if media.url and not media.url.startswith(schemes):
        raise untranslatable(media.field, "a file that is stored with another provider")


def linked(url: str | None, default_mime: str, field: str, name: str | None = None) -> Part:
    """Media from a data:, web or bucket URL. `default_mime` stands when the URL does not tell."""
    if url and url.startswith("data:"):
        head, _, data = url.partition(",")
        if not head.endswith(";base64"):
            raise bad_request(field, "must be a base64 data URL.")
        return inline(head[5:].partition(";")[0] or default_mime, data, field, name)
    if not url or not url.startswith(WEB + _BUCKETS):
        raise untranslatable(field, "a file that is stored with another provider")
    return Media(mime=mime_of(url.partition("?")[0], default_mime), url=url, name=name, field=field)


def image(url: str | None, detail: str | None, field: str) -> Part:
    part = linked(url, "image/jpeg", field)
    if isinstance(part, Media) and detail != "auto":
        part.detail = detail or None
    return part


def attached(data: str | None, field: str, name: str | None) -> Part:
    """A file that is given as a data URL or as bare base64."""
    if data and not data.startswith("data:"):
        return inline(mime_of(name or "", "application/pdf"), data, field, name)
    return linked(data, "application/pdf", field, name)


def mime_of(name: str, default: str) -> str:
    guess = mimetypes.types_map.get(name[name.rfind(".") :].lower(), default)
    return default if default.startswith("image/") and not guess.startswith("image/") else guess


def arguments_of(call: Call) -> Json | msgspec.Raw:
    """A past call's arguments, for a provider that needs an object. Refusing them would refuse every later turn."""
    if not call.text.strip():
        return {}
    return raw_object(call.text) or {"invalid_arguments": call.text}
