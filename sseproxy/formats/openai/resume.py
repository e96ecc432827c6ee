"""Going on with a Chat Completions stream that was cut."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.jsontext import Json, without
from sseproxy.formats.interfaces import plain
from sseproxy.formats.splicing import Splicer, lowered

_REASONING = ("reasoning_content", "reasoning", "reasoning_text")
_LIMITS = ("max_tokens", "max_completion_tokens")
_OTHER_OUTPUT = ("refusal", "tool_calls", "function_call", "audio", "images", "annotations", "executed_tools")


class ChatSplicer(Splicer):
    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._has_role = False

    def read(self, data: Json) -> None:
        if data.get("id") and not self._head:
            self._head = {name: data[name] for name in ("id", "created", "model") if name in data}
        for choice in data.get("choices") or ():
            delta = choice.get("delta") or {}
            content = delta.get("content") or ""
            if choice.get("finish_reason") or not isinstance(content, str) or any(map(delta.get, _OTHER_OUTPUT)):
                self.can_go_on = False
                return
            self.texts.append(content)
            self.thoughts += [delta[name] for name in _REASONING if isinstance(delta.get(name), str)][:1]
            self.signed |= any(
                each.get("data") or each.get("signature") for each in delta.get("reasoning_details") or ()
            )
            self._has_role |= bool(delta.get("role"))

    def splice(self, data: Json) -> list[Json]:
        deltas = [choice["delta"] for choice in data["choices"]]
        if self._has_role and any(delta.get("role") and not any(without(delta, "role").values()) for delta in deltas):
            return []
        for note in (each["url_citation"] for delta in deltas for each in delta.get("annotations") or ()):
            note |= {name: note[name] + sum(map(len, self.texts)) for name in ("start_index", "end_index")}
        return [data | self._head]

    @staticmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        output, choice = plain(fields.get("response_format")), plain(fields.get("tool_choice"))
        return output not in (None, {"type": "text"}) or choice not in (None, "auto", "none")

    @staticmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool:
        return any(
            plain(fields.get(name)) not in (None, "none") for name in ("reasoning_effort", "reasoning", "thinking")
        )

    @staticmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        *earlier, last = plain(fields["messages"])
        if last["role"] == "assistant" and isinstance(last.get("content"), str):  # the client's own prefill
            messages = [*earlier, last | {"content": last["content"] + text}]
        else:
            messages = [*earlier, last, {"role": "assistant", "content": text}]
        changed: Json = {name: lowered(plain(fields[name]), used) for name in _LIMITS if name in fields}
        if instruction:
            messages[-1:] = without(messages[-1], "prefix", "partial"), {"role": "user", "content": instruction}
            changed |= {"continue_final_message": None, "add_generation_prompt": None}
        return changed | {"messages": messages}
