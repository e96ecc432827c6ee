"""Hints are the parts of a request without which the answer is still the one that was asked for.

This module names them, reads from a refusal which one it is about, and remembers that for each model.
"""

import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec import Struct

from sseproxy.core.errors import ApiError
from sseproxy.core.jsontext import Json, as_object
from sseproxy.core.profile import EFFORTS, nearest_effort

LIFETIME = 3600  # seconds; a provider may come to accept what it refused
MAX_MODELS = 1024
MAX_PER_MODEL = 32


class Lesson(Struct, frozen=True):
    """One change to a request's hints."""

    hint: str
    refused: str | float | None = None  # the value that it is about; None for any
    instead: str | float | None = None  # None leaves the hint out
    beside: tuple[str, ...] = ()  # it holds only for a request that has these too


class Lessons:
    def __init__(self) -> None:
        self._by_model: dict[str, dict[Lesson, float]] = {}  # each with its expiry; the oldest first
        self._lock = threading.Lock()

    def about(self, model: str) -> list[Lesson]:
        if not (known := self._by_model.get(model)):
            return []
        now = time.monotonic()
        return [lesson for lesson, expiry in known.items() if expiry > now]

    def add(self, model: str, lessons: list[Lesson]) -> None:
        fresh = dict.fromkeys(lessons, time.monotonic() + LIFETIME)
        with self._lock:  # readers take no lock, so a model's lessons are replaced, never changed
            older = [each for each in self._by_model.pop(model, {}).items() if each[0] not in fresh]
            self._by_model[model] = dict([*older, *fresh.items()][-MAX_PER_MODEL:])
            if len(self._by_model) > MAX_MODELS:
                del self._by_model[next(iter(self._by_model))]


EFFORT, BUDGET, REASONING = "reasoning effort", "reasoning budget", "reasoning"
CACHE_MARKS, PAST_TEXT, PAST_SIGNED, BETA = "cache_control", "reasoning_content", "past reasoning", "beta"


class Setting(Struct, frozen=True):
    fields: tuple[str, ...]  # in any format's body
    words: re.Pattern[str]  # how an error names it


def _setting(fields: str, words: str) -> Setting:
    return Setting(tuple(fields.split()), re.compile(rf"(?<![a-z_])({words})(?![a-z_])"))


SETTINGS = {  # of two that do not go together, the earlier gives way
    "stream_options": _setting("stream_options", "stream_options|include_usage"),
    "prompt_cache_key": _setting("prompt_cache_key", "prompt_cache_key"),
    "seed": _setting("seed", "seed"),
    "presence_penalty": _setting("presence_penalty presencePenalty", "presence.?penalty|^penalt(y|ies)"),
    "frequency_penalty": _setting("frequency_penalty frequencyPenalty", "frequency.?penalty|^penalt(y|ies)"),
    "top_k": _setting("top_k topK", "top.?k"),
    "top_p": _setting("top_p topP", "top.?p"),
    "temperature": _setting("temperature", "temperature"),
    "reasoning summary": _setting(
        "summary display includeThoughts", "reasoning.{1,4}summar(y|ies)|thinking.{1,12}display|include.?thoughts"
    ),
    "encrypted reasoning": _setting("include", r"encrypted.content|^include|(?<=['\"`.])include"),
    EFFORT: _setting(
        "reasoning_effort effort thinkingLevel maxReasoningEffort reasoning_config",
        "((max)?reasoning.?)?effort|think(ing)?.?(level|value)",
    ),
    BUDGET: _setting("budget_tokens thinkingBudget", "(thinking.?)?budget(_tokens)?"),
    REASONING: _setting(
        "reasoning_effort effort reasoning thinking thinkingConfig reasoningConfig reasoning_config",
        "(think(ing)?|reasoning)(.?config)?",
    ),
}
HINTS_BY_FIELD = {
    field: [hint for hint in SETTINGS if field in SETTINGS[hint].fields]
    for setting in SETTINGS.values()
    for field in setting.fields
}
_GROUPS = {  # the objects that hold settings, so never a message or a schema
    "request", "generationConfig", "thinkingConfig", "reasoning", "thinking", "output_config", "inferenceConfig",
    "additionalModelRequestFields", "reasoningConfig",
}  # fmt: skip


