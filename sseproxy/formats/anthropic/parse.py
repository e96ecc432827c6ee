"""Parses an Anthropic request into the neutral model."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from sseproxy.core.jsontext import Json, as_text
from sseproxy.core.model import Call, Hosted, JsonOutput, Message, Part, Request, Result, Text, Tool, WebSearch
from sseproxy.core.signatures import unseal
from sseproxy.formats.reading import (
    Shape,
    add_system,
    cache_mark,
    choose_tool,
    choose_tools,
    inline,
    linked,
    loaded,
    read_body,
    typed,
    untranslatable,
)

_BILLING_BLOCK = "x-anthropic-billing-header"  # differs in every request, which defeats prompt caches
_FUNCTION = (None, "custom")
_REFUSED = ("mcp_servers", "container", "thread", "compaction")
_VENDORS_NOTES = ("_tool_use", "_tool_result", "mcp_tool_listing", "fallback")  # the text that they led to stays


class _Attachment(Shape):
    type: str = ""
    media_type: str = ""
    data: str = ""
    url: str | None = None
    content: str | list[_Block] | None = None


class _Block(Shape, gc=False):
    type: str
    text: str = ""
    cache_control: Json | None = None
    source: _Attachment | str | None = None
    title: str | None = None
    context: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    tool_name: str = ""
    content: str | list[_Block] | Json | None = None
    is_error: bool | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    tool: _ToolChange | None = None
    caller: Any = None  # a reply says who made each call, which asks for nothing


class _Message(Shape, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] = ""
    clear_at: str | None = None  # these two on a system message
    output_config: _Output | None = None


class _Tool(Shape):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    cache_control: Json | None = None
    allowed_domains: list[str] | None = None  # this and the fields below belong to a web search
    blocked_domains: list[str] | None = None
    user_location: Json | None = None
    max_uses: int | None = None


class _ToolChange(Shape):
    type: str | None = None
    name: str = ""
    definition: _Tool | None = None


class _Choice(Shape):
    type: str
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Shape):
    type: str = "enabled"
    budget_tokens: int | None = None


class _Format(Shape):
    schema: Json
    type: str | None = None


class _Output(Shape):
    effort: str | None = None
    format: _Format | None = None


class _Body(Struct):
    messages: list[_Message]
    system: str | list[_Block] | None = None
    max_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    thinking: ThinkingConfig | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None
    cache_control: Json | None = None


_read_messages = Decoder(list[_Message]).decode


def parse(fields: Json) -> Request:
    data = loaded(fields, messages=_read_messages)
    body, request = read_body(data, _Body, _REFUSED)
    if isinstance(resumption := data.get("resumption"), dict) and resumption.get("token"):
        raise untranslatable("resumption", "with a token")
    if data.get("inference_geo") not in (None, "global"):
        raise untranslatable("inference_geo")
    for part in _parts(request, body.system, "system"):
        if part.text.startswith(_BILLING_BLOCK):
            request.dropped.append(_BILLING_BLOCK)
            part.text = part.text.partition("\n")[2]
        add_system(request, [part])
    for index, tool in enumerate(body.tools or ()):
        _declare(request, tool, f"tools[{index}]")
    output = body.output_config or _Output()
    request.effort = output.effort
    _history(request, body.messages)
    if body.cache_control and request.messages and (last := request.messages[-1].parts):
        last[-1].cache = cache_mark(request, body.cache_control)
    if choice := body.tool_choice:
        read_choice(request, choice.type, choice.name)
        request.parallel_calls = False if choice.disable_parallel_tool_use else None
    request.max_tokens = body.max_tokens
    request.stop, request.stop_field = body.stop_sequences or [], "stop_sequences"
    if wanted := output.format or body.output_format:
        request.json_output = JsonOutput(schema=wanted.schema)
    read_thinking(request, body.thinking)
    return request


def read_choice(request: Request, kind: str, name: str | None) -> None:
    choose_tools(request, kind, "tool_choice", {"any": "required", "tool": "required"})
    if name:
        choose_tool(request, name)


def read_thinking(request: Request, thinking: ThinkingConfig | None) -> None:
    if thinking and thinking.type == "disabled":
        request.effort, request.budget = "none", None
    elif thinking:
        request.budget = thinking.budget_tokens or -1


def read_content(request: Request, message: Json, where: str) -> list[Part]:
    """Reads Anthropic's blocks from a message of another format."""
    turn = {"role": "user", "content": message["content"]}
    return _parts(request, typed({"messages": [turn]}, _Body, request.dropped).messages[0].content, where)


