"""The neutral request, for a Chat Completions provider."""

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, as_object, present
from sseproxy.core.model import (
    JSON_ONLY,
    Call,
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
from sseproxy.core.patterns import matches
from sseproxy.formats.interfaces import Destination
from sseproxy.formats.reading import untranslatable

MAX_STOPS = 4
_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}


def render(request: Request, to: Destination) -> Json:
    if len(request.stop) > MAX_STOPS:
        raise bad_request(request.stop_field, f"has more than the {MAX_STOPS} sequences that the provider takes.")
    if to.quirks.reasoning_content == "never":
        request.drop_unsigned_thoughts()
    system = request.system + json_reminder(request, request.system)
    messages = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    for message in request.messages:
        if message.is_plain() and (message.role == "user" or to.quirks.reasoning_content != "always"):
            messages.append({"role": message.role, "content": message.parts[0].text})
        else:
            messages += _user(message) if message.role == "user" else _assistant(message, to)
    forced = request.forced_tool
    return present(
        messages=messages,
        tools=[{"type": "function", "function": function(tool)} for tool in request.tools] or None,
        tool_choice={"type": "function", "function": {"name": forced}} if forced else request.tool_choice,
        parallel_tool_calls=request.parallel_calls,
        stop=request.stop or None,
        reasoning_effort=effort(request, to),
        response_format=_response_format(request),
        **{to.quirks.max_tokens_field: request.max_tokens},
        **request.take_sampling("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"),
    )


def function(tool: Tool) -> Json:
    schema = {"type": "object", "properties": {}} | (tool.schema or {})
    return present(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict or None)


def effort(request: Request, to: Destination) -> str | None:
    if request.as_effort() and matches(to.model, to.quirks.no_reasoning_models):
        request.dropped.append("reasoning effort")
        return None
    return request.as_effort()


def json_reminder(request: Request, system: list[str]) -> list[str]:
    """OpenAI refuses JSON mode unless a message has the word in it."""
    if not request.json_output or request.json_output.schema:
        return []
    texts = system + [part.text for part in request.all_parts() if isinstance(part, Text)]
    return [] if any("json" in text.lower() for text in texts) else [JSON_ONLY]


def json_schema(output: JsonOutput) -> Json:
    return {"name": output.name, "schema": output.schema, "strict": output.strict}


def _response_format(request: Request) -> Json | None:
    if not (output := request.json_output):
        return None
    return {"type": "json_schema", "json_schema": json_schema(output)} if output.schema else {"type": "json_object"}


def _user(message: Message) -> list[Json]:
    """Tool messages hold text only, so their media opens the user message that follows them."""
    messages: list[Json] = []
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Result):
            media = [each for each in part.parts if isinstance(each, Media)]
            text = part.flagged(text_of(part.parts) or ("The result follows as an attachment." if media else ""))
            messages.append({"role": "tool", "tool_call_id": part.id, "content": text})
            parts += media
        else:
            parts.append(part)
    if any(isinstance(part, Media) for part in parts):
        messages.append({"role": "user", "content": [_part(part) for part in parts]})
    elif parts:
        messages.append({"role": "user", "content": text_of(parts)})
    return messages


def _part(part: Part) -> Json:
    if not isinstance(part, Media):
        return {"type": "text", "text": part.text}
    if part.is_image:
        return {
            "type": "image_url",
            "image_url": present(url=part.link, detail=part.detail if part.detail in ("low", "high") else None),
        }
    if part.data and part.is_pdf:
        return {"type": "file", "file": {"filename": part.name or "document.pdf", "file_data": part.link}}
    if part.data and part.mime in _AUDIO:
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": _AUDIO[part.mime]}}
    raise untranslatable(part.field, part.mime + " by URL" * bool(part.url))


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
    thoughts = [part for part in message.parts if isinstance(part, Thinking)]
    if to.quirks.reasoning_content == "always" or (thoughts and to.quirks.reasoning_content == "given"):
        rendered["reasoning_content"] = "".join(thought.text for thought in thoughts)
    for thought in thoughts:
        signed = as_object(thought.signature or "") or {}
        if calls and "extra_content" in signed:
            calls[0].setdefault("extra_content", signed["extra_content"])
        elif "reasoning_details" in signed:
            rendered["reasoning_details"] = signed["reasoning_details"]
    return [rendered | present(tool_calls=calls or None)]
