"""The hints: parts of a request without which the answer is still the one that was asked for."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from msgspec import Struct

from sseproxy.core.jsontext import Json

EFFORT, BUDGET, REASONING = "reasoning effort", "reasoning budget", "reasoning"
CACHE_MARKS, PAST_TEXT, PAST_SIGNED, BETA = "cache_control", "reasoning_content", "past reasoning", "beta"


class Setting(Struct, frozen=True):
    fields: tuple[str, ...]  # in any format's body
    words: re.Pattern[str]  # how an error names it


def _setting(fields: str, words: str) -> Setting:
    return Setting(tuple(fields.split()), re.compile(rf"(?<![a-z_])({words})(?![a-z_])"))


SETTINGS = {  # of two that do not go together, the earlier gives way
    "stream_options": _setting("stream_options", "stream_options|include_usage"),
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
        "reasoning_effort effort thinkingLevel maxReasoningEffort",
        "((max)?reasoning.?)?effort|think(ing)?.?(level|value)",
    ),
    BUDGET: _setting("budget_tokens thinkingBudget", "(thinking.?)?budget(_tokens)?"),
    REASONING: _setting(
        "reasoning_effort effort reasoning thinking thinkingConfig reasoningConfig",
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