def _declare(request: Request, tool: _Tool, where: str) -> None:
    if tool.type in _FUNCTION:
        declared = Tool(name=tool.name, description=tool.description, schema=tool.input_schema, strict=tool.strict)
        declared.cache = cache_mark(request, tool.cache_control)
        request.tools.append(declared)
        return
    hosted = Hosted(field=where, kind=str(tool.type), name=tool.name)
    if hosted.kind.startswith("web_search"):
        hosted.search = WebSearch(
            allowed_domains=tool.allowed_domains,
            blocked_domains=tool.blocked_domains,
            location=tool.user_location,
            max_uses=tool.max_uses,
        )
    request.hosted.append(hosted)


def _history(request: Request, messages: list[_Message]) -> None:
    last_user = next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), -1)
    for index, message in enumerate(messages):
        parts = _parts(request, message.content, f"messages[{index}].content")
        if message.role != "system":
            request.messages.append(Message(message.role, parts))
            continue
        if message.clear_at != "next_user_message" or index > last_user:
            add_system(request, parts)
        if message.output_config:
            request.effort = message.output_config.effort or request.effort


def _parts(request: Request, content: str | list[_Block] | Json | None, where: str) -> list[Part]:
    if not isinstance(content, list):
        return [Text(text=content if isinstance(content, str) else as_text(content))] if content else []
    parts: list[Part] = []
    for index, block in enumerate(content):
        if block.type == "text":
            parts.append(Text(text=block.text))
        elif block.type == "compaction":
            if block.content:  # the summary takes the place of all before it; one that failed has no content
                request.messages[:] = [Message("user", _parts(request, block.content, f"{where}[{index}].content"))]
                parts.clear()
        else:
            parts += _block(request, block, f"{where}[{index}]")
        if block.cache_control and parts:
            parts[-1].cache = cache_mark(request, block.cache_control)
    return parts


def _block(request: Request, block: _Block, where: str) -> list[Part]:
    kind = block.type
    if kind == "tool_use":
        return [Call(id=block.id, name=block.name, text=as_text(block.input or {}))]
    if kind == "tool_result":
        parts = _parts(request, block.content, f"{where}.content")
        return [
            Result(
                id=block.tool_use_id,
                parts=parts,
                is_error=bool(block.is_error),
                cache=parts[-1].cache if parts else None,
            )
        ]
    if kind in ("thinking", "redacted_thinking"):
        return [*unseal(block.signature or block.data, block.thinking or "")]
    if kind in ("image", "document") and isinstance(block.source, _Attachment):
        return _attachment(request, block, block.source, where)
    if kind == "tool_reference":
        return [Text(text=f"The tool {block.tool_name} is available.")]
    if kind in ("tool_addition", "tool_removal") and (change := block.tool):
        if change.definition:
            _declare(request, change.definition, where)
        request.offered[change.definition.name if change.definition else change.name] = kind == "tool_addition"
        return []
    if kind == "search_result":
        heading = [Text(text=line) for line in (block.title, block.source) if isinstance(line, str)]
        return [*heading, *_parts(request, block.content, f"{where}.content")]
    if kind.endswith(_VENDORS_NOTES):
        request.dropped.append(kind)
        return []
    raise untranslatable(where, kind)


def _attachment(request: Request, block: _Block, source: _Attachment, where: str) -> list[Part]:
    context: list[Part] = [Text(text=block.context)] if block.context else []
    if source.type == "base64":
        return [*context, inline(source.media_type, source.data, where, block.title)]
    if source.type in ("text", "content"):
        return [Text(text=block.title or ""), *context, *_parts(request, source.data or source.content, where)]
    default_mime = "image/jpeg" if block.type == "image" else "application/pdf"
    return [*context, linked(source.url, default_mime, where, block.title)]
