"""Renders the neutral request for a Chat Completions provider."""

from itertools import groupby

from msgspec.structs import replace

from sseproxy.core.jsontext import Json, present, raw_object, split_object
from sseproxy.core.model import (
    JSON_ONLY,
    Call,
    Instruction,
    JsonOutput,
    Media,
    Message,
    Part,
    Request,
    Result,
    Text,
    Thinking,
    Tool,
    text_of,
)
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.reading import check_address, untranslatable
from sseproxy.formats.schemas import add_missing_items, as_strict

MAX_STOPS = 4
ACKNOWLEDGED = "OK."  # between a tool's result and the user's words, for servers that demand a turn there
_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def render(request: Request, to: Destination) -> Json:
    if to.quirks.reasoning_content == "never":
        request.drop_unsigned_thoughts()
    if marks := to.profile.cache_marks:
        request.carry("cache_control")
    forced = request.forced_tool
    must_not_think = request.tool_choice == "required" and to.profile.forced_tools == "without_thinking"
    switched_off = request.effort == "none" and to.profile.thinking == "switch"
    return present(
        messages=_system(request, marks) + _history(request, to),
        tools=[_tool(tool, marks) for tool in request.tools] or None,
        tool_choice={"type": "function", "function": {"name": forced}} if forced else request.tool_choice,
        parallel_tool_calls=request.parallel_calls,
        stop=request.take_stops(MAX_STOPS),
        reasoning_effort=None if switched_off else request.as_effort(),
        thinking={"type": "disabled"} if must_not_think or switched_off else None,
        prompt_cache_key=request.cache_key,
        response_format=_response_format(request),
        **{to.quirks.max_tokens_field: request.max_tokens},
        **request.take_sampling("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"),
    )


def function(tool: Tool) -> Json:
    schema = {"type": "object", "properties": {}} | (tool.schema or {})
    add_missing_items(schema)
    return present(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict or None)


def json_reminder(request: Request, system: list[str]) -> list[str]:
    """OpenAI refuses JSON mode unless a message has the word in it."""
    if not request.json_output or request.json_output.schema:
        return []
    texts = system + [part.text for part in request.all_parts() if isinstance(part, Text)]
    return [] if any("json" in text.lower() for text in texts) else [JSON_ONLY]


def json_schema(request: Request, output: JsonOutput) -> Json:
    """A schema that the client's own vendor would enforce is strict, if strict mode can take it."""
    strict = as_strict(output.schema or {}) if output.strict is None else None
    if output.strict is None and not strict:
        request.dropped.append("strict output schema")
    named = present(name=output.name, description=output.description)
    return named | {"schema": strict or output.schema, "strict": bool(strict or output.strict)}


def _response_format(request: Request) -> Json | None:
    if not (output := request.json_output):
        return None
    if output.schema:
        return {"type": "json_schema", "json_schema": json_schema(request, output)}
    return {"type": "json_object"}


def _tool(tool: Tool, marks: bool) -> Json:
    return present(type="function", function=function(tool), cache_control=tool.cache if marks else None)


def _system(request: Request, marks: bool) -> list[Json]:
    texts = request.system + json_reminder(request, request.system)
    parts: list[Part] = [Text(text=text, cache=request.system_cache.get(text)) for text in texts]
    return [{"role": "system", "content": _content(parts, marks)}] if parts else []


def _history(request: Request, to: Destination) -> list[Json]:
    messages: list[Json] = []
    always_reasoning, marks = to.quirks.reasoning_content == "always", to.profile.cache_marks
    for message in request.messages:
        if message.is_plain() and not marks and not (always_reasoning and message.role == "assistant"):
            messages.append({"role": message.role, "content": message.parts[0].text})
        else:
            messages += _user(message, to) if message.role == "user" else _assistant(message, to)
    return messages


def _user(message: Message, to: Destination) -> list[Json]:
    """Tool messages hold text only, so their media opens the user message that follows them."""
    marks = to.profile.cache_marks
    messages: list[Json] = []
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Result):
            media = [each for each in part.parts if isinstance(each, Media)]
            text = part.flagged(text_of(part.parts) or ("The result follows as an attachment." if media else ""))
            content = _content([Text(text=text, cache=part.cache)], marks) if text and part.cache else text
            messages.append({"role": "tool", "tool_call_id": part.id, "content": content})
            parts += [replace(each, cache=None) for each in media]
        else:
            parts.append(part)
    if messages and parts and not to.profile.user_after_result:
        messages.append({"role": "assistant", "content": ACKNOWLEDGED})
    for role, run in by_role(parts) if to.profile.late_system else [("user", parts)]:
        if run:
            messages.append({"role": role, "content": _content(run, marks)})
    return messages


def by_role(parts: list[Part]) -> list[tuple[str, list[Part]]]:
    """A user's turn, for a target that takes system messages in mid-conversation."""
    runs = groupby(parts, lambda part: "system" if isinstance(part, Instruction) else "user")
    return [(role, list(run)) for role, run in runs]


def _content(parts: list[Part], marks: bool) -> str | list[Json]:
    if marks and any(part.cache for part in parts):
        return [_part(part) | present(cache_control=part.cache) for part in parts]
    return list(map(_part, parts)) if any(isinstance(part, Media) for part in parts) else text_of(parts)


def _part(part: Part) -> Json:
    if not isinstance(part, Media):
        return {"type": "text", "text": part.text}
    check_address(part)
    if part.is_image:
        return {
            "type": "image_url",
            "image_url": present(url=part.link, detail=part.detail if part.detail in ("low", "high") else None),
        }
    if part.data and part.is_pdf:
        return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": part.link}}
    if part.data and part.mime in _AUDIO:
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": _AUDIO[part.mime]}}
    raise untranslatable(part.field, f"{part.mime} by URL" if part.url else part.mime)


def _assistant(message: Message, to: Destination) -> list[Json]:
    calls = [
        {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.text or "{}"}}
        for part in message.parts
        if isinstance(part, Call)
    ]
    text = text_of(message.parts, "")
    if not (text or calls):
        return []
    rendered: Json = {"role": "assistant", "content": text or None}
    if text and to.profile.cache_marks and (mark := next((part.cache for part in message.parts if part.cache), None)):
        rendered["content"] = _content([Text(text=text, cache=mark)], marks=True)
    thoughts = [part for part in message.parts if isinstance(part, Thinking)]
    if to.quirks.reasoning_content == "always" or (thoughts and to.quirks.reasoning_content == "given"):
        rendered["reasoning_content"] = "".join(thought.text for thought in thoughts)
    for thought in thoughts:
        signature = raw_object(thought.signature or "")
        signed: Json = split_object(signature) if signature else {}  # parsed, it could take 20 times its size
        if calls and "extra_content" in signed:
            calls[0].setdefault("extra_content", signed["extra_content"])
        elif "reasoning_details" in signed:
            rendered["reasoning_details"] = signed["reasoning_details"]
    return [rendered | present(tool_calls=calls or None)]
