"""Tool names and call ids that a provider accepts. Each alias is a pure function of its original."""

import re

from msgspec.structs import replace

from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event
from sseproxy.core.model import Call, Request, Result, Tool, qualified
from sseproxy.core.patterns import matches
from sseproxy.formats.ids import SHORT_ID, digest
from sseproxy.formats.interfaces import Destination, Wire

_NAMED_ID = r"functions\.[\w.-]+:\d+"


class Aliases:
    def __init__(self, wire: Wire, to: Destination) -> None:
        self._wire, self._short_ids = wire, to.quirks.short_call_ids
        self._legal_id = SHORT_ID if self._short_ids else wire.call_id
        if matches(to.model, to.quirks.named_call_id_models):
            self._legal_id = re.compile(f"{self._legal_id.pattern}|{_NAMED_ID}", self._legal_id.flags)
        self._originals: dict[str, Tool] = {}
        self.past_ids: set[str] = set()  # as the client knows them

    def apply(self, request: Request) -> None:
        """Rename in a tidy request, where results follow their calls in order."""
        for tool in request.tools:
            alias = self._name(qualified(tool.namespace, tool.name))
            self._originals[alias] = Tool(name=tool.name, namespace=tool.namespace, custom=tool.custom)
            tool.name = alias
        request.allowed_tools = list(map(self._name, request.allowed_tools))
        seen: dict[str, int] = {}
        calls: list[Call] = []
        for message in request.messages:
            if message.is_plain():
                continue
            for call, result in zip(calls, message.parts, strict=False):
                if isinstance(result, Result):
                    result.id, result.name = call.id, call.name
            calls = [part for part in message.parts if isinstance(part, Call)]
            if calls and not self._wire.unique_call_ids:
                seen.clear()
            for call in calls:
                seen[call.id] = seen.get(call.id, 0) + 1
                self.past_ids.add(call.id)
                alias = self._name(qualified(call.namespace, call.name))
                if alias not in self._originals:
                    self._originals[alias] = Tool(name=call.name, namespace=call.namespace)
                call.id, call.name = self._id(call.id, seen[call.id]), alias

    def restorer(self) -> Editor:
        return _NameRestorer(self._originals)

    def _name(self, name: str) -> str:
        if self._wire.tool_name.fullmatch(name):
            return name
        readable = re.sub(r"[^\w-]", "_", name[:25] + name[25:][-25:], flags=re.ASCII)
        return f"{'' if readable[:1].isalpha() else '_'}{readable}_{digest(name, 12)}"

    def _id(self, call_id: str, occurrence: int) -> str:
        if occurrence == 1 and self._legal_id.fullmatch(call_id):
            return call_id
        original = f"{occurrence}:{call_id}"
        return digest(original, 9) if self._short_ids else f"call_{digest(original, 24)}"


class _NameRestorer(Editor):
    """Gives each call its tool's own name, and takes a free-text call out of the JSON that the provider put it in."""

    def __init__(self, originals: dict[str, Tool]) -> None:
        self._originals = originals
        self._unwrapping = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, Delta):
            return [] if self._unwrapping else [event]
        if not (isinstance(event, BlockStart | BlockEnd) and isinstance(call := event.part, Call)):
            return [event]
        if tool := self._originals.get(call.name):
            call = replace(call, name=tool.name, namespace=tool.namespace, custom=tool.custom)
        self._unwrapping = call.custom and isinstance(event, BlockStart)
        if isinstance(event, BlockStart) or not call.custom:
            return [type(event)(call)]
        text = (call.input or {}).get("input")
        call = replace(call, text=text) if isinstance(text, str) else call
        return [Delta(call.text), BlockEnd(call)]
