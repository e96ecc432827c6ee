"""The envelope that carries a provider's signed reasoning through a client of another format.

Clients keep envelopes in their histories, so every later release must open version 1: base64 of `sseproxy1`
and a JSON list of thoughts. A thought holds its own text, since clients merge or drop what they display.
"""

import base64
from typing import Any

import msgspec

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Fields, check_size, dumps, loads, mentions
from sseproxy.core.model import Thinking

_NAME, _VERSION = b"sseproxy", b"1"
MARK = base64.b64encode(_NAME + _VERSION)[:10].decode()  # how every version starts, in both alphabets


class _Thought(msgspec.Struct, omit_defaults=True):
    issuer: str
    text: str = ""
    signature: str | None = None
    id: str | None = None
    redacted: bool = False


def seal(*thoughts: Thinking) -> str:
    kept = [msgspec.to_builtins(_Thought(t.issuer or "", t.text, t.signature, t.id, t.redacted)) for t in thoughts]
    return base64.b64encode(_NAME + _VERSION + dumps(kept)).decode()


def is_sealed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK)


def holds_envelopes(fields: Fields) -> bool:
    """Whether a body may hold one, without parsing it."""
    mark = MARK.encode()
    return any(mentions(value, mark) for value in fields.values())


def unseal(value: str | None, text: str = "") -> list[Thinking]:
    """The thoughts in an envelope. Any other signature gives one thought that has no known issuer."""
    if value and is_sealed(value):
        try:
            name, _, body = base64.urlsafe_b64decode(value + "==").partition(_VERSION)
            if name == _NAME:
                check_size(body)
                thoughts = msgspec.convert(loads(body), list[_Thought])
                return [Thinking(**msgspec.structs.asdict(thought)) for thought in thoughts]
        except (ValueError, RecursionError, ApiError):
            pass  # a damaged envelope is treated like another provider's signature
    return [Thinking(text=text, signature=value or None)]
