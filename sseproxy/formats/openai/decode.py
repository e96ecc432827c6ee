"""A Chat Completions reply, into neutral blocks."""

from typing import Any

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import Finish, Reason
from sseproxy.core.jsontext import Json, as_text, without
from sseproxy.core.model import Call, Refusal, Text, Thinking
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.openai.extras import joined, merge
from sseproxy.formats.reading import is_filled
from sseproxy.formats.sequencer import Sequencer

_LENGTH = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
_FILTERED = ("content_filter", "refusal", "safety", "recitation", "prohibited_content", "sensitive")
_BROKEN = ("abort", "insufficient_system_resource", "network_error", "malformed_function_call", "function_call_filter")
_NEUTRAL = ("role", "content", "refusal", "reasoning_content", "reasoning", "tool_calls")


class ChatDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._by_index: dict[Any, int] = {}  # None stands for the latest call
        self._by_id: dict[str, int] = {}
        self._reasoning: bool | None = None  # False while the field has come but was empty
        self._signed: Json = {}  # the fields that hold other vendors' signatures
        self._native: Json = {"top": {}, "choice": {}, "message": {}}

    def frame(self, data: Json) -> None:
        self._read(data, "delta", "message")

    def body(self, data: Json) -> None:
        self._read(data, "message", "delta")

    def end(self) -> Finish:
        details = joined(self._signed.get("reasoning_details") or [])
        if self.out.same_format:
            self.out.finish.extra = joined(self._native)
        elif self.out.calls and any(each.get("signature") or each.get("data") for each in details):
            self.out.whole(Thinking(signature=as_text({"reasoning_details": details})))
        return super().end()

    def _read(self, data: Json, usual: str, other: str) -> None:
        """Some servers fill in both `delta` and `message`, and some the wrong one."""
        if not self.out.started and data.get("id"):
            self.out.start(data["id"], data.get("model"))
        for choice in data.get("choices") or ():
            if choice.get("index"):
                raise bad_answer("sent several choices, which cannot be rebuilt as one reply")
            field = other if choice.get(usual) is None else usual
            message = choice.get(field) or {}
            if len(message) == 1 and type(content := message.get("content")) is str and content:
                self.out.write(Text, content)
            else:
                self._message(message, whole=field == "message")
            if reason := choice.get("finish_reason"):
                self.out.finish.reason = _reason(reason)
            if self.out.same_format:
                merge(self._native["choice"], without(choice, "index", "delta", "message", "finish_reason"))
                merge(self._native["message"], without(message, *_NEUTRAL))
        if self.out.same_format:
            self._native["top"] |= {k: v for k, v in without(data, "object", "choices").items() if v is not None}
        elif data.get("citations") or data.get("search_results"):
            self.out.drop("citations")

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
                pieces = [part["thinking"]] if isinstance(part["thinking"], str) else part["thinking"]
                self._think("".join(each if isinstance(each, str) else each.get("text", "") for each in pieces), field)
            elif part.get("text"):
                self.out.write(Text, part["text"])
        if message.get("refusal"):
            self.out.write(Refusal, message["refusal"])
        calls = message.get("tool_calls") or []
        if not self.out.same_format:
            merge(self._signed, {name: message.get(name) for name in ("reasoning_details", "extra_content")})
            for name in ("annotations", "audio", "images"):
                if is_filled(message.get(name)):
                    self.out.drop(name, visibly=name != "annotations")
            calls = calls or [{"function": message.get("function_call")}]
        for call in calls:
            self._call(call, whole)

    def _think(self, text: str, field: str) -> None:
        self._reasoning = self._reasoning or bool(text)
        if text and self.out.latest(Thinking):
            self.out.write(Thinking, text)
        elif text:
            self.out.open(Thinking, Thinking(text=text, extra={"field": field}))

    def _call(self, delta: Json, whole: bool) -> None:
        function: Json = next((delta[kind] for kind in ("function", "custom") if is_filled(delta.get(kind))), {})
        if not (function or delta.get("id")):
            return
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
        signed = delta.get("extra_content") or self._signed.pop("extra_content", None)
        if signed and not self.out.same_format:  # Gemini's signature, behind its Chat API
            self.out.whole(Thinking(signature=as_text({"extra_content": joined(signed)})))
        key, call_id = self.out.calls, delta.get("id") or ""
        extra = without(delta, "index", "id", "type", "function", "custom")
        fresh_id = "" if call_id in self._by_id else call_id
        custom = function is delta.get("custom")
        self.out.open(key, Call(id=fresh_id, name=function.get("name") or "", custom=custom, extra=extra))
        if call_id:
            self._by_id.setdefault(call_id, key)
        return key


def _reason(given: str) -> Reason:
    """Servers that front another vendor's model often pass on that vendor's word."""
    name = given.partition(":")[0].lower()
    if name in _BROKEN:
        raise bad_answer(f"stopped with {given}")
    return "length" if name in _LENGTH else "filtered" if name in _FILTERED else "stop"
