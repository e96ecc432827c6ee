"""Parses a Responses request into the neutral model."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from sseproxy.core.jsontext import Json, as_text
from sseproxy.core.model import Call, Hosted, Message, Part, Request, Result, Text, Tool, qualified
from sseproxy.core.signatures import unseal
from sseproxy.formats.openai.parse import Domains, Schema, custom_tool, json_output, web_search
from sseproxy.formats.reading import (
    Shape,
    add_system,
    attached,
    choose_tool,
    choose_tools,
    image,
    inline,
    linked,
    loaded,
    read_body,
    typed,
    untranslatable,
)

_REFUSED = ("previous_response_id", "conversation", "prompt", "background")
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search", "mcp_")


class _Audio(Shape):
    data: str = ""
    format: str = "wav"


class _Part(Shape, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    input_audio: _Audio | None = None
    annotations: Any = None
    logprobs: Any = None  # a reply has them, and they ask for nothing


class _Tool(Shape):
    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    mode: str = "required"
    tools: list[_Tool] | None = None
    filters: Domains | None = None
    external_web_access: bool | None = None
    user_location: Json | None = None


class _ToolUpdate(Shape):
    replace: list[_Tool] | None = None
    add: list[_Tool] | None = None
    remove: list[_Tool] | None = None


class _Item(Shape, gc=False):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[_Part] | Json | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    tools: list[Json] | _ToolUpdate | None = None
    phase: str | None = None
    reasoning: _Reasoning | None = None  # these two in a configuration update
    text: _Text | str | None = None
    id: Any = None  # a reply has these two, and they ask for nothing
    status: Any = None


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(Shape):
    format: _Format | None = None


class _Reasoning(Shape):
    effort: str | None = None


class _Tools(Struct):
    tools: list[_Tool] | None = None


class _Body(_Tools):
    input: str | list[_Item] = ""
    instructions: str | None = None
    tool_choice: str | _Tool | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    prompt_cache_key: str | None = None


_read_input = Decoder(str | list[_Item]).decode


def parse(fields: Json) -> Request:
    data = loaded(fields, input=_read_input)
    body, request = read_body(data, _Body, _REFUSED)
    request.cache_key = body.prompt_cache_key
    request.system = [body.instructions or ""]
    _declare(request, body.tools)
    _configure(request, body.reasoning, body.text)
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        _item(request, item, f"input[{index}]")
    _tool_choice(request, body.tool_choice)
    request.parallel_calls, request.max_tokens = body.parallel_tool_calls, body.max_output_tokens
    return request


def _configure(request: Request, reasoning: _Reasoning | None, text: _Text | None) -> None:
    if reasoning and reasoning.effort:
        request.effort = reasoning.effort
    if text and text.format:
        request.json_output = json_output(text.format.type, text.format)


def _update_tools(request: Request, update: _ToolUpdate) -> None:
    if update.replace is not None:
        request.tools, request.hosted = [], []
    _declare(request, update.replace)
    _declare(request, update.add)
    for each in update.remove or ():
        if each.type == "namespace" and not each.tools:
            request.offered[qualified(each.name, "")] = False
        names = [qualified(each.name, tool.name) for tool in each.tools or ()]
        request.offered |= dict.fromkeys(names or [qualified(each.namespace, each.name or each.type)], False)


def _declare(request: Request, tools: list[_Tool] | None, namespace: str | None = None) -> None:
    for index, each in enumerate(tools or ()):
        if each.type == "namespace":
            _declare(request, each.tools, each.name)
            continue
        if each.type == "custom":
            tool = custom_tool(each.name, each.description, each.format)
        elif each.type == "function":
            tool = Tool(name=each.name, description=each.description, schema=each.parameters, strict=each.strict)
        else:
            request.hosted.append(_hosted(each, f"tools[{index}]"))
            request.offered.pop(each.type, None)
            continue
        tool.namespace = namespace
        request.tools.append(tool)
        for name in (tool.name, ""):
            request.offered.pop(qualified(namespace, name), None)


def _hosted(tool: _Tool, where: str) -> Hosted:
    hosted = Hosted(field=where, kind=tool.type, name=tool.type)
    if tool.type.startswith("web_search"):
        hosted.name = "web_search"
        hosted.search = web_search(tool.filters, tool.user_location)
        hosted.search.offline = tool.external_web_access is False
    return hosted


def _item(request: Request, item: _Item, where: str) -> None:
    kind = item.type or ("message" if item.role else "item_reference")
    if kind == "message":
        parts = _parts(request, item.content, f"{where}.content")
        if item.role in ("system", "developer"):
            add_system(request, parts)
        else:
            if item.phase:
                parts = [Text(text=part.text, phase=item.phase) if type(part) is Text else part for part in parts]
            request.messages.append(Message("assistant" if item.role == "assistant" else "user", parts))
    elif kind in ("function_call", "custom_tool_call"):
        arguments = {"input": item.input or ""} if kind == "custom_tool_call" else item.arguments or ""
        text = arguments if isinstance(arguments, str) else as_text(arguments)
        call = Call(id=item.call_id or "", name=item.name or "", namespace=item.namespace, text=text)
        request.messages.append(Message("assistant", [call]))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = Result(id=item.call_id, parts=_parts(request, item.output, f"{where}.output"))
        request.messages.append(Message("user", [result]))
    elif kind == "reasoning":
        shown = item.summary or (item.content if isinstance(item.content, list) else [])
        thoughts = unseal(item.encrypted_content, "\n\n".join(part.text or "" for part in shown))
        request.messages.append(Message("assistant", [*thoughts]))
    elif kind == "configuration_update":
        _configure(request, item.reasoning, item.text if isinstance(item.text, _Text) else None)
        if isinstance(item.tools, _ToolUpdate):
            _update_tools(request, item.tools)
    elif kind == "additional_tools" or kind.startswith(_HOSTED):
        if kind in ("additional_tools", "tool_search_output"):
            _declare(request, typed({"tools": item.tools}, _Tools, request.dropped).tools)
        else:
            request.dropped.append(kind)  # what a hosted tool did; the text that it led to stays
    else:
        raise untranslatable(where, kind)


def _parts(request: Request, content: str | list[_Part] | Json | None, where: str) -> list[Part]:
    if isinstance(content, list):
        return [_part(request, part, f"{where}[{index}]") for index, part in enumerate(content)]
    return [Text(text=as_text(content) if isinstance(content, dict) else content or "")]


def _part(request: Request, part: _Part, where: str) -> Part:
    if part.annotations:
        request.dropped.append("input.content.annotations")
    if part.type in ("input_text", "output_text", "text", "refusal"):
        return Text(text=part.text or part.refusal or "")
    if part.input_audio:
        return inline(f"audio/{part.input_audio.format}", part.input_audio.data, where)
    if part.type == "input_image":
        return image(part.image_url, part.detail, where)
    if part.type == "input_file" and part.file_url:
        return linked(part.file_url, "application/pdf", where, part.filename)
    if part.type == "input_file":
        return attached(part.file_data, where, part.filename)
    raise untranslatable(where, part.type)


def _tool_choice(request: Request, choice: str | _Tool | None) -> None:
    if isinstance(choice, str):
        choose_tools(request, choice, "tool_choice")
    elif choice:
        choose_tools(request, choice.mode, "tool_choice")
        for tool in choice.tools or [choice]:
            if tool.type in ("function", "custom"):
                request.allowed_tools.append(qualified(tool.namespace, tool.name))
            elif not choice.tools or len(choice.tools) == 1:  # among others it is dropped
                choose_tool(request, _hosted(tool, "tool_choice").name)
