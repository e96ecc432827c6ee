"""Gives each conversation a fixed order of targets and keys, so that it keeps hitting one prompt cache.

Each choice gets a score from a hash of the conversation's opening. That needs no state, so every worker and
machine agrees, and a choice that fails moves only its own conversations.
"""

import secrets
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b, shake_128
from math import inf, log
from typing import Any

import msgspec

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import dumps, loads


class Conversation:
    def __init__(self, history: msgspec.Raw | None) -> None:
        self._history = history

    def rank(self, keys: tuple[str, ...]) -> Sequence[str | None]:
        if len(keys) < 2:
            return keys or (None,)
        return sorted(keys, key=self._hash)

    def spread(self, targets: tuple[str, ...], weights: tuple[float, ...]) -> tuple[str, ...]:
        """Each target comes first for its share of all conversations. Those of weight 0 come last, as listed."""
        draws = struct.unpack(f"<{len(targets)}I", shake_128(self._identity).digest(4 * len(targets)))
        waits = [
            -log((draw + 1) / 2**32) / weight if weight else inf for draw, weight in zip(draws, weights, strict=True)
        ]
        return tuple(targets[place] for place in sorted(range(len(targets)), key=waits.__getitem__))

    @cached_property
    def _identity(self) -> bytes:
        """A request that is no conversation has no cache to keep warm, so it goes anywhere."""
        opening = _opening(self._history) if self._history else b""
        return blake2b(opening).digest() if opening else secrets.token_bytes(16)

    def _hash(self, name: str) -> bytes:
        return blake2b(self._identity + name.encode()).digest()


def _opening(history: msgspec.Raw) -> bytes:
    """The first user message's words. Later turns repeat them, but move cache marks and change its shape."""
    with suppress(ApiError, ValueError, AttributeError, RecursionError):
        if isinstance(prompt := msgspec.json.decode(history, type=str | list[msgspec.Raw]), str):
            return dumps([prompt])
        for turn in map(loads, prompt):
            if turn.get("role") == "user":
                return dumps(list(_words(turn)))
    return b""


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _words(each)
    elif isinstance(value, dict):
        yield from _words([value.get(name) for name in ("text", "content", "parts")])
