"""Routes, errors and passthrough edits of OpenAI Responses."""

import re
from collections.abc import Callable
from typing import Any

from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import plain
from sseproxy.formats.openai.wire import OpenAIWire

_PROOFS = {"reasoning": "encrypted_content", "web_search_call": "id"}  # what only an item's issuer can verify


class ResponsesWire(OpenAIWire):
    name = family = "responses"
    operations = {"/responses": "generate", "/responses/input_tokens": "count", "/responses/compact": "compact"}
    paths = tuple(operations)
    history_field = "input"
    limit_field = "max_output_tokens"
    call_id = re.compile(r".{1,64}", re.DOTALL)
    signs_per_key = keeps_state = True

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
