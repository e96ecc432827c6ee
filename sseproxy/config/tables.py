"""Turns one TOML table into its typed form, with errors that name the key and the fix."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from sseproxy.core.errors import ConfigError

T = TypeVar("T", bound=msgspec.Struct)

_TOML_WORDS = {"str": "text in quotes", "int": "a whole number", "float": "a number", "bool": "true or false",
               "array": "a list", "object": "a table"}  # fmt: skip


def as_table(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where}: must be a table; write its keys under a [{where}] line")
    return value


def refuse_unknown(table: Mapping[str, Any], known: Collection[str], prefix: str = "") -> None:
    for key in table:
        if key not in known:
            raise ConfigError(f"{prefix}{key}: unknown key; {nearest(str(key), known, 'remove it, or use')}")


def nearest(word: str, known: Collection[str], otherwise: str = "use") -> str:
    near = difflib.get_close_matches(word, known, 1)
    return f"did you mean {near[0]}?" if near else f"{otherwise} one of {', '.join(known)}"


def typed(value: Any, kind: type[T], where: str) -> T:
    table = as_table(value, where)
    refuse_unknown(table, kind.__struct_fields__, f"{where}.")
    for field in msgspec.structs.fields(kind):
        if field.required and field.name not in table:
            raise ConfigError(f"{where}.{field.name}: missing; add it under [{where}]")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        problem = re.sub(r"`([\w |]+)`", _in_toml_words, problem)
        raise ConfigError(f"{where}{path.rstrip('`')}: {problem[0].lower()}{problem[1:]}") from None


def _in_toml_words(types: re.Match[str]) -> str:
    return " or ".join(_TOML_WORDS.get(name, name) for name in types[1].split(" | ") if name != "null")