def settings_in(body: Json, skipped: Collection[str]) -> Iterator[tuple[str, Any]]:
    for name, value in body.items():
        if name not in skipped:
            yield name, value
            if name in _GROUPS and isinstance(value, dict):
                yield from settings_in(value, skipped)


def with_setting(body: Json, fields: Collection[str], value: Any, skipped: Collection[str]) -> Json:
    """A copy in which those fields have the value, or are gone if it is None."""
    changed = {}
    for name, old in body.items():
        if name in skipped:
            changed[name] = old
        elif name in fields:
            if value is not None:
                changed[name] = value
        elif name in _GROUPS and isinstance(old, dict):
            if group := with_setting(old, fields, value, skipped):
                changed[name] = group
        else:
            changed[name] = old
    return changed


def remove_from_turns(body: Json, field: str) -> bool:
    """Take a field off each message, block and tool of a translated body. Says whether any had it."""
    found = False
    for name in ("system", "tools", "messages", "content"):
        items = body.get(name)
        for item in items if isinstance(items, list) else ():
            if isinstance(item, dict):
                found |= item.pop(field, None) is not None
                found |= remove_from_turns(item, field)
    return found


def remove_cache_points(body: Json) -> bool:
    """Converse has its cache marks as blocks of their own. Says whether there were any."""
    found = False
    turns = [each.get("content") for each in body.get("messages", ())]
    for blocks in (body.get("system"), body.get("toolConfig", {}).get("tools"), *turns):
        if isinstance(blocks, list) and blocks and "cachePoint" in blocks[-1]:
            found = bool(blocks.pop())
    return found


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
_CONDITION = re.compile(
    r"\b(when|while|unless|if|because|since|requires?|greedy|mode"
    r"|at (temp|\d)\w*|(with|for|in)(?! (\w+ ){0,3}(model|request|api)))\b"
)
_MALFORMED = re.compile(
    r"(should|must) (be(?! verified)|have|match)|invalid (value|type)|not a valid|empty|cache_control\W{1,4}(type|ttl)"
)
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
    is_general = not _THIS_REQUEST.search(complaint)
    lasting = is_general and not _may_depend_on_a_value(complaint, beside)
    for hint in named:
        hint = _meant(complaint, sent) if hint == REASONING else hint
        value = sent[hint]
        if hint == EFFORT:
            yield _for_effort(complaint, str(value).lower(), tuple(beside)), lasting
        elif isinstance(value, int | float) and _OUT_OF_RANGE.search(complaint):
            yield Lesson(hint, value, _nearest_number(complaint, value) if is_general else None), False
        elif hint in (BUDGET, REASONING) and "adaptive" in complaint and BUDGET in sent:
            yield Lesson(REASONING, None, "adaptive", (BUDGET,)), lasting
        elif isinstance(value, int | float) and _may_be_only_the_value(complaint, value):
            yield Lesson(hint, value, None, tuple(beside)), lasting and not _MALFORMED.search(complaint)
        elif _MALFORMED.search(complaint):
            yield Lesson(hint), False
        else:
            yield Lesson(hint, None, None, tuple(beside)), lasting and value != {"type": "disabled"}


def refuses_outright(complaint: str) -> bool:
    """Whether the target takes no such thing at all, however it is filled in and wherever it stands."""
    is_about_this_one = _MALFORMED.search(complaint) or _OUT_OF_RANGE.search(complaint) or "ttl" in complaint
    return bool(_NOT_TAKEN.search(complaint)) and not is_about_this_one and not _may_depend_on_a_value(complaint, [])


def _may_depend_on_a_value(complaint: str, beside: list[str]) -> bool:
    """A lesson can hold for the presence of tools or of another hint, but not for their values or anything else."""
    claim = re.split(r"\.\s", complaint)[0]
    if not (_CONDITION.search(claim) or _CONFLICT.search(complaint)):
        return False
    return not beside or (beside != ["tools"] and bool(_CONDITION.search(claim) or _numbers(claim)))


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
