"""Fits a request to what its model and provider take, whichever format it will be written in."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from sseproxy.core.events import BlockEnd, BlockStart, Delta, Editor, Event
from sseproxy.core.model import JSON_ONLY, Call, Message, Request, Result, Text, Tool, qualified
from sseproxy.core.profile import Profile, matches
from sseproxy.formats.interfaces import SHORT_ID, Destination, Wire, digest
from sseproxy.formats.schemas import check_depth, constrain_output, constrain_tool, output_in_words, without_top_union
from sseproxy.translate.editors import Unsigned
from sseproxy.translate.history import replace_pictures

MAX_CACHE_KEY = 64
OPENING_LENGTH = 4096  # so many characters tell one conversation from another
LEAST_BUDGET = 128  # for a model that cannot be told not to think
GO_ON = "Go on from exactly where your last message stops. Do not repeat any of it."

_NAMED_ID = r"functions\.[\w.-]+:\d+"


def fit(request: Request, profile: Profile) -> list[Callable[[], Editor]]:
    """Changes the request to suit the profile. Returns the editors that the reply then needs."""
    request.max_tokens = request.max_tokens or None  # some clients write 0 for "not set"
    if request.max_tokens and profile.max_output_tokens and request.max_tokens > profile.max_output_tokens:
        request.max_tokens = profile.max_output_tokens
        request.dropped.append(f"output limit, sent as {request.max_tokens}")
    request.provider_stops = profile.stop_sequences
    _fit_reasoning(request, profile)
    request.sampling = request.take_sampling(*profile.knobs(request.effort))
    if not profile.pictures:
        replace_pictures(request)
    _fit_cache_key(request, profile)
    _fit_schemas(request, profile)
    return _add_instructions(request, profile)


class Aliases:
    """Gives tools and calls the names and ids that a provider accepts. Each depends only on its original."""

    def __init__(self, wire: Wire, to: Destination) -> None:
        self._wire, self._short_ids = wire, to.quirks.short_call_ids
        self._legal_id = SHORT_ID if self._short_ids else wire.call_id
        if matches(to.model, to.quirks.named_call_id_models):
            self._legal_id = re.compile(f"{self._legal_id.pattern}|{_NAMED_ID}", self._legal_id.flags)
        self._originals: dict[str, Tool] = {}
        self.past_ids: set[str] = set()  # as the client knows them

    def apply(self, request: Request) -> None:
        """Rename in a tidy request, where results follow their calls in order."""
        for tool in request.tools:
            alias = self._name(qualified(tool.namespace, tool.name))
            self._originals[alias] = Tool(name=tool.name, namespace=tool.namespace, custom=tool.custom)
            tool.name = alias
        request.allowed_tools = list(map(self._name, request.allowed_tools))
        seen: dict[str, int] = {}
        calls: list[Call] = []
        for message in request.messages:
            if message.is_plain():
                continue
            for call, result in zip(calls, message.parts, strict=False):
                if isinstance(result, Result):
                    result.id, result.name = call.id, call.name
            calls = [part for part in message.parts if isinstance(part, Call)]
            if calls and not self._wire.unique_call_ids:
                seen.clear()
            for call in calls:
                seen[call.id] = seen.get(call.id, 0) + 1
                self.past_ids.add(call.id)
                alias = self._name(qualified(call.namespace, call.name))
                if alias not in self._originals:
                    self._originals[alias] = Tool(name=call.name, namespace=call.namespace)
                call.id, call.name = self._id(call.id, seen[call.id]), alias

    def restorer(self) -> Editor:
        return _NameRestorer(self._originals)

    def _name(self, name: str) -> str:
        if self._wire.tool_name.fullmatch(name):
            return name
        readable = re.sub(r"[^\w-]", "_", name[:25] + name[25:][-25:], flags=re.ASCII)
        prefix = "" if readable[:1].isalpha() else "_"
        return f"{prefix}{readable}_{digest(name, 12)}"

    def _id(self, call_id: str, occurrence: int) -> str:
        if occurrence == 1 and self._legal_id.fullmatch(call_id):
            return call_id
        original = f"{occurrence}:{call_id}"
        return digest(original, 9) if self._short_ids else f"call_{digest(original, 24)}"


def _fit_reasoning(request: Request, profile: Profile) -> None:
    wanted = request.as_effort()
    if wanted is None and request.budget is None:
        return
    must_not_think = request.tool_choice == "required" and profile.forced_tools == "without_thinking"
    effort = wanted and profile.effort_for(wanted)
    if must_not_think or not profile.reasons or (wanted and not effort):
        request.effort = request.budget = None
        if wanted != "none":  # the model does not think, as was asked
            request.dropped.append("reasoning effort")
    elif effort != wanted:
        request.effort = effort
        request.budget = LEAST_BUDGET if wanted == "none" else request.budget
        request.dropped.append(f"reasoning effort, sent as {effort}")


def _fit_cache_key(request: Request, profile: Profile) -> None:
    """A request without a key gets one from its opening, which every later turn repeats."""
    if not profile.cache_key:
        if request.cache_key:
            request.dropped.append("prompt_cache_key")
        request.cache_key = None
    elif not request.cache_key:
        opening = [*request.system[:1], *(part.text for part in request.messages[0].parts[:8])]
        request.cache_key = digest("".join(text[:OPENING_LENGTH] for text in opening), 32)
    elif len(request.cache_key) > MAX_CACHE_KEY:
        request.cache_key = digest(request.cache_key, 32)


def _fit_schemas(request: Request, profile: Profile) -> None:
    check_depth([tool.schema for tool in request.tools if tool.schema], "tools")
    if not profile.strict_tools:
        request.drop_strict()
    for tool in request.tools:
        if tool.schema and not profile.tool_unions:
            tool.schema = without_top_union(tool.schema)
        if tool.strict and profile.output_schema == "subset":
            constrain_tool(request, tool)
    if not (output := request.json_output):
        return
    check_depth([output.schema or {}], "output format")
    if output.description and not output.schema:
        request.dropped.append("output format's description")
    if not profile.json_beside_tools and (request.tools or request.web_search):
        output_in_words(request)
        if not output.schema:
            request.system.append(JSON_ONLY)
            request.dropped.append("JSON mode, sent as system text")
        request.json_output = None
    elif profile.output_schema == "subset":
        constrain_output(request)
    elif profile.output_schema == "no":
        output_in_words(request)


def _add_instructions(request: Request, profile: Profile) -> list[Callable[[], Editor]]:
    """Adds an instruction for what the model has no setting for. It goes last, to keep the prompt cache."""
    instructions: list[str] = []
    editors: list[Callable[[], Editor]] = [Unsigned]
    last = request.messages[-1]
    if last.role == "assistant" and not profile.assistant_last and profile.prefill == "no":
        instructions.append(GO_ON)
        request.dropped.append("prefill, sent as an instruction")
    if profile.forced_tools == "no" and request.tool_choice == "required":
        forced, request.tool_choice = request.forced_tool, "auto"
        instructions.append(f"Answer by calling {f'the tool {forced}' if forced else 'one of the tools'}.")
        request.dropped.append("forced tool, sent as an instruction")
    if profile.forced_tools == "no" and request.web_search and request.web_search.forced:
        request.web_search.forced = False
        instructions.append("Search the web before you answer.")
        request.dropped.append("forced tool, sent as an instruction")
    if not instructions:
        return []
    if last.role != "user":
        request.messages.append(Message("user", []))
    request.messages[-1].parts += [Text(text=text) for text in instructions]
    return editors


class FirstCall(Editor):
    """Keeps to one call at a time where the provider has no such setting. The model can make the others next."""

    def __init__(self) -> None:
        self._has_called = self._skipping = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, BlockStart) and isinstance(event.part, Call):
            self._skipping, self._has_called = self._has_called, True
        kept = [] if self._skipping else [event]
        if isinstance(event, BlockEnd):
            self._skipping = False
        return kept


class _NameRestorer(Editor):
    """Gives each call its tool's own name, and takes a free-text call out of the JSON that the provider put it in."""

    def __init__(self, originals: dict[str, Tool]) -> None:
        self._originals = originals
        self._unwrapping = False

    def edit(self, event: Event) -> list[Event]:
        if isinstance(event, Delta):
            return [] if self._unwrapping else [event]
        if not (isinstance(event, BlockStart | BlockEnd) and isinstance(call := event.part, Call)):
            return [event]
        if tool := self._originals.get(call.name):
            call = replace(call, name=tool.name, namespace=tool.namespace, custom=tool.custom)
        self._unwrapping = call.custom and isinstance(event, BlockStart)
        if isinstance(event, BlockStart) or not call.custom:
            return [type(event)(call)]
        text = (call.input or {}).get("input")
        call = replace(call, text=text) if isinstance(text, str) else call
        return [Delta(call.text), BlockEnd(call)]
