"""Parses a Gemini request into the neutral model."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from typing import Any

from sseproxy.core.jsontext import Json, as_text, present, without
from sseproxy.core.model import Call, Hosted, JsonOutput, Message, Part, Request, Result, Text, Tool, WebSearch
from sseproxy.core.profile import EFFORTS
from sseproxy.core.signatures import is_sealed, unseal
from sseproxy.formats.gemini.wire import camel_case, counted, either_schema
from sseproxy.formats.reading import (
    Shape,
    add_system,
    choose_tools,
    inline,
    linked,
    loaded,
    new_request,
    read_body,
    text_only,
    untranslatable,
)

_MODES = {"AUTO": "auto", "VALIDATED": "auto", "MODE_UNSPECIFIED": "auto", "ANY": "required", "NONE": "none"}
_SEARCHES = ("googleSearch", "googleSearchRetrieval", "enterpriseWebSearch")
_STORED = "https://generativelanguage.googleapis.com/"


class _Camel(Shape, rename="camel"):
    pass


class _Blob(_Camel):
    mime_type: str | None = None
    data: str = ""
    file_uri: str = ""


class _Function(_Camel):
    name: str = ""
    id: str | None = None
    args: Json | None = None
    response: Any = None
    parts: list[_Part] | None = None


class _Part(_Camel):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    inline_data: _Blob | None = None
    file_data: _Blob | None = None
    function_call: _Function | None = None
    function_response: _Function | None = None
    executable_code: Json | None = None
    code_execution_result: Json | None = None
    tool_call: Any = None
    tool_response: Any = None


class _Content(_Camel):
    role: str | None = None
    parts: list[_Part] | None = None


class _Declaration(_Camel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    parameters_json_schema: Json | None = None


class _Search(_Camel):
    exclude_domains: list[str] | None = None


class _Tool(_Camel, forbid_unknown_fields=False):  # any other field is a hosted tool
    google_search: _Search | None = None
    google_search_retrieval: _Search | None = None
    enterprise_web_search: _Search | None = None
    function_declarations: list[_Declaration] | None = None


class _Calling(_Camel):
    mode: str | None = None
    allowed_function_names: list[str] | None = None


class _ToolConfig(_Camel):
    function_calling_config: _Calling | None = None


class _Thinking(_Camel):
    thinking_budget: int | None = None
    thinking_level: str | None = None
    include_thoughts: bool | None = None


class _TextFormat(_Camel):
    mime_type: str | None = None
    schema: Json | None = None


class _Format(_Camel):
    text: _TextFormat | None = None


class _Generation(_Camel, forbid_unknown_fields=False):  # `new_request` lists the others
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop_sequences: list[str] | None = None
    candidate_count: int | None = None
    response_modalities: list[str] | None = None
    response_mime_type: str | None = None
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    response_format: list[_Format] | _Format | None = None
    thinking_config: _Thinking | None = None


class _Body(_Camel, forbid_unknown_fields=False):
    contents: list[_Content]
    system_instruction: _Content | str | None = None
    tools: list[_Tool] | None = None
    tool_config: _ToolConfig | None = None
    generation_config: _Generation | None = None


def parse(fields: Json) -> Request:
    data = camel_case(counted(loaded(fields)))
    body, request = read_body(data, _Body, ("cachedContent", "continuationToken"))
    config = body.generation_config or _Generation()
    settings = new_request(data.get("generationConfig") or {}, config)
    request.sampling, request.dropped = settings.sampling, settings.dropped + request.dropped
    history = _History(request)
    system = body.system_instruction
    add_system(request, [Text(text=system)] if isinstance(system, str) else history.parts(system, "systemInstruction"))
    for index, content in enumerate(body.contents):
        history.add(content, f"contents[{index}]")
    for index, tool in enumerate(body.tools or ()):
        for kind in without(present(**data["tools"][index]), "functionDeclarations"):
            given = tool.google_search or tool.enterprise_web_search or _Search()
            search = WebSearch(blocked_domains=given.exclude_domains)
            request.hosted.append(
                Hosted(field=f"tools[{index}]", kind=kind, search=search if kind in _SEARCHES else None)
            )
        for each in tool.function_declarations or ():
            schema = either_schema(each.parameters_json_schema, each.parameters)
            request.tools.append(Tool(name=each.name, description=each.description, schema=schema))
    if calling := body.tool_config and body.tool_config.function_calling_config:
        choose_tools(request, (calling.mode or "AUTO").upper(), "toolConfig.functionCallingConfig.mode", _MODES)
        request.allowed_tools = calling.allowed_function_names or []
        request.tool_choice_field = "toolConfig"
        if (calling.mode or "").upper() == "VALIDATED":
            request.dropped.append("mode VALIDATED")
    _generation(request, config)
    return request


def _generation(request: Request, config: _Generation) -> None:
    if (config.candidate_count or 1) > 1:
        raise untranslatable("generationConfig.candidateCount", "above 1")
    text_only(request, config.response_modalities, "generationConfig.responseModalities")
    _output(request, config)
    if config.top_k is not None:
        request.sampling["top_k"] = round(config.top_k)  # Google's SDK sends 40.0
    request.max_tokens = config.max_output_tokens
    request.stop, request.stop_field = config.stop_sequences or [], "generationConfig.stopSequences"
    thinking = config.thinking_config or _Thinking()
    level = (thinking.thinking_level or "").lower()
    request.effort = level if level in EFFORTS else None
    if thinking.thinking_budget == 0:
        request.effort = "none"
    else:
        request.budget = thinking.thinking_budget or (-1 if thinking.include_thoughts else None)


def _output(request: Request, config: _Generation) -> None:
    field, mime = "generationConfig.responseMimeType", config.response_mime_type
    schema = either_schema(config.response_json_schema, config.response_schema)
    if given := config.response_format:
        field = "generationConfig.responseFormat"
        formats = given if isinstance(given, list) else [given]
        text = next((each.text for each in formats if each.text), None)
        if not text:
            raise untranslatable(field, "without text")
        mime, schema = text.mime_type or mime, either_schema(text.schema, None) or schema
    spelled = (mime or "text/plain").lower().replace("_", "/")  # `responseFormat` has APPLICATION_JSON
    if spelled not in ("text/plain", "application/json"):
        raise untranslatable(field, str(mime))
    if schema or spelled == "application/json":
        request.json_output = JsonOutput(schema=schema)


class _History:
    """Gives each call an id, and finds the call that each response answers: by id, else by name and order."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._calls = 0
        self._waiting: defaultdict[str, deque[str]] = defaultdict(deque)  # ids by name; some may be answered
        self._unanswered: Counter[tuple[str, str | None]] = Counter()  # by name and id

    def add(self, content: _Content, where: str) -> None:
        by_model = content.role in ("model", "assistant")
        messages = self._request.messages
        if by_model and messages and messages[-1].role == "user":
            self._waiting.clear()
            self._unanswered.clear()
        parts = self.parts(content, where)
        if content.role == "system":
            add_system(self._request, parts)
            return
        messages.append(Message("assistant" if by_model else "user", [p for p in parts if not isinstance(p, Result)]))
        messages += [Message("user", [part]) for part in parts if isinstance(part, Result)]

    def parts(self, content: _Content | _Function | None, where: str) -> list[Part]:
        parts: list[Part] = []
        for index, part in enumerate((content and content.parts) or ()):
            if is_sealed(part.thought_signature):
                parts += unseal(part.thought_signature)
            elif part.thought_signature:
                self._request.dropped.append("thoughtSignature")
            if not part.thought:  # a thought that we wrote is in its envelope
                parts += self._part(part, f"{where}.parts[{index}]")
        return parts

    def _part(self, part: _Part, where: str) -> list[Part]:
        if call := part.function_call:
            self._calls += 1
            call_id = call.id or f"call_{self._calls}"
            self._waiting[call.name].append(call_id)
            self._unanswered[call.name, call_id] += 1
            return [Call(id=call_id, name=call.name, text=as_text(call.args or {}))]
        if part.function_response:
            return [self._result(part.function_response, f"{where}.functionResponse")]
        if blob := part.inline_data:
            return [inline(blob.mime_type or "", blob.data, where)]
        if file := part.file_data:
            return [linked(None if file.file_uri.startswith(_STORED) else file.file_uri, file.mime_type or "", where)]
        if code := part.executable_code or part.code_execution_result:
            return [Text(text=as_text(code))]
        if part.tool_call or part.tool_response:
            self._request.dropped.append("toolCall")
        return [Text(text=part.text or "")]

    def _take_call(self, name: str, call_id: str | None) -> str | None:
        waiting = self._waiting[name]
        while not self._unanswered[name, call_id]:
            if not waiting:
                return None
            call_id = waiting.popleft()
        self._unanswered[name, call_id] -= 1
        return call_id

    def _result(self, answer: _Function, where: str) -> Result:
        call_id, value = self._take_call(answer.name, answer.id), answer.response
        failed = isinstance(value, dict) and list(value) == ["error"]
        if failed or (isinstance(value, dict) and list(value) == ["output"]):
            [value] = value.values()
        text = Text(text=value if isinstance(value, str) else as_text(value))
        return Result(id=call_id, name=answer.name, parts=[text, *self.parts(answer, where)], is_error=failed)
