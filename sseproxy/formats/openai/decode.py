"""Decodes a Chat Completions reply into neutral blocks."""

from typing import Any

from sseproxy.core.errors import bad_answer
from sseproxy.core.events import Finish
from sseproxy.core.jsontext import Json, as_object, as_text, without
from sseproxy.core.model import Call, Refusal, Text, Thinking
from sseproxy.formats.interfaces import Decoder
from sseproxy.formats.openai.classify import REASONING_FIELDS, finish_reason
from sseproxy.formats.outcome import CHAT, meaning
from sseproxy.formats.reading import is_filled
from sseproxy.formats.sequencer import ObjectWatch, Sequencer
from sseproxy.formats.sources import cite_annotation, source_of

_GROWING = ("text", "summary", "data", "transcript", "arguments")  # strings that arrive in pieces

_NEUTRAL = ("role", "content", "refusal", "tool_calls", *REASONING_FIELDS)
_THOUGHT_TEXTS = ("thinking", "text", "summary", "content")  # where an object that holds reasoning has its words


class ChatDecoder(Decoder):
    def __init__(self, out: Sequencer) -> None:
        super().__init__(out)
        self._by_index: dict[Any, int] = {}  # None stands for the latest call
        self._by_id: dict[str, int] = {}
        self._arguments: dict[int | None, ArgumentPieces] = {}
        self._pages: Any = None  # Perplexity's sources, which every chunk repeats
        self._reasoning: bool | None = None  # False while the field has come but was empty
        self._signed: Json = {}  # the fields that hold other vendors' signatures
        self._native: Json = {"top": {}, "choice": {}, "message": {}}

    def frame(self, data: Json) -> None:
        self._read(data, "delta", "message")

    def body(self, data: Json) -> None:
        self._read(data, "message", "delta")

    def end(self) -> Finish:
        for key in self._arguments:
            self._release(key)
        for page in filter(None, self._pages or ()):
            self.out.found(source_of(page) if isinstance(page, str) else source_of(page.get("url"), page.get("title")))
        details = list(filter(None, joined(self._signed.get("reasoning_details") or [])))
        if self.out.same_format:
            self.out.finish.extra = joined(self._native)
        elif self.out.calls and any(each.get("signature") or each.get("data") for each in details):
            self.out.whole(Thinking(signature=as_text({"reasoning_details": details})))
        return super().end()

    def _read(self, data: Json, expected: str, other: str) -> None:
        """Some servers fill in both `delta` and `message`, and some the wrong one."""
        if not self.out.started and data.get("id"):
            self.out.start(data["id"], data.get("model"))
        for choice in filter(None, data.get("choices") or ()):
            if choice.get("index"):
                raise bad_answer("sent several choices, which cannot be rebuilt as one reply")
            field = other if choice.get(expected) is None else expected
            message = choice.get(field) or {}
            if len(message) == 1 and type(content := message.get("content")) is str and content:
                self.out.write(Text, content)
            else:
                self._message(message, whole=field == "message")
            if reason := choice.get("finish_reason") and finish_reason(choice):
                self._stop(reason)
            if self.out.same_format:
                merge(self._native["choice"], without(choice, "index", "delta", "message", "finish_reason"))
                merge(self._native["message"], without(message, *_NEUTRAL))
        if self.out.same_format:
            self._native["top"] |= {k: v for k, v in without(data, "object", "choices").items() if v is not None}
        elif pages := data.get("search_results") or data.get("citations"):
            self._pages = pages

    def _stop(self, reason: str) -> None:
        if meaning(CHAT, reason):
            self.out.stop_for(CHAT, reason)
        elif not self.out.same_format:
            self.out.drop(f"finish_reason {reason[:40]}")
        if self.out.same_format and reason not in ("stop", "tool_calls"):
            self._native["choice"]["finish_reason"] = reason

    def _message(self, message: Json, whole: bool) -> None:
        field = next((name for name in REASONING_FIELDS if message.get(name)), "reasoning_content")
        if (thought := message.get(field)) or self.out.same_format:
            self._think(_reasoning_text(thought), field, came=thought is not None)
        else:
            others = message.get("reasoning_details") or message.get("thinking_blocks")
            self._think(_reasoning_text(others), field, came=thought is not None)
        content = message.get("content")
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content or []
        for part in filter(None, parts):
            if part.get("type") in ("thinking", "reasoning"):  # Mistral, Databricks
                self._think(_reasoning_text(part), field, came=True)
            elif part.get("text"):
                self.out.write(Text, part["text"])
            elif part.get("refusal"):
                self.out.write(Refusal, part["refusal"])
            elif "text" not in part and is_filled(part.get(part.get("type", ""))):  # such as a picture
                self.out.drop(part["type"])
        if message.get("refusal"):
            self.out.write(Refusal, message["refusal"])
        calls: list[Json] = list(filter(None, message.get("tool_calls") or ()))
        if not self.out.same_format:
            merge(self._signed, {name: message.get(name) for name in ("reasoning_details", "extra_content")})
            for annotation in filter(None, message.get("annotations") or ()):
                cite_annotation(self.out, annotation.get("url_citation") or {})
            for name in ("audio", "images"):
                if is_filled(message.get(name)):
                    self.out.drop(name, visibly=True)
            calls = calls or [{"function": message.get("function_call")}]
        for call in calls:
            self._call(call, whole)

    def _think(self, text: str, field: str, came: bool) -> None:
        if came or text:
            self._reasoning = self._reasoning or bool(text)
        if text and self.out.latest(Thinking):
            self.out.write(Thinking, text)
        elif text:
            self.out.open(Thinking, Thinking(text=text, extra={"field": field}))

    def _call(self, delta: Json, whole: bool) -> None:
        function: Json = next((delta[kind] for kind in ("function", "custom") if is_filled(delta.get(kind))), {})
        if not (function or delta.get("id")):
            return
        given = function.get("arguments") or function.get("input") or ""
        arguments = given if isinstance(given, str) else as_text(given)
        key = None if whole else self._known_call(delta, function)
        if key is None:
            key = self._new_call(delta, function)
        if isinstance(call := self.out.get(key), Call):
            call.name = call.name or function.get("name") or ""
            if not (whole or call.custom):
                arguments = self._arguments[key].add(arguments)
        self._by_index[delta.get("index")] = self._by_index[None] = key
        self.out.append(key, arguments)
        if whole:
            self.out.close(key)

    def _release(self, key: int | None) -> None:
        self.out.append(key, self._arguments[key].rest())
        if self._arguments[key].repeated and not self.out.repairs:
            self.out.repairs.append("repeated_arguments_dropped")

    def _is_whole(self, key: int | None) -> bool:
        return key in self._arguments and self._arguments[key].is_whole()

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
        return None if starts_again and not call_id and self._is_whole(key) else key

    def _new_call(self, delta: Json, function: Json) -> int:
        if self._is_whole(latest := self._by_index.get(None)):
            self._release(latest)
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
        self._arguments[key] = ArgumentPieces()
        if call_id:
            self._by_id.setdefault(call_id, key)
        return key


