"""The markups in which model families write tool calls. A server that fails to parse one hands it on as text."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from sseproxy.core.jsontext import Json, as_object

MAX_OPENINGS = 100  # that are looked at in one text, which keeps the search linear


class Family(NamedTuple):
    head: re.Pattern[str]  # has the tool's `name`, unless the JSON after it does
    key: re.Pattern[str]  # opens one argument; the arguments may also be a JSON object
    value_end: re.Pattern[str]


def _family(head: str, key: str = "(?!)", value_end: str = "(?!)") -> Family:
    return Family(re.compile(head + r"\s*"), re.compile(key), re.compile(value_end + r"\s*"))


_NAME = r"(?P<name>[\w.-]{1,200})"
_KEY = r"(?P<key>[^<>\"\n]{1,200})"
_BAR = "[|\uff5c]{1,2}"
_DSML = f"(?:{_BAR}DSML{_BAR} ?)?"

FAMILIES = {
    "Hermes": _family(r"<tool_call>(?=\s*\{)"),
    "GLM": _family(rf"<tool_call>\s*{_NAME}", rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>", "</arg_value>"),
    "Qwen3-Coder, Llama": _family(f"<function={_NAME}>", f"<parameter={_KEY}>\n?", "\n?</parameter>"),
    "DeepSeek, MiniMax": _family(
        f'<{_DSML}invoke name="{_NAME}">',
        f'<{_DSML}parameter name="{_KEY}"(?: string="(?P<is_string>true|false)")?>',
        f"</{_DSML}parameter>",
    ),
    "DeepSeek V3": _family(f"<{_BAR}tool▁call▁begin{_BAR}>{_NAME}<{_BAR}tool▁sep{_BAR}>"),
    "Mistral": _family(rf"\[TOOL_CALLS\] ?{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?"),
    "Kimi": _family(rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>"),
    "gpt-oss": _family(rf"<\|channel\|>\w+ to=functions\.{_NAME} ?(?:<\|constrain\|>)?(?:json)?<\|message\|>"),
    "Gemma": _family(rf"(?:<\|tool_call>|<start_function_call>)call:{_NAME}"),
}
# Every head and every wrapper begins with one of these.
OPENINGS = ("<tool_call", "<function", "<start_function", "<invoke", "<minimax:", "<|", "<\uff5c", "[TOOL_CALLS]")
OPENING = re.compile("|".join(map(re.escape, OPENINGS)))

_TAGS = f"{_DSML}(?:minimax:)?(?:tool_calls?|function_calls|function|invoke)>"
_CLOSER = re.compile(
    rf"</{_TAGS}|<{_BAR}(?:tool.calls?.(?:section.)?end|call){_BAR}>|<tool_call\|>|<end_function_call>"
)
_WRAPPER = re.compile(
    rf"(?:{_CLOSER.pattern}|<{_TAGS}|<{_BAR}tool.calls.(?:section.)?begin{_BAR}>|<\|start\|>assistant)\s*"
)
_NAME_IN_JSON = re.compile(rf'\{{\s*"name"\s*:\s*"{_NAME}"')
_decode_start = json.JSONDecoder().raw_decode


class Untyped(str):
    """A value whose type only the tool's schema tells."""


class WrittenCall(NamedTuple):
    name: str
    arguments: Json | None  # None if they are not whole


class Markup(NamedTuple):
    start: int
    calls: list[WrittenCall]


def ending_markup(text: str) -> Markup | None:
    """The calls that `text` ends on, unless they stand in a code block or a quotation."""
    position = 0
    for opening in islice(OPENING.finditer(text), MAX_OPENINGS):
        start = opening.start()
        if start < position or _is_quoted(text, start):
            continue
        calls, position = _read_calls(text, start)
        if calls and position == len(text):
            is_whole = calls[-1].arguments is not None
            return Markup(start, calls) if is_whole or not _line_before(text, start).strip() else None
    return None


def is_tag(text: str) -> bool:
    """Whether `text` has a tag that opens or closes a call."""
    return bool(_WRAPPER.search(text))


def typed(arguments: Json, schema: Json | None) -> Json:
    properties = (schema or {}).get("properties")
    schemas = properties if isinstance(properties, dict) else {}
    return {key: _typed(value, schemas.get(key)) for key, value in arguments.items()}


def _typed(value: Any, schema: Any) -> Any:
    if not isinstance(value, Untyped):
        return value
    if not isinstance(schema, dict) or _allows_string(schema):
        return str(value)
    return _parsed(value.lower() if value in ("True", "False") else str(value))


def _allows_string(schema: Json) -> bool:
    unions = [schema[name] for name in ("anyOf", "oneOf") if isinstance(schema.get(name), list)]
    options = [schema, *(each for union in unions for each in union if isinstance(each, dict))]
    return any("string" in str(each.get("type")) for each in options)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return text


def _is_quoted(text: str, start: int) -> bool:
    line = _line_before(text, start)
    in_code_block = any(text.count(fence, 0, start) % 2 for fence in ("```", "~~~"))
    is_set_off = line.lstrip().startswith(">") or line.startswith(("    ", "\t"))
    return in_code_block or is_set_off or line.count("`") % 2 == 1 or line.endswith(('"', "'", "“"))


def _line_before(text: str, start: int) -> str:
    return text[text.rfind("\n", 0, start) + 1 : start]


def _read_calls(text: str, position: int) -> tuple[list[WrittenCall], int]:
    """Reads calls and their wrappers. Returns the calls, and where something else begins."""
    calls = []
    while True:
        heads = ((family, head) for family in FAMILIES.values() if (head := family.head.match(text, position)))
        if found := next(heads, None):
            call, position = _read_call(text, *found)
            if not call:
                return [], position
            calls.append(call)
        elif wrapper := _WRAPPER.match(text, position):
            position = wrapper.end()
        elif text[position : position + 1].isspace():
            position += 1
        else:
            return calls, position


def _read_call(text: str, family: Family, head: re.Match[str]) -> tuple[WrittenCall | None, int]:
    name, position = head.groupdict().get("name"), head.end()
    if text.startswith("{", position) or not name:
        return _read_json(text, position, name)
    arguments: Json = {}
    while key := family.key.match(text, position):
        if not (end := family.value_end.search(text, key.end())):
            return WrittenCall(name, None), _end_of_broken(text, position)
        value, is_string = text[key.end() : end.start()], key.groupdict().get("is_string")
        if is_string:
            arguments[key["key"]] = value if is_string == "true" else _parsed(value)
        else:
            arguments[key["key"]] = Untyped(value)
        position = end.end()
    is_call = arguments or _CLOSER.match(text, position)  # a head alone may be a mention
    return WrittenCall(name, arguments) if is_call else None, position


def _read_json(text: str, position: int, name: str | None) -> tuple[WrittenCall | None, int]:
    try:
        value, end = _decode_start(text, position)
    except (ValueError, RecursionError):
        named = _NAME_IN_JSON.match(text, position)
        name = name or (named["name"] if named else None)
        return WrittenCall(name, None) if name else None, _end_of_broken(text, position)
    if not name:
        name, given = value.get("name"), value.get("arguments", value.get("parameters", {}))
        value = as_object(given) if isinstance(given, str) else given
    if not isinstance(name, str):
        return None, end
    return WrittenCall(name, value if isinstance(value, dict) else None), end


def _end_of_broken(text: str, position: int) -> int:
    closer = _CLOSER.search(text, position)
    return closer.start() if closer else len(text)
