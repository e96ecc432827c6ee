"""Reads the values of a configuration: TOML tables as typed structs, and variables. Errors name the key and the fix."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from io import StringIO
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sseproxy.config.schema import Server
from sseproxy.core.errors import ConfigError

T = TypeVar("T", bound=msgspec.Struct)

_TOML_WORDS = {"str": "text in quotes", "int": "a whole number", "float": "a number", "bool": "true or false",
               "array": "a list", "object": "a table"}  # fmt: skip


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


def variables(server: Server, folder: Path, own: Mapping[str, str]) -> dict[str, str]:
    """Returns the process's variables, laid over those of `env_file`.

    An empty variable counts as unset, since that is how Compose passes on one that it lacks.
    """
    found = [*_from_file(server, folder).items(), *own.items()]
    return {name: value.strip() for name, value in found if value and value.strip()}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise ConfigError("is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ConfigError(f"cannot be read ({error}); check the path") from None


def _in_toml_words(types: re.Match[str]) -> str:
    return " or ".join(_TOML_WORDS.get(name, name) for name in types[1].split(" | ") if name != "null")


def _from_file(server: Server, folder: Path) -> Mapping[str, str | None]:
    if server.env_file is None:
        return {}
    from dotenv import dotenv_values

    path = folder / os.path.expanduser(server.env_file)  # noqa: PTH111 (Path raises for an unknown user)
    try:
        return dotenv_values(stream=StringIO(read_text(path)))
    except ConfigError as error:
        raise ConfigError(f"server.env_file: {server.env_file} {error}") from None
