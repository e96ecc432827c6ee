"""What a provider reports about a finished reply: why it stopped, and what it bills.

A stop reason counts as a success only if it is known to be one.
"""

from typing import Any, Literal

from sseproxy.core.errors import ProviderError, bad_answer
from sseproxy.core.events import Reason
from sseproxy.core.record import Billing, Flaw

Meaning = Literal["stop", "length", "filtered", "breakdown"]
Reasons = dict[str, Meaning]  # by the reason in lower case

MAX_NAME = 200
_ORDINARY_TERMS = ("", "auto", "default", "standard", "on_demand", "unspecified")

FOR_TOOLS = ("tool_calls", "tool_call", "tool_use", "function_call")
_FOR_REPEATING = ("repetition", "repetition_truncation", "repeat")
# Unless they hold output, these events are held before any, so that an empty answer can be asked for again unseen.
CLOSING_EVENTS = (
    "content_block_delta",
    "content_block_stop",
    "response.output_text.delta",
    "response.output_text.done",
    "response.content_part.done",
    "response.output_item.done",
)


class Flawed(ProviderError):
    """An answer that is of no use. It says nothing about the target's health."""

    def __init__(self, flaw: Flaw, problem: str, *, is_complete: bool = False, is_fatal: bool = True) -> None:
        super().__init__(502, bad_answer(problem).message)
        self.flaw, self.problem = flaw, problem
        self.is_complete = is_complete  # the reply was read to its end, and so was its usage
        self.is_fatal = is_fatal  # a translated client must not get it as a success


def _table(stop: str = "", length: str = "", filtered: str = "", breakdown: str = "") -> Reasons:
    """`length` stands for every pause and limit: the answer is sound so far, but not whole."""
    rows: dict[Meaning, str] = {"stop": stop, "length": length, "filtered": filtered, "breakdown": breakdown}
    return {name: meaning for meaning, names in rows.items() for name in names.split()}


ANTHROPIC = _table(
    stop="end_turn stop_sequence tool_use",
    length="max_tokens model_context_window_exceeded pause_turn compaction",
    filtered="refusal",
    breakdown="server_timeout schema_enforcement_failed",
)
BEDROCK = _table(
    stop="end_turn stop_sequence tool_use",
    length="max_tokens model_context_window_exceeded",
    filtered="guardrail_intervened content_filtered",
    breakdown="malformed_model_output malformed_tool_use",
)
GEMINI = _table(
    stop="stop",
    length="max_tokens continuation",
    filtered="safety recitation language blocklist prohibited_content spii model_armor escalation "
    "pup_limited_disabled image_safety image_prohibited_content image_recitation",
    breakdown="other image_other no_image malformed_function_call malformed_response unexpected_tool_call "
    "too_many_tool_calls missing_thought_signature",
)
INCOMPLETE = _table(  # why a response is `incomplete`
    length="max_output_tokens max_messages steered reasoning_deadline_exceeded",
    filtered="content_filter",
)
_CHAT_SERVERS = _table(
    stop="stop tool_calls function_call tool_call eos eos_token end complete completed finished normal",
    length="length model_length max_length token_limit context_length context_length_exceeded incomplete",
    filtered="sensitive error_toxic moderation blocked",
    breakdown="error abort aborted cancelled canceled timeout time_limit failed network_error server_error "
    "internal_error engine_overloaded insufficient_system_resource function_call_filter " + " ".join(_FOR_REPEATING),
)
CHAT = ANTHROPIC | BEDROCK | GEMINI | INCOMPLETE | _CHAT_SERVERS  # proxies pass on their vendor's own reason


def meaning(reasons: Reasons, given: str) -> Meaning | None:
    """Looks up a stop reason. Some servers add a detail after a colon."""
    return reasons.get(given.partition(":")[0].lower())


def breakdown(reasons: Reasons, given: str) -> str | None:
    """Returns the error to record for a reply that passes through, if its stop reason is a failure."""
    return bad_answer(f"stopped with {given}").message if meaning(reasons, given) in ("breakdown", None) else None


def translated(reasons: Reasons, given: str, detail: Any = None) -> Reason:
    """The neutral reason. A breakdown, or a reason that the vendor has added since, raises an error that names it."""
    found = meaning(reasons, given)
    if given.lower() in _FOR_REPEATING:
        raise Flawed("loop", f"stopped with {given}")
    if found == "breakdown" or found is None:
        raise bad_answer(f"stopped with {given}: {detail}".rstrip(".") if detail else f"stopped with {given}")
    return found


def billing_of(model: Any, units: dict[str, float], usd: float | None = None, **terms: Any) -> Billing:
    """Makes a `Billing` from a provider's values, leaving out what is ordinary or of the wrong type."""
    return Billing(
        usd=usd,
        model=model if _is_name(model) else None,
        terms={name: term for name, term in terms.items() if _is_name(term) and term not in _ORDINARY_TERMS},
        units={name: amount for name, amount in units.items() if amount},
    )


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable()
