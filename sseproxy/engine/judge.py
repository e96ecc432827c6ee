"""Names the flaw of an answer that its provider calls complete. A false alarm is worse than a miss.

Each rule looks at the answer first, so that a sound one seldom needs its request parsed.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from sseproxy.core.jsontext import Json, loads
from sseproxy.core.model import Call, Native, Text, Thinking, Tool, qualified
from sseproxy.core.record import Flaw
from sseproxy.formats.markups import ending_markup, is_tag
from sseproxy.formats.outcome import FOR_TOOLS, Flawed
from sseproxy.gate.converters import ReplyPlan
from sseproxy.gate.transcript import Transcript
from sseproxy.translate.demands import Demands, is_json
from sseproxy.translate.editors import THINK_CLOSE, THINK_OPEN, ThinkTags
from sseproxy.translate.mends import MendedCalls, TextCalls, Unfenced

MAX_PROBE_TOKENS = 16  # a request with such a limit only asks whether the model is there


def judged(
    plan: ReplyPlan,
    demands: Demands,
    *,
    text_calls: bool = False,
    stop_loops: bool = False,
    is_continued: bool = False,
    will_be_replaced: Callable[[Transcript], bool] = lambda said: False,
) -> ReplyPlan:
    """Adds the mends to a plan, and the verdict that is taken before its ending is written.

    `is_continued` says that the reply is only the rest of an answer, and so may be empty.
    """
    is_translated = demands.is_respelled or plan.client.wire.family != plan.upstream.wire.family

    def conclude(said: Transcript) -> None:
        said.flaw = None if is_continued and not (said.texts or said.calls) else _verdict(said, demands)
        if not said.flaw:
            return
        is_error = said.flaw.is_fatal and (is_translated or is_continued)
        if is_error or will_be_replaced(said):
            raise said.flaw

    if not demands.is_plain:
        plan = _with_mends(plan, demands, is_translated, text_calls)
    return replace(plan, transcript=Transcript(demands, conclude, stop_loops=stop_loops))


def _with_mends(plan: ReplyPlan, demands: Demands, is_translated: bool, text_calls: bool) -> ReplyPlan:
    editors = list(plan.editors)
    if is_translated:
        editors.append(partial(MendedCalls, demands))
    if is_translated and demands.json_output:
        editors += [partial(ThinkTags, plan.issuer), Unfenced]
    if text_calls and plan.asked.choices == 1 and demands.request and demands.request.tools:
        editors.append(partial(TextCalls, demands, f"call_{plan.asked.id}_t"))
        # The provider's stored copy would lack the call, so the answer must not bear its ids.
        plan = replace(plan, same_family=plan.same_family and not plan.client.wire.keeps_state)
    return replace(plan, editors=tuple(editors))


def _verdict(said: Transcript, demands: Demands) -> Flawed | None:
    if not (finish := said.finish):
        return said.flaw
    met_stop_sequence = finish.stop_sequence or said.stop_word == "stop_sequence"
    if finish.reason in ("length", "filtered") or finish.refused or met_stop_sequence:
        return None
    for rule in RULES:
        if problem := rule.finds(said, demands):
            return Flawed(rule.flaw, problem, is_complete=True, is_fatal=rule.is_fatal)
    return None


def _breaks_strict_tool(said: Transcript, demands: Demands) -> str | None:
    strict = [(call, tool) for call in said.calls if (tool := _strict_tool(call, demands))]
    for call, _ in strict:
        if call.input is None:
            return f"called {call.name} with arguments that are not a JSON object"
    keyword = _broken_keyword([(call.input, tool.schema) for call, tool in strict if tool.schema])
    return keyword and f"called a strict tool with arguments that break its schema at {keyword}"


def _has_broken_call(said: Transcript, demands: Demands) -> str | None:
    return said.flaw.problem if said.flaw else None


def _calls_unknown_tool(said: Transcript, demands: Demands) -> str | None:
    unknown = next((call for call in said.calls if not demands.may_call(call.name)), None)
    return "called a tool that the request does not declare" if unknown else None


def _writes_call_as_text(said: Transcript, demands: Demands) -> str | None:
    if said.calls or not (markup := ending_markup("".join(said.texts))):
        return None
    if not (request := demands.request) or request.tool_choice == "none":
        return None
    if any(map(is_tag, _possible_stops(said, demands))):
        return None  # the client reads the markup itself
    name = next((call.name for call in markup.calls if demands.tools_named(call.name)), None)
    return name and f"wrote its call to {name} as text"


def _stops_for_no_call(said: Transcript, demands: Demands) -> str | None:
    if said.stop_word not in FOR_TOOLS or said.calls or said.has_other_output:
        return None
    if not (request := demands.request):
        return None
    # Some Chat servers give their word after a tool of their own, which they do not show.
    has_tools = request.tools if said.stop_word == "tool_calls" else demands.names_tools
    return "stopped for tools, but called none" if has_tools else None


def _lacks_forced_call(said: Transcript, demands: Demands) -> str | None:
    request = demands.request if demands.is_constrained and not said.has_other_output else None
    if not (request and request.tools and request.tool_choice == "required") or demands.is_prefilled:
        return None
    if _possible_stops(said, demands):
        return None
    if not said.calls and request.hosted and not request.allowed_tools:
        return None  # some providers do not show that they ran a tool of their own
    names = {name for call in said.calls for name in (call.name, qualified(call.namespace, call.name))}
    if request.forced_tool in names or (names and not request.forced_tool):
        return None
    return f"answered without the call to {request.forced_tool or 'a tool'} that the request forces"


def _is_no_json(said: Transcript, demands: Demands) -> str | None:
    if said.calls or not (wanted := demands.json_output) or demands.is_prefilled or _ends_on_other_output(said):
        return None
    if not (texts := said.texts):
        return "answered without the JSON that the request asks for" if said.dropped else _is_empty(said, demands)
    # Words on the way to the answer, as before a search, come as texts of their own.
    readings = [_without_thought("".join(texts)), texts[-1]]
    if (text := next(filter(is_json, readings), None)) is None:
        may_be_cut = _possible_stops(said, demands) and any(each.lstrip()[:1] in '{["' for each in readings)
        return None if may_be_cut else "answered with text that is not the JSON that the request asks for"
    if wanted.schema and wanted.strict is not False:
        with suppress(ValueError, RecursionError):  # such as a number with thousands of digits
            keyword = _broken_keyword([(loads(text), wanted.schema)])
            return keyword and f"answered with JSON that breaks the request's schema at {keyword}"
    return None


def _is_empty(said: Transcript, demands: Demands) -> str | None:
    if said.texts or said.calls or said.has_other_output or not (request := demands.request):
        return None
    if 0 < (request.max_tokens or 0) <= MAX_PROBE_TOKENS or demands.is_prefilled or _possible_stops(said, demands):
        return None
    if any(isinstance(part, Thinking) and part.text.strip() for part in said.parts):
        return "gave reasoning, but no answer"
    chose_silence = said.tokens and said.tokens.output and demands.follows_results
    return None if chose_silence else "gave an empty answer"


class Rule(NamedTuple):
    flaw: Flaw
    finds: Callable[[Transcript, Demands], str | None]  # says what the provider did
    is_fatal: bool  # a translated client gets an error in place of the answer's ending


# The first rule that finds something names the flaw. A `loop` is found while the reply is read.
RULES = (
    Rule("bad_call", _breaks_strict_tool, is_fatal=True),
    Rule("bad_call", _has_broken_call, is_fatal=False),
    Rule("bad_call", _calls_unknown_tool, is_fatal=False),
    Rule("call_as_text", _writes_call_as_text, is_fatal=True),
    Rule("no_call", _stops_for_no_call, is_fatal=True),
    Rule("no_call", _lacks_forced_call, is_fatal=True),
    Rule("bad_json", _is_no_json, is_fatal=True),
    Rule("empty", _is_empty, is_fatal=False),
)


def _possible_stops(said: Transcript, demands: Demands) -> list[str]:
    """The stop sequences that may have ended a text. Chat Completions and Gemini say "stop" for its own end too."""
    return demands.request.stop if said.stop_word == "stop" and not said.calls and demands.request else []


def _ends_on_other_output(said: Transcript) -> bool:
    """Such as a built-in tool's call that the client has to run or to approve."""
    outputs = [part for part in said.parts if isinstance(part, Native) or (type(part) is Text and part.text.strip())]
    return bool(outputs) and isinstance(outputs[-1], Native)


def _without_thought(text: str) -> str:
    """Some servers leave the reasoning in the text, for their clients to take out."""
    _, closed, answer = text.partition(THINK_CLOSE)
    return answer if closed and text.lstrip().startswith(THINK_OPEN) else text


def _strict_tool(call: Call, demands: Demands) -> Tool | None:
    tools = demands.tools_named(call.name, call.namespace)
    return tools[0] if len(tools) == 1 and tools[0].strict else None


def _broken_keyword(checks: list[tuple[Any, Json]]) -> str | None:
    if not checks:
        return None
    from sseproxy.engine.validation import Checker  # few requests need its libraries

    checker = Checker()
    return next(filter(None, (checker.problem(value, schema) for value, schema in checks)), None)
