"""Going on with a Gemini stream that was cut."""

from collections.abc import Mapping
from typing import Any

from sseproxy.core.jsontext import Json, present
from sseproxy.formats.gemini.classify import unwrapped
from sseproxy.formats.gemini.dialect import camel_case
from sseproxy.formats.interfaces import plain
from sseproxy.formats.splicing import CUT_SHORT, Splicer, lowered


class GeminiSplicer(Splicer):
    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {}
        self._has_called = False

    def read(self, data: Json) -> None:
        data = unwrapped(data)
        self._head = present(responseId=data.get("responseId"), modelVersion=data.get("modelVersion")) | self._head
        for candidate in data.get("candidates") or ():
            self.can_go_on &= candidate.get("finishReason") in (None, "FINISH_REASON_UNSPECIFIED")
            for part in (candidate.get("content") or {}).get("parts") or ():
                self.can_go_on &= part.keys() <= {"text", "thought", "thoughtSignature"}
                self.signed |= bool(part.get("thoughtSignature"))
                (self.thoughts if part.get("thought") else self.texts).append(part.get("text") or "")

    def splice(self, data: Json) -> list[Json]:
        data = unwrapped(data)
        parts = [part for candidate in data.get("candidates") or () for part in candidate["content"]["parts"]]
        if not self._has_called and (call := next((part for part in parts if "functionCall" in part), None)):
            self._has_called = True
            call.setdefault("thoughtSignature", CUT_SHORT)  # Gemini wants one back, and gets its own stand-in for this
        return [data | self._head]

    @staticmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        config, calling = _section(fields, "generationConfig"), _section(fields, "toolConfig")
        is_json = config.get("responseMimeType") not in (None, "text/plain") or config.get("responseFormat")
        return bool(is_json) or str((calling.get("functionCallingConfig") or {}).get("mode")).upper() == "ANY"

    @staticmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool:
        return bool(_section(fields, "generationConfig").get("thinkingConfig"))

    @staticmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        turns = plain(fields["contents"])
        contents = [{"role": "user"} | turn for turn in (turns if isinstance(turns, list) else [turns])]
        contents.append({"role": "model", "parts": [{"text": text}]})
        if instruction:
            contents.append({"role": "user", "parts": [{"text": instruction}]})
        if limit := (config := _section(fields, "generationConfig")).get("maxOutputTokens"):
            config = config | {"maxOutputTokens": lowered(limit, used)}
        return {"contents": contents, "generation_config": None, "generationConfig": config or None}


def _section(fields: Mapping[str, Any], name: str) -> Json:
    """A table of the request, however its client spelled the names."""
    snake_case = name.replace("Config", "_config")
    return dict(camel_case(plain(fields.get(name) or fields.get(snake_case)) or {}))
