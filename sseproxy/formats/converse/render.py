"""Renders the neutral request for Bedrock's Converse.

Converse has one shape, but each family of models takes its own part of it, and spells reasoning in its own way.
"""

import re
from collections.abc import Callable
from itertools import count
from typing import Any, Literal

from msgspec import Struct

from sseproxy.core.jsontext import Json, as_text, present
from sseproxy.core.model import JSON_ONLY, Call, Media, Message, Part, Request, Result, Thinking, Tool, text_of
from sseproxy.core.profile import nearest_effort
from sseproxy.formats.anthropic.render import render as for_claude
from sseproxy.formats.interfaces import Destination, ProviderWire
from sseproxy.formats.reading import arguments_of, untranslatable
from sseproxy.formats.schemas import constrain_output, without_top_union

_OPENING = "(The conversation begins.)"
_GO_ON = "(The results have come.)"
_NO_OUTPUT = "(No output.)"
_ATTACHED = "(See the attachment.)"
_MEDIA_FORMATS = {  # by media type; the part of a type before its slash names the block, and any other is a document
    "image/png": "png",
    "image/jpeg": "jpeg",
    "image/jpg": "jpeg",
    "image/gif": "gif",
    "image/webp": "webp",
    "video/mp4": "mp4",
    "video/mpeg": "mpeg",
    "video/quicktime": "mov",
    "video/webm": "webm",
    "video/x-matroska": "mkv",
    "audio/aac": "aac",
    "audio/flac": "flac",
    "audio/mp3": "mp3",
    "audio/mpeg": "mp3",
    "audio/ogg": "ogg",
    "audio/wav": "wav",
    "application/pdf": "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
}

MAX_TEMPERATURE = 1.0
MAX_STOPS = 4  # the service takes more, but not every model does

_EFFORTS = ("low", "medium", "high")
_CACHE_POINT = {"cachePoint": {"type": "default"}}


class Family(Struct, kw_only=True, frozen=True):
    """The defaults are for a model of no known family."""

    is_claude: bool = False
    caches: bool = False  # it takes cache points
    rich_results: bool = False  # a tool's result may hold media and a status
    documents_in_results: bool = False
    results_alone: bool = False  # a turn with tool results may hold nothing else
    reasoning: Literal["reasoningConfig", "reasoning", "reasoning_effort", "reasoning_config"] | None = None
    takes_top_k: bool = False
    refuses_stops: bool = False  # so the gateway applies them


_FAMILIES = {  # the first that is found in a model's id
    r"claude": Family(is_claude=True, caches=True, rich_results=True, documents_in_results=True),
    r"nova-[a-z]+-v1": Family(caches=True, rich_results=True, takes_top_k=True),
    r"amazon\.nova": Family(caches=True, rich_results=True, reasoning="reasoningConfig", takes_top_k=True),
    r"gpt-oss|kimi": Family(reasoning="reasoning_effort", refuses_stops=True),
    r"openai\.": Family(reasoning="reasoning", refuses_stops=True),
    r"meta\.": Family(results_alone=True, refuses_stops=True),
    r"mistral\.|writer\.": Family(results_alone=True),
    r"qwen\.": Family(reasoning="reasoning_config"),
}


class ConverseWire(ProviderWire):
    """Says which ids Converse accepts, and takes out reasoning that it refused."""

    name = family = "converse"
    history_field = "messages"
    count_field = "inputTokens"
    call_id = re.compile(r"[\w.:-]{1,64}", re.ASCII)
    object_arguments = True

    def drop_reasoning(self, body: Json, is_foreign: Callable[[Any], bool]) -> bool:
        found = False
        for message in body.get("messages", ()):
            blocks = message["content"]
            kept = [block for block in blocks if not is_foreign(_signature(block))]
            if len(kept) < len(blocks):
                found, message["content"] = True, kept or [{"text": "(No answer.)"}]  # turns must still alternate
        if found:  # Claude would demand that the turn under way begins with reasoning
            body.get("additionalModelRequestFields", {}).pop("thinking", None)
        return found


def _signature(block: Json) -> Any:
    reasoning = block.get("reasoningContent", {})
    return reasoning.get("redactedContent") or reasoning.get("reasoningText", {}).get("signature")


