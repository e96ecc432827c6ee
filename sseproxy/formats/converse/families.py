"""Converse has one shape, but each family of models takes its own part of it, and spells reasoning in its own way."""

import re
from typing import Literal

from msgspec import Struct


class Family(Struct, kw_only=True, frozen=True):
    """The defaults are for a model of no known family."""

    is_claude: bool = False
    caches: bool = False  # it takes cache points
    rich_results: bool = False  # a tool's result may hold media and a status
    results_alone: bool = False  # a turn with tool results may hold nothing else
    reasoning: Literal["reasoningConfig", "reasoning", "reasoning_effort"] | None = None  # its field
    takes_top_k: bool = False
    refuses_stops: bool = False  # so the gateway applies them


_BY_MARK = {  # the first that is found in a model's id
    r"claude": Family(is_claude=True, caches=True, rich_results=True),
    r"nova-[a-z]+-v1": Family(caches=True, rich_results=True, takes_top_k=True),
    r"amazon\.nova": Family(caches=True, rich_results=True, reasoning="reasoningConfig", takes_top_k=True),
    r"gpt-oss|kimi": Family(reasoning="reasoning_effort", refuses_stops=True),
    r"openai\.": Family(reasoning="reasoning", refuses_stops=True),
    r"meta\.": Family(results_alone=True, refuses_stops=True),
    r"mistral\.": Family(results_alone=True),
}


def family_of(model: str) -> Family:
    return next((family for mark, family in _BY_MARK.items() if re.search(mark, model)), Family())
