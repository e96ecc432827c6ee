"""How one provider's reply is to reach one client."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from sseproxy.core.events import Editor
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format
from sseproxy.framing.deframer import AnyDeframer
from sseproxy.framing.frame import Deframer, Shape

if TYPE_CHECKING:
    from sseproxy.gate.converters import Converter


class ReplyPlan(Struct, kw_only=True, frozen=True):
    asked: ClientRequest
    client: Format
    upstream: Format
    same_family: bool  # what only that family knows may pass
    asked_stream: bool  # of the provider
    max_event_bytes: int
    max_folded_bytes: int
    classifier: Callable[[ReplyPlan], Classifier]
    converter: Callable[[ReplyPlan, Shape], type[Converter]]  # chosen when the reply's shape is known
    deframer: type[Deframer] = AnyDeframer
    editors: tuple[Callable[[], Editor], ...] = ()  # for a reply that is rebuilt
    issuer: str = ""  # who signs the reply's reasoning
