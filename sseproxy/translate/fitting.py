"""Fits a tidy request to what its model takes, whichever format it will be spelled in."""

from collections.abc import Callable
from functools import partial

from sseproxy.core.events import Editor
from sseproxy.core.jsontext import as_text
from sseproxy.core.model import JsonOutput, Message, Request, Text
from sseproxy.core.profile import EFFORTS, Profile, nearest_effort
from sseproxy.formats.schemas import in_subset, without_top_union
from sseproxy.translate.editors.asides import ForcedCall, Unsigned

LEAST_BUDGET = 128  # for a model that cannot be told not to think
GO_ON = "Go on from exactly where your last message stops. Do not repeat any of it."


def fit(request: Request, profile: Profile) -> list[Callable[[], Editor]]:
    """Returns the editors that the reply then needs."""
    request.max_tokens = request.max_tokens or None  # some clients write 0 for "not set"
    if request.max_tokens and profile.max_output_tokens:
        request.max_tokens = min(request.max_tokens, profile.max_output_tokens)
    if profile.sampling is not None:
        request.sampling = request.take_sampling(*profile.sampling)
    request.provider_stops = profile.stop_sequences
    _fit_reasoning(request, profile)
    _fit_schemas(request, profile)
    return _ask_in_words(request, profile)


def _fit_reasoning(request: Request, profile: Profile) -> None:
    wanted = request.as_effort()
    if wanted is None and request.budget is None:
        return
    must_not_think = request.tool_choice == "required" and profile.forced_tools == "without_thinking"
    effort = wanted and nearest_effort(wanted, EFFORTS if profile.efforts is None else profile.efforts)
    if must_not_think or not profile.reasons or (wanted and not effort):
        request.effort = request.budget = None
        request.dropped.append("reasoning effort")
    elif effort != wanted:
        request.effort = effort
        request.budget = LEAST_BUDGET if wanted == "none" else request.budget
        request.dropped.append(f"reasoning effort, sent as {effort}")


def _fit_schemas(request: Request, profile: Profile) -> None:
    for tool in request.tools:
        if tool.schema and not profile.tool_unions:
            tool.schema = without_top_union(tool.schema)
        if tool.schema and tool.strict and profile.output_schema == "subset":
            tool.schema = in_subset(tool.schema)
    if not ((output := request.json_output) and output.schema):
        return
    if profile.output_schema == "subset":
        output.schema = in_subset(output.schema)
    elif profile.output_schema == "no":
        request.system.append(f"Answer with JSON that follows this schema, and nothing else:\n{as_text(output.schema)}")
        request.json_output = JsonOutput()
        request.dropped.append("output schema, sent as system text")


def _ask_in_words(request: Request, profile: Profile) -> list[Callable[[], Editor]]:
    """What the model has no setting for is asked at the end, which leaves the history and its cache as they are."""
    asides: list[str] = []
    editors: list[Callable[[], Editor]] = [Unsigned]
    last = request.messages[-1]
    if last.role == "assistant" and not profile.assistant_last and profile.prefill == "no":
        asides.append(GO_ON)
        request.dropped.append("prefill, sent as an instruction")
    if profile.forced_tools == "no" and request.tool_choice == "required":
        forced, request.tool_choice = request.forced_tool, "auto"
        asides.append(f"Answer by calling {f'the tool {forced}' if forced else 'one of the tools'}.")
        editors.append(partial(ForcedCall, forced))
        request.dropped.append("forced tool, sent as an instruction")
    if profile.forced_tools == "no" and request.web_search and request.web_search.forced:
        request.web_search.forced = False
        asides.append("Search the web before you answer.")
        request.dropped.append("forced tool, sent as an instruction")
    if not asides:
        return []
    if last.role != "user":
        request.messages.append(Message("user", []))
    request.messages[-1].parts += [Text(text=aside) for aside in asides]
    return editors