def render(request: Request, to: Destination) -> Json:
    request.drop_unsigned_thoughts()
    request.drop_strict()
    request.drop_detail()
    constrain_output(request)
    family, tools = family_of(to.model), _tool_config(request)
    system, output = list(request.system), request.json_output
    if output and not output.schema:
        system.append(JSON_ONLY)
        request.dropped.append("JSON mode, sent as system text")
    body = present(
        system=[{"text": text} for text in system] or None,
        messages=MessageWriter(family, has_tools=bool(tools)).messages(request.messages),
        toolConfig=tools,
    )
    if to.operation == "count":
        return body
    settings, model_fields = _claude_settings(request, to) if family.is_claude else _settings(request, family)
    body |= present(inferenceConfig=settings or None, additionalModelRequestFields=model_fields or None)
    if output and output.schema:
        structure = {"jsonSchema": {"name": output.name, "schema": as_text(output.schema)}}
        body["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    if to.profile.cache_marks or (to.quirks.cache_marks and family.caches):
        _add_cache_points(body, anywhere=family.is_claude)
    return body


def family_of(model: str) -> Family:
    return next((family for mark, family in _FAMILIES.items() if re.search(mark, model)), Family())


def _settings(request: Request, family: Family) -> tuple[Json, Json]:
    """Returns Converse's own settings, and the fields that it hands on to the model."""
    if request.sampling.get("temperature", 0) > MAX_TEMPERATURE:
        request.sampling["temperature"] = MAX_TEMPERATURE
        request.dropped.append("temperature above 1")
    knobs = request.take_sampling("temperature", "top_p", *(["top_k"] if family.takes_top_k else []))
    model_fields = {"inferenceConfig": {"topK": knobs["top_k"]}} if "top_k" in knobs else {}
    settings = _inference_config(
        request.max_tokens, knobs, None if family.refuses_stops else request.take_stops(MAX_STOPS)
    )
    return settings, model_fields | _reasoning(request, family, is_limited=bool(settings.keys() - {"stopSequences"}))


def _claude_settings(request: Request, to: Destination) -> tuple[Json, Json]:
    """Claude's rules for thinking, sampling and limits are the same as in its own format."""
    search, has_marks = request.web_search, "cache_control" in request.dropped
    native = for_claude(request, to)
    # That took the search and the client's cache marks as carried, but only its settings are used here.
    request.web_search = search
    if has_marks:
        request.dropped.append("cache_control")
    effort = native.get("output_config", {}).get("effort")
    model_fields = present(
        thinking=native.get("thinking"), top_k=native.get("top_k"), output_config=effort and {"effort": effort}
    )
    return _inference_config(native["max_tokens"], native, native.get("stop_sequences")), model_fields


def _inference_config(limit: int | None, knobs: Json, stops: list[str] | None) -> Json:
    return present(maxTokens=limit, temperature=knobs.get("temperature"), topP=knobs.get("top_p"), stopSequences=stops)


def _reasoning(request: Request, family: Family, is_limited: bool) -> Json:
    effort = request.as_effort()
    if effort and family.reasoning == "reasoning":
        return {"reasoning": {"effort": effort}}
    if not effort or effort == "none":
        return {}
    if not family.reasoning:
        request.dropped.append("reasoning effort")
        return {}
    is_nova = family.reasoning == "reasoningConfig"  # at "high", it refuses a limit and any sampling
    allowed = nearest_effort(effort, _EFFORTS[:-1] if is_nova and is_limited else _EFFORTS)
    if allowed != effort:
        request.dropped.append(f"reasoning effort, sent as {allowed}")
    return {family.reasoning: {"type": "enabled", "maxReasoningEffort": allowed} if is_nova else allowed}


def _tool_config(request: Request) -> Json | None:
    """Converse cannot forbid calls, so tools that may not be called are left out."""
    if not request.tools or request.tool_choice == "none":
        return None
    if request.parallel_calls is False:
        request.dropped.append("parallel_tool_calls")
    config: Json = {"tools": list(map(_tool, request.tools))}
    if request.tool_choice == "required":  # "auto" is the default, and some models refuse any choice
        config["toolChoice"] = {"tool": {"name": request.forced_tool}} if request.forced_tool else {"any": {}}
    return config


def _tool(tool: Tool) -> Json:
    schema = without_top_union(tool.schema or {"properties": {}}) | {"type": "object"}
    return {"toolSpec": present(name=tool.name, description=tool.description or None, inputSchema={"json": schema})}


def _add_cache_points(body: Json, anywhere: bool) -> None:
    """Adds one after the fixed prefix and the last two user turns. Nova takes one only after text."""
    turns = [message["content"] for message in body["messages"] if message["role"] == "user"]
    for blocks in (body.get("system") or body.get("toolConfig", {}).get("tools"), *turns[-2:]):
        if blocks and (anywhere or "text" in blocks[-1]):
            blocks.append(_CACHE_POINT)


class MessageWriter:
    """Writes turns as Converse messages. Without tools Converse refuses past calls, so they become text."""

    def __init__(self, family: Family, has_tools: bool) -> None:
        self._family, self._has_tools = family, has_tools
        self._documents = count(1)

    def messages(self, turns: list[Message]) -> list[Json]:
        messages: list[Json] = []
        for turn in turns:
            blocks = [block for part in turn.parts for block in self._blocks(part)]
            if turn.role == "user":
                messages += self._user_messages(blocks)
            elif blocks:
                messages.append({"role": turn.role, "content": blocks})
        if messages[0]["role"] != "user":
            messages.insert(0, _text_message("user", _OPENING))
        last = messages[-1]["content"][-1]
        if messages[-1]["role"] == "assistant" and "text" in last:
            last["text"] = last["text"].rstrip()  # a prefill may not end on space
        return messages

    def _user_messages(self, blocks: list[Json]) -> list[Json]:
        results = [block for block in blocks if "toolResult" in block]
        rest = [block for block in blocks if "toolResult" not in block]
        if any("document" in block for block in rest) and not any("text" in block for block in rest):
            rest.append({"text": _ATTACHED})  # a document may not stand alone
        if results and rest and self._family.results_alone:
            return [
                {"role": "user", "content": results},
                _text_message("assistant", _GO_ON),
                {"role": "user", "content": rest},
            ]
        return [{"role": "user", "content": results + rest}] if blocks else []

    def _blocks(self, part: Part) -> list[Json]:
        if isinstance(part, Result):
            return self._result(part)
        if isinstance(part, Call) and self._has_tools:
            return [{"toolUse": {"toolUseId": part.id, "name": part.name, "input": arguments_of(part)}}]
        if isinstance(part, Call):
            return [{"text": f"[Called {part.name} with {part.text or '{}'}]"}]
        if isinstance(part, Thinking) and part.redacted:
            return [{"reasoningContent": {"redactedContent": part.signature}}]
        if isinstance(part, Thinking):
            return [{"reasoningContent": {"reasoningText": {"text": part.text, "signature": part.signature}}}]
        return [self._media(part) if isinstance(part, Media) else {"text": part.text}]

    def _result(self, result: Result) -> list[Json]:
        if self._has_tools and self._family.rich_results:
            content = [block for part in result.parts for block in self._blocks(part)] or [{"text": _NO_OUTPUT}]
            beside = []
            if not self._family.documents_in_results:
                beside = [block for block in content if "document" in block]
                content = [{"text": _ATTACHED} if "document" in block else block for block in content]
            status = "error" if result.is_error else None
            return [{"toolResult": present(toolUseId=result.id, content=content, status=status)}, *beside]
        media = [self._media(part) for part in result.parts if isinstance(part, Media)]
        text = result.flagged(text_of(result.parts) or (_ATTACHED if media else _NO_OUTPUT))
        if self._has_tools:
            return [{"toolResult": {"toolUseId": result.id, "content": [{"text": text}]}}, *media]
        return [{"text": f"Result of {result.name}: {text}"}, *media]

    def _media(self, media: Media) -> Json:
        if media.url and not media.url.startswith("s3://"):
            raise untranslatable(media.field, "a web address; Bedrock takes only the bytes or s3://")
        if not (format := _MEDIA_FORMATS.get(media.mime.lower())):
            raise untranslatable(media.field, media.mime)
        source = {"s3Location": {"uri": media.url}} if media.url else {"bytes": media.data}
        kind = media.mime.lower().partition("/")[0]
        if kind != "application":
            return {kind: {"format": format, "source": source}}
        name = f"Document {next(self._documents)}"  # names must differ, and few characters are allowed in them
        return {"document": {"format": format, "name": name, "source": source}}


def _text_message(role: str, text: str) -> Json:
    return {"role": role, "content": [{"text": text}]}
