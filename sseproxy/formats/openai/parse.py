"""Parses a Chat Completions request into the neutral model.

Cursor and LiteLLM's users mix in Anthropic's and Responses' spellings of tools, blocks and settings.
"""

from typing import Any, Literal

from msgspec import Struct, field

from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, as_text
from sseproxy.core.model import (
    Call,
    Hosted,
    JsonOutput,
    Message,
    Part,
    Request,
    Result,
    Text,
    Thinking,
    Tool,
    WebSearch,
)
from sseproxy.core.signatures import is_sealed, unseal
from sseproxy.formats.anthropic.parse import ThinkingConfig, read_choice, read_content, read_thinking
from sseproxy.formats.reading import (
    Shape,
    add_system,
    attached,
    cache_mark,
    choose_tool,
    choose_tools,
    image,
    inline,
    is_filled,
    loaded,
    read_body,
    text_only,
    untranslatable,
)

_REFUSED = (
    *("functions", "function_call"),  # they need replies in an older shape
    *("logit_bias", "search_domain_filter", "grammar", "structured_outputs"),  # these restrict the answer
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_ANTHROPIC_BLOCKS = frozenset(("tool_use", "tool_result", "image", "document", "redacted_thinking"))


class _Media(Shape):
    url: str | None = None
    detail: str | None = None
    data: str = ""
    format: str = "wav"
    file_data: str | None = None
    filename: str | None = None


class _Part(Shape):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Media | str = field(default_factory=_Media)
    input_audio: _Media = field(default_factory=_Media)
    file: _Media = field(default_factory=_Media)
    cache_control: Json | None = None
    id: Any = None  # this and the fields below belong to Anthropic's blocks, which that parser reads
    name: Any = None
    input: Any = None
    tool_use_id: Any = None
    content: Any = None
    is_error: Any = None
    source: Any = None
    title: Any = None
    context: Any = None
    thinking: Any = None
    signature: Any = None
    data: Any = None


class Domains(Shape):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class _Function(Shape):
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    arguments: str | Json | None = None
    input: str = ""


class _Tool(_Function):
    """A declaration, a call and a forced choice all have this shape. Other formats leave out the inner object."""

    type: str | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    cache_control: Json | None = None
    index: Any = None  # a streamed call's place, which asks for nothing
    filters: Domains | None = None  # this and the fields below belong to a web search
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None

    def __post_init__(self) -> None:
        if self.custom and not self.custom.name:
            self.custom = None
        if self.function and not self.function.name:
            self.function = None

    def definition(self) -> _Function | None:
        is_flat = self.name and self.type in (None, "function", "custom")
        return self.custom or self.function or (self if is_flat else None)

    def takes_text(self) -> bool:
        return bool(self.custom) or (self.type == "custom" and not (self.function or self.input_schema))


class _Allowed(Shape):
    mode: str
    tools: list[_Tool]


class _Choice(_Tool):
    allowed_tools: _Allowed | None = None
    disable_parallel_tool_use: bool | None = None


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[_Tool] | None = None
    tool_call_id: str | None = None
    tools: list[_Tool] | None = None  # Kimi declares further ones in a system message
    function_call: Any = None
    audio: Any = None
    reasoning_content: str | None = None
    reasoning: str | Json | None = None
    reasoning_details: list[Json] | None = None


class Schema(Shape):
    name: str = "output"
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Format(Schema):
    """Together and llama.cpp take the schema at this level."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


class _Reasoning(Shape):
    """OpenRouter's setting for reasoning."""

    effort: str | None = None
    max_tokens: int | None = None
    enabled: bool | None = None


class _Location(Shape):
    type: str | None = None
    approximate: Json | None = None


class _Search(Shape):
    user_location: _Location | None = None
    filters: Domains | None = None


class _Body(Struct):
    messages: list[_Message]
    system: str | list[_Part] | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | _Choice | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    modalities: list[str] | None = None
    reasoning_effort: str | None = None
    reasoning: _Reasoning | None = None
    thinking: ThinkingConfig | None = None
    response_format: _Format | None = None
    web_search_options: _Search | None = None
    prompt_cache_key: str | None = None


def parse(fields: Json) -> Request:
    data = loaded(fields)
    body, request = read_body(data, _Body, _REFUSED)
    request.cache_key = body.prompt_cache_key
    if (body.n or 1) > 1:
        raise untranslatable("n", "above 1")
    text_only(request, body.modalities, "modalities")
    if body.system:
        add_system(request, _parts(request, body.system, "system"))
    for index, message in enumerate(body.messages):
        _message(request, message, data["messages"][index], f"messages[{index}]")
    for index, tool in enumerate(body.tools or ()):
        _declare(request, tool, f"tools[{index}]")
    if options := body.web_search_options:
        place = options.user_location.approximate if options.user_location else None
        search = web_search(options.filters, {"type": "approximate"} | place if place else None)
        request.hosted.append(Hosted(field="web_search_options", kind="web_search", search=search))
    request.parallel_calls = body.parallel_tool_calls
    _tool_choice(request, body.tool_choice)
    reasoning = body.reasoning or _Reasoning()
    request.effort, request.budget = body.reasoning_effort or reasoning.effort, reasoning.max_tokens
    if reasoning.enabled is False:
        request.effort, request.budget = "none", None
    elif reasoning.enabled and not (request.effort or request.budget):
        request.effort = "medium"  # as OpenRouter reads it
    read_thinking(request, body.thinking)
    request.max_tokens = body.max_completion_tokens or body.max_tokens
    request.stop = [body.stop] if body.stop and isinstance(body.stop, str) else list(body.stop or ())
    if wanted := body.response_format:
        request.json_output = json_output(wanted.type, wanted.json_schema or wanted)
    return request


def _declare(request: Request, tool: _Tool, where: str) -> None:
    if not (each := tool.definition()):
        kind = str(tool.type)
        domains = tool.filters or Domains(tool.allowed_domains, tool.blocked_domains)
        search = web_search(domains, None) if kind.startswith("web_search") else None
        request.hosted.append(Hosted(field=where, kind=kind, name=tool.name, search=search))
    elif tool.takes_text():
        request.tools.append(custom_tool(each.name, each.description, each.format))
    else:
        schema, cache = each.parameters or each.input_schema, cache_mark(request, tool.cache_control)
        request.tools.append(
            Tool(name=each.name, description=each.description, schema=schema, strict=each.strict, cache=cache)
        )


def web_search(domains: Domains | None, location: Json | None) -> WebSearch:
    domains = domains or Domains()
    return WebSearch(
        allowed_domains=domains.allowed_domains, blocked_domains=domains.blocked_domains, location=location
    )


def custom_tool(name: str, description: str | None, grammar: Json | None) -> Tool:
    """A free-text tool as a function of one string, which every provider can call."""
    definition = (grammar or {}).get("grammar", grammar or {})
    rules = f"\n\n`input` must follow this grammar:\n{definition['definition']}" if "definition" in definition else ""
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return Tool(name=name, description=(description or "") + rules, schema=schema, custom=True)


def json_output(kind: str, spec: Schema) -> JsonOutput | None:
    if kind == "text":
        return None
    return JsonOutput(schema=spec.schema, name=spec.name, description=spec.description, strict=bool(spec.strict))


def _message(request: Request, message: _Message, given: Json, where: str) -> None:
    for name in ("function_call", "audio"):
        if is_filled(getattr(message, name)):
            raise untranslatable(f"{where}.{name}")
    content = message.content
    if message.tools:
        for index, tool in enumerate(message.tools):
            _declare(request, tool, f"{where}.tools[{index}]")
        if message.role == "system" and not content:
            return
    if isinstance(content, list) and any(part.type in _ANTHROPIC_BLOCKS for part in content):
        parts = read_content(request, given, f"{where}.content")
    else:
        parts = _parts(request, content, f"{where}.content")
    if message.role in ("tool", "function"):
        request.messages.append(
            Message("user", [Result(id=message.tool_call_id, parts=parts, cache=parts[-1].cache if parts else None)])
        )
        return
    if message.name:
        request.dropped.append("messages.name")
    if message.role == "assistant":
        calls = [_call(call, f"{where}.tool_calls") for call in message.tool_calls or ()]
        parts = [*_thoughts(message), *parts, Text(text=message.refusal or ""), *calls]
        request.messages.append(Message("assistant", parts))
    elif message.role == "user":
        request.messages.append(Message("user", parts))
    else:
        add_system(request, parts)


def _parts(request: Request, content: str | list[_Part] | None, where: str) -> list[Part]:
    if isinstance(content, str):
        return [Text(text=content)]
    parts = []
    for index, part in enumerate(content or ()):
        parts.append(_part(request, part, f"{where}[{index}]"))
        parts[-1].cache = cache_mark(request, part.cache_control)
    return parts


def _part(request: Request, part: _Part, where: str) -> Part:
    if part.type in ("text", "refusal", "input_text", "output_text"):
        return Text(text=part.text or part.refusal or "")
    if part.type == "thinking":  # Mistral's, in a reply that the client sends back
        request.dropped.append("reasoning from another provider")
        return Text()
    if part.type in ("image_url", "input_image"):
        given = _Media(url=part.image_url) if isinstance(part.image_url, str) else part.image_url
        return image(given.url, given.detail, where)
    if part.type == "input_audio":
        return inline(f"audio/{part.input_audio.format}", part.input_audio.data, where)
    if part.type == "file":
        return attached(part.file.file_data, where, part.file.filename)
    raise untranslatable(where, part.type)


def _thoughts(message: _Message) -> list[Thinking]:
    sealed = [detail["data"] for detail in message.reasoning_details or () if is_sealed(detail.get("data"))]
    if sealed:
        return [thought for envelope in sealed for thought in unseal(envelope)]
    shown = message.reasoning or message.reasoning_content
    return [Thinking(text=shown)] if isinstance(shown, str) else []


def _call(call: _Tool, where: str) -> Call:
    if not (each := call.definition()):
        raise bad_request(where, "holds a call without a function's name.")
    arguments = {"input": each.input} if call.takes_text() else each.arguments
    return Call(
        id=call.id or "", name=each.name, text=as_text(arguments) if isinstance(arguments, dict) else arguments or ""
    )


def _tool_choice(request: Request, choice: str | _Choice | None) -> None:
    if isinstance(choice, str):
        choose_tools(request, choice, "tool_choice", {"any": "required"})  # Mistral's word
    elif choice and choice.type in ("auto", "none", "any", "required", "tool"):
        read_choice(request, choice.type, choice.name)
        request.parallel_calls = False if choice.disable_parallel_tool_use else request.parallel_calls
    elif choice:
        allowed = choice.allowed_tools or _Allowed("required", [choice])
        choose_tools(request, allowed.mode, "tool_choice")
        names = [named.name if (named := tool.definition()) else str(tool.type) for tool in allowed.tools]
        if len(names) == 1:
            choose_tool(request, names[0])
        else:
            request.allowed_tools = names
