"""A Chat Completions reply, into neutral blocks."""

from typing import Any

from sseproxy.errors import bad_answer
from sseproxy.events import Finish, Reason
from sseproxy.formats.base import Decoder
from sseproxy.jsontext import Json, as_text, without
from sseproxy.model import Call, Refusal, Text, Thinking
from sseproxy.sequencer import Sequencer

_REASONS: dict[str, Reason] = {"length": "length", "model_length": "length", "content_filter": "filtered"}
_NEUTRAL = ("role", "content", "refusal", "reasoning_content", "reasoning", "tool_calls")
_GROWING = ("text", "summary", "data", "transcript", "arguments")  # strings that arrive in pieces


class ChatDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._by_index: dict[Any, int] = {}  # None stands for the latest call
        self._by_id: dict[str, int] = {}
        self._reasoning: bool | None = None  # False while the field has come but was empty
        self._details: list[Json] = []
        self._native: Json = {"top": {}, "choice": {}, "message": {}}

    def frame(self, data: Json) -> None:
        if data.get("id"):
            self.out.start(data["id"], data.get("model"))
        for choice in data.get("choices") or ():
            if choice.get("index"):
                raise bad_answer("sent several choices, which cannot be rebuilt as one reply")
            message = choice.get("delta") or choice.get("message") or {}
            if len(message) == 1 and type(content := message.get("content")) is str and content:
                self.out.write(Text, content)
            else:
                self._message(message, whole="delta" not in choice)
            if reason := choice.get("finish_reason"):
                self.out.finish.reason = _REASONS.get(reason, "stop")
            if self.out.same_format:
                _merge(self._native["choice"], without(choice, "index", "delta", "message", "finish_reason"))
                _merge(self._native["message"], without(message, *_NEUTRAL))
        if self.out.same_format:
            self._native["top"] |= {k: v for k, v in without(data, "object", "choices").items() if v is not None}

    def end(self) -> Finish:
        if self.out.same_format:
            self.out.finish.extra = self._native
        elif self.out.calls and any(each.get("signature") or each.get("data") for each in self._details):
            self.out.whole(Thinking(signature=as_text({"reasoning_details": self._details})))
        return super().end()

    def _message(self, message: Json, whole: bool) -> None:
        field = (
            "reasoning" if message.get("reasoning") and not message.get("reasoning_content") else "reasoning_content"
        )
        if isinstance(thought := message.get(field), str):
            self._think(thought, field)
        content = message.get("content")
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content or []
        for part in parts:
            if part.get("type") == "thinking":  # Mistral
                self._think("".join(each.get("text", "") for each in part["thinking"]), field)
            elif part.get("text"):
                self.out.write(Text, part["text"])
        if message.get("refusal"):
            self.out.write(Refusal, message["refusal"])
        for call in message.get("tool_calls") or ():
            self._call(call, whole)
        if not self.out.same_format:
            _extend(self._details, message.get("reasoning_details") or [])
            for name in ("annotations", "audio", "images", "function_call"):
                if message.get(name):
                    self.out.drop(name, visibly=name != "annotations")

    def _think(self, text: str, field: str) -> None:
        self._reasoning = self._reasoning or bool(text)
        if text and self.out.latest(Thinking):
            self.out.write(Thinking, text)
        elif text:
            self.out.open(Thinking, Thinking(text=text, extra={"field": field}))

    def _call(self, delta: Json, whole: bool) -> None:
        function = delta.get("function") or delta.get("custom") or {}
        arguments = function.get("arguments", function.get("input")) or ""
        key = None if whole else self._known_call(delta, function)
        if key is None:
            key = self._new_call(delta, function)
        if isinstance(call := self.out.get(key), Call):
            call.name = call.name or function.get("name") or ""
        self._by_index[delta.get("index")] = self._by_index[None] = key
        self.out.append(key, arguments if isinstance(arguments, str) else as_text(arguments))
        if whole:
            self.out.close(key)

    def _known_call(self, delta: Json, function: Json) -> int | None:
        """Servers repeat, share or omit both `id` and `index`."""
        index, call_id = delta.get("index"), delta.get("id")
        key = self._by_index.get(index)
        if call_id in self._by_id and (key is not None or index is None):
            known = self.out.get(key)
            key = self._by_id[call_id] if isinstance(known, Call) and known.id in self._by_id else key
        elif call_id and function.get("name"):
            return None
        starts_again = function.get("name") and str(function.get("arguments")).lstrip().startswith("{")
        return None if starts_again and not call_id and self.out.is_whole(key) else key

    def _new_call(self, delta: Json, function: Json) -> int:
        if self._reasoning is False:  # DeepSeek wants the field back even when it was empty
            self._reasoning = True
            self.out.whole(Thinking())
        if delta.get("extra_content") and not self.out.same_format:  # Gemini's signature, behind its Chat API
            self.out.whole(Thinking(signature=as_text({"extra_content": delta["extra_content"]})))
        key, call_id = self.out.calls, delta.get("id") or ""
        extra = without(delta, "index", "id", "type", "function", "custom")
        fresh_id = "" if call_id in self._by_id else call_id
        self.out.open(key, Call(id=fresh_id, name=function.get("name") or "", custom="custom" in delta, extra=extra))
        if call_id:
            self._by_id.setdefault(call_id, key)
        return key


def _merge(into: Json, piece: Json) -> None:
    """Add one chunk's share of the fields that only this format knows."""
    for name, value in piece.items():
        before = into.get(name)
        if isinstance(value, dict) and isinstance(before, dict):
            _merge(before, value)
        elif isinstance(value, list) and isinstance(before, list):
            _extend(before, value)
        elif name in _GROWING and isinstance(value, str) and isinstance(before, str):
            into[name] = before + value
        elif value or not before:
            into[name] = value


def _extend(items: list[Any], more: list[Any]) -> None:
    for item in more:
        last = items[-1] if items and isinstance(items[-1], dict) and isinstance(item, dict) else {}
        if last.get("type") in ("reasoning.text", "reasoning.summary") and all(
            last.get(name) == item.get(name) for name in ("type", "index")
        ):
            _merge(last, item)
        else:
            items.append(item)
