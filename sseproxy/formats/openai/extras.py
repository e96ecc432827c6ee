"""Gathers, chunk by chunk, the fields of a Chat Completions reply that have no neutral form."""

from typing import Any

from sseproxy.core.jsontext import Json

_GROWING = ("text", "summary", "data", "transcript", "arguments")  # strings that arrive in pieces


class _Pieces(list[str]):
    """A string that is still growing. Adding to a real one would copy it for each chunk."""


def merge(into: Json, piece: Json) -> None:
    for name, value in piece.items():
        before = into.get(name)
        if name in _GROWING and isinstance(value, str) and isinstance(before, str):
            into[name] = _Pieces((before, value))
        elif isinstance(value, str) and isinstance(before, _Pieces):
            before.append(value)
        elif isinstance(value, dict) and isinstance(before, dict):
            merge(before, value)
        elif isinstance(value, list) and type(before) is list:
            _extend(before, value)
        elif value or not before:
            into[name] = value


def joined(value: Any) -> Any:
    """What `merge` gathered, as plain JSON."""
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, list):
        return list(map(joined, value))
    return {name: joined(each) for name, each in value.items()} if isinstance(value, dict) else value


def _extend(items: list[Any], more: list[Any]) -> None:
    for item in more:
        last = items[-1] if items and isinstance(items[-1], dict) and isinstance(item, dict) else {}
        if last.get("type") in ("reasoning.text", "reasoning.summary") and all(
            last.get(name) == item.get(name) for name in ("type", "index")
        ):
            merge(last, item)
        else:
            items.append(item)
