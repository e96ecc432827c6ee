"""Gemini's usage, as tokens and as what else bears on the price."""

from collections import Counter
from typing import Any

from sseproxy.core.billing import Billing
from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.billing import billing_of
from sseproxy.formats.interfaces import count

_MEDIA = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_DETAILS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_TRAFFIC = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}  # Vertex's names for the tiers
_ONE_FEE_FOR_ALL_QUERIES = ("gemini-1", "gemini-2")


def read_tokens(usage: Json) -> Tokens:
    thoughts = count(usage, "thoughtsTokenCount")
    return Tokens(
        input=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
        output=count(usage, "candidatesTokenCount") + thoughts,
        cached=count(usage, "cachedContentTokenCount"),
        reasoning=thoughts,
    )


def read_billing(usage: Json, model: Any, queries: int) -> Billing:
    units = Counter(web_searches=min(queries, 1) if str(model).startswith(_ONE_FEE_FOR_ALL_QUERIES) else queries)
    for name, unit in _DETAILS.items():
        for detail in usage[name] if isinstance(usage.get(name), list) else ():
            if isinstance(detail, dict) and (medium := _MEDIA.get(str(detail.get("modality")))):
                units[unit.format(medium)] += count(detail, "tokenCount")
    tier = usage.get("serviceTier") or _TRAFFIC.get(str(usage.get("trafficType")))
    return billing_of(model, dict(units), service_tier=tier)