def _reasoning_text(thought: Any) -> str:
    """Reasoning comes as a string, as an object, or as a list of either."""
    if isinstance(thought, list):
        return "".join(map(_reasoning_text, thought))
    if isinstance(thought, dict):
        return _reasoning_text(next(filter(None, map(thought.get, _THOUGHT_TEXTS)), None))
    return thought if isinstance(thought, str) else ""


class ArgumentPieces:
    """Drops repeats from a call's arguments.

    Some servers send the arguments so far in every delta, all of them again at the end, or `{}` first. A piece that
    looks like a repeat may be none, as in `{"a":` `{"a":1}}`, so it and all later pieces wait for the call's end.
    """

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._joined = ObjectWatch(self._pieces)
        self._sent = self._sent_length = 0  # pieces, characters
        self.repeated = False

    def add(self, piece: str) -> str:
        """Returns the piece if it can go out now, and otherwise an empty string."""
        if not piece:
            return ""
        waits = self._sent < len(self._pieces) or (self._begins_again(piece) if self._sent else piece == "{}")
        self._pieces.append(piece)
        if waits:
            return ""
        self._sent += 1
        self._sent_length += len(piece)
        return piece

    def is_whole(self) -> bool:
        waiting = self._sent < len(self._pieces)
        return self._joined.value() is not None or (waiting and self._is_whole_repeat(self._pieces[-1]))

    def rest(self) -> str:
        """Returns the pieces that have waited, without the repeats if only that makes a JSON object."""
        waiting = self._pieces[self._sent :]
        rest = "".join(waiting)
        if waiting and self._joined.value() is None:
            readings = [waiting[-1]] if self._sent else [waiting[-1], rest.removeprefix("{}")]
            if whole := next(filter(self._is_whole_repeat, readings), None):
                self.repeated, rest = True, whole[self._sent_length :]
        self._sent = len(self._pieces)
        self._sent_length += sum(map(len, waiting))
        return rest

    def _begins_again(self, piece: str) -> bool:
        return len(piece) >= self._sent_length and piece.startswith("".join(self._pieces[: self._sent]))

    def _is_whole_repeat(self, text: str) -> bool:
        return self._begins_again(text) and as_object(text) is not None


class _Pieces(list[str]):
    """A string that is still growing. Adding to a real one would copy it for each chunk."""


def merge(into: Json, piece: Json) -> None:
    """Gathers, chunk by chunk, the fields that have no neutral form."""
    for name, value in piece.items():
        before = into.get(name)
        if name in _GROWING and isinstance(value, str) and isinstance(before, str):
            into[name] = _Pieces((before, value))
        elif isinstance(value, str) and isinstance(before, _Pieces):
            before.append(value)
        elif isinstance(value, dict) and isinstance(before, dict):
            merge(before, value)
        elif isinstance(value, list) and type(before) is list:
            _extend(before, value)
        elif value or not before:
            into[name] = value


def joined(value: Any) -> Any:
    """What `merge` gathered, as plain JSON."""
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, list):
        return list(map(joined, value))
    return {name: joined(each) for name, each in value.items()} if isinstance(value, dict) else value


def _extend(items: list[Any], more: list[Any]) -> None:
    for item in more:
        last = items[-1] if items and isinstance(items[-1], dict) and isinstance(item, dict) else {}
        if last.get("type") in ("reasoning.text", "reasoning.summary") and all(
            last.get(name) == item.get(name) for name in ("type", "index")
        ):
            merge(last, item)
        else:
            items.append(item)
