"""Reads from a provider's refusal which settings it is about, and what would do in their place."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import as_object
from sseproxy.core.profile import EFFORTS, nearest_effort
from sseproxy.exchange.hints.kinds import BUDGET, EFFORT, REASONING, SETTINGS
from sseproxy.routing.lessons import Lesson

MAX_TEXT = 4000
MAX_COMPLAINTS = 20

_PRINTED_ENTRY = re.compile(r"'loc': [(\[]([^)\]]{0,200})[)\]], 'msg': ('[^']*'|\"[^\"]*\")")
_ADVICE = re.compile(r"\b(use|try|did you mean|(supported|allowed|valid|known) (param|field|arg)\w*|expected one)\b")
_NOT_TAKEN = re.compile(
    r"unsupported|n[o']t (\w+ )?(support|permit|allow|accept|enabled|available|recogni|take)|no longer|deprecated"
    r"|unknown|unrecogni|unexpected|extra|forbidden|verified|invalid (param|field|arg)"
)
_OUT_OF_RANGE = re.compile(
    r"range|between|(less|greater|more|higher|lower|larger|smaller) than|at (most|least)|[<>≤≥]=? ?-?\d|above|below"
    r"|m(ax|in)imum|exceed|too (high|low|large|small|big)|[\[(]-?[\d.]+, ?[\d.]+[\])]"
)
_CONFLICT = re.compile(r"\b(both|together|when|while|unless|only one|incompatible|combin\w+|exclusive|same time)\b")
_ABOUT_A_TOOL = re.compile(
    r"tools\W{1,3}\d|(invalid|input|json).schema|\bproperties\.|schema for"
)  # a property may have any name
_THIS_REQUEST = re.compile(r"tool.?choice|forc(es?|ed|ing) |max\w*tokens|response.format|messages\W{1,3}\d")
_NUMBER = re.compile(r"(?<![\w-])(?<!\d\.)-?\d{1,9}(?:\.\d{1,9})?(?!\w)")
_USUAL_EFFORTS = ("low", "medium", "high")


def complaints_in(error: ApiError, model: str) -> list[str]:
    """Each thing that the provider objects to, in lower case. Validators echo the request, which is left out."""
    message = error.message[:MAX_TEXT]
    listed = list(_entries(as_object(error.body))) or list(map(" ".join, _PRINTED_ENTRY.findall(message)))
    lines = re.split(r"\n(?=\S)", re.sub(r"input_value=.*", "", message))
    said = listed or [f"{line} {error.param or ''} {error.code or ''}" for line in lines]
    name = re.compile(rf"(?<![\w-]){re.escape(model.lower())}(?![\w-])")  # it may hold a word such as "thinking"
    return [name.sub("model", each[:MAX_TEXT].lower()) for each in said[:MAX_COMPLAINTS]]


def _entries(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        yield from (f"{each['loc']} {each.get('msg')}" for each in node if isinstance(each, dict) and "loc" in each)
    elif isinstance(node, dict):
        for name in ("error", "message", "detail", "details"):
            yield from _entries(node.get(name))


def changes_for(complaint: str, sent: Mapping[str, Any]) -> Iterator[tuple[Lesson, bool]]:
    """Each change to the settings that were `sent`, and whether it would hold for other callers too."""
    if _ABOUT_A_TOOL.search(complaint):
        return
    named = _named(_ADVICE.split(complaint)[0], sent) or _named(complaint, sent)
    beside = ["tools"] if re.search(r"\b(tools?|function call\w*)\b", complaint) else []
    if _CONFLICT.search(complaint):
        named, beside = named[:1], beside + named[1:]
    elif len(named) > 1 and named[-1] == REASONING:  # the word only describes the model, or is part of a path
        named.pop()
    lasting = not _THIS_REQUEST.search(complaint)
    for hint in named:
        hint = _meant(complaint, sent) if hint == REASONING else hint
        value = sent[hint]
        if hint == EFFORT:
            yield _for_effort(complaint, str(value).lower(), tuple(beside)), lasting
        elif isinstance(value, int | float) and _OUT_OF_RANGE.search(complaint):
            yield Lesson(hint, value, _nearest_number(complaint, value) if lasting else None), False
        elif hint in (BUDGET, REASONING) and "adaptive" in complaint and BUDGET in sent:
            yield Lesson(REASONING, None, "adaptive", (BUDGET,)), lasting
        elif isinstance(value, int | float) and _may_be_only_the_value(complaint, value):
            yield Lesson(hint, value, None, tuple(beside)), lasting
        else:
            yield Lesson(hint, None, None, tuple(beside)), lasting and value != {"type": "disabled"}


def _meant(complaint: str, sent: Mapping[str, Any]) -> str:
    """A complaint about reasoning may be about an unusual amount of it, which other callers do not ask for."""
    effort = str(sent.get(EFFORT, "")).lower()
    if effort and (effort not in _USUAL_EFFORTS or effort in re.findall(r"\w+", complaint)):
        return EFFORT
    return BUDGET if sent.get(BUDGET) in (0, -1) else REASONING


def _may_be_only_the_value(complaint: str, value: float) -> bool:
    if value in _numbers(complaint) or "disab" in complaint:
        return "default" not in complaint
    return not (_NOT_TAKEN.search(complaint) or _CONFLICT.search(complaint))


def _named(text: str, sent: Mapping[str, Any]) -> list[str]:
    return [hint for hint, setting in SETTINGS.items() if hint in sent and setting.words.search(text)]


def _for_effort(complaint: str, effort: str, beside: tuple[str, ...]) -> Lesson:
    words = set(re.findall(r"\w+", complaint))
    allowed = words.intersection(EFFORTS) - {effort}
    if allowed == {"none"} and "default" not in words:
        return Lesson(EFFORT, effort, "none", beside)
    if allowed or effort in words or effort not in _USUAL_EFFORTS:
        return Lesson(EFFORT, effort, nearest_effort(effort, allowed), beside)
    return Lesson(EFFORT, None, None, beside)


def _nearest_number(complaint: str, value: float) -> float | None:
    bounds = [number for number in _numbers(complaint) if number != value]
    return min(bounds, key=lambda bound: abs(bound - value), default=None)


def _numbers(text: str) -> list[float]:
    return [float(each) if "." in each else int(each) for each in _NUMBER.findall(text)]
