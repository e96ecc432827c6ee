"""Our tables as TOML, laid out as in the manual."""

import json
import re
from typing import Any

from sseproxy.core.jsontext import Json

_OF_TABLES = ("providers", "keys", "prices")


def as_toml(tables: dict[str, Json]) -> str:
    blocks = []
    for name, table in tables.items():
        if name in _OF_TABLES:
            blocks += [_block(f"{name}.{_key(each)}", entry) for each, entry in table.items()]
        elif table:
            blocks.append(_block(name, table))
    return "\n".join(blocks)


def _block(heading: str, table: Json) -> str:
    return f"[{heading}]\n" + "".join(f"{_key(name)} = {_value(value)}\n" for name, value in table.items())


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(name)} = {_value(each)}" for name, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
