"""Routes, errors and passthrough edits of OpenAI Responses."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from sseproxy.core.jsontext import Json
from sseproxy.core.profile import Quirks
from sseproxy.formats.interfaces import plain
from sseproxy.formats.openai.wire import OpenAIWire

_PROOFS = {"reasoning": "encrypted_content", "web_search_call": "id"}  # what only an item's issuer can verify
_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_MAX_ID = 64


class _Head(msgspec.Struct, gc=False):
    type: str = "message"
    id: str | None = None
    role: str | None = None

    def has_wrong_id(self) -> bool:
        is_reference = self.type == "message" and not self.role
        if self.id is None or is_reference or self.type not in _PREFIXES:
            return False
        return len(self.id) > _MAX_ID or not self.id.startswith(_PREFIXES[self.type])


_read_heads = msgspec.json.Decoder(list[_Head]).decode


class ResponsesWire(OpenAIWire):
    name = family = "responses"
    operations = {"/responses": "generate", "/responses/input_tokens": "count", "/responses/compact": "compact"}
    paths = tuple(operations)
    history_field = "input"
    limit_field = "max_output_tokens"
    call_id = re.compile(r".{1,64}", re.DOTALL)
    signs_per_key = keeps_state = True

    def apply_quirks(self, body: Json, quirks: Quirks) -> list[str]:
        """Takes off the ids that another provider or an earlier release gave, and OpenAI would refuse."""
        if not quirks.checks_item_ids:
            return []
        given, wrong = body.get("input"), []
        with suppress(ValueError, RecursionError):  # it is one text, or the provider says what is wrong with it
            heads = _read_heads(given) if isinstance(given, msgspec.Raw) else msgspec.convert(given, list[_Head])
            wrong = [place for place, head in enumerate(heads) if head.has_wrong_id()]
        if not wrong:
            return []
        body["input"] = items = plain(given)
        for place in wrong:
            del items[place]["id"]
        return ["input.id"]

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        items = plain(body.get("input"))
        if not isinstance(items, list):
            return False
        kept = [i for i in items if not is_foreign(i.get(_PROOFS.get(i.get("type"))))]
        if len(kept) == len(items):
            return False
        for item in kept:
            if item.get("type") in ("message", "function_call", "custom_tool_call"):
                item.pop("id", None)  # an id ties the item to the reasoning before it
        body["input"] = kept
        return True
