"""How models and providers differ within a format.

A `Profile` says what one model takes. It comes from providers/profiles.toml and a provider's `profiles`. `Quirks` say
how one provider differs. They come from its preset and its [providers] table.
"""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, ValidationError, convert

Count = Annotated[int, Meta(gt=0)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Knob = Literal["temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty"]
Prefill = Literal["no", "plain", "prefix", "partial", "continue_final_message"]

EFFORTS: tuple[str, ...] = get_args(Effort)
SAMPLING: tuple[str, ...] = get_args(Knob)


class Profile(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """What one model takes. The defaults are for a model of no known family."""

    efforts: tuple[Effort, ...] | None = None  # unset: any; empty: the model does not reason
    thinking: Literal["budget", "adaptive", "level", "switch"] = "budget"  # how it is asked for, or turned off
    max_thinking_tokens: Count = 24576  # in Gemini's format
    sampling: tuple[Knob, ...] | None = None  # unset: all that the format has
    sampling_without_reasoning: tuple[Knob, ...] = ()  # further ones, at the effort "none"
    forced_tools: Literal["yes", "no", "without_thinking"] = "yes"
    stop_sequences: bool = True
    output_schema: Literal["full", "subset", "no"] = "full"
    json_beside_tools: bool = True
    strict_tools: bool = True
    pictures: bool = True
    cache_key: bool = False  # it takes `prompt_cache_key`
    tool_unions: bool = True  # `oneOf`, `anyOf` or `allOf` at the top of a tool's schema
    max_output_tokens: Count | None = None
    prefers_responses: bool = False  # for translated requests, at a provider that has it beside Chat Completions
    late_system: bool = False  # a system message may come in mid-conversation
    assistant_last: bool = True  # a history may end on the assistant's turn
    user_after_result: bool = True  # a user message may follow a tool message, in Chat Completions
    cache_marks: bool = False  # in Chat Completions, as `cache_control`
    media_in_results: bool = True  # in Gemini's format
    prefill: Prefill = "no"  # how the model is asked to go on with a last assistant message

    @property
    def reasons(self) -> bool:
        return self.efforts != ()

    def knobs(self, effort: str | None) -> tuple[str, ...]:
        """The sampling settings that the model takes at this effort."""
        if self.sampling is None:
            return SAMPLING
        return self.sampling + self.sampling_without_reasoning if effort == "none" else self.sampling

    def effort_for(self, wanted: str) -> str | None:
        return nearest_effort(wanted, EFFORTS if self.efforts is None else self.efforts)


class Quirks(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """How one provider differs from others that speak the same format."""

    max_output_tokens: Count | dict[str, Count] | None = None  # one cap, or one per model pattern
    default_output_tokens: Count = 8192  # for formats that require a limit
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    extra_body: dict[str, Any] = {}
    drop_fields: tuple[str, ...] = ()
    cache_marks: bool = False
    short_call_ids: bool = False  # exactly nine letters or digits
    checks_item_ids: bool = False  # it refuses a Responses item whose id has another kind's prefix
    named_call_id_models: tuple[str, ...] = ("*[Kk]imi*",)  # they need `functions.NAME:N` back, however long
    reasoning_content: Literal["given", "always", "never"] = "given"
    think_tags: bool = False  # a leading <think>…</think> in a translated reply is reasoning
    profiles: dict[str, dict[str, Any]] = {}  # keys of a `Profile`, by model pattern
    project: str | None = None  # Google Cloud
    location: str = "global"

    def __post_init__(self) -> None:
        for pattern, table in self.profiles.items():
            try:
                convert(table, Profile)
            except ValidationError as error:
                problem, _, key = str(error).partition(" - at `$")
                raise ValueError(f'{problem} - at `$.profiles."{pattern}"{key.rstrip("`")}`') from None

    def output_cap(self, model: str) -> int | None:
        caps = self.max_output_tokens
        if isinstance(caps, dict):
            return next((cap for pattern, cap in caps.items() if matches(model, [pattern])), None)
        return caps


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a model's name matches any of the patterns, such as `claude-*`."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def nearest_effort(wanted: str, allowed: Collection[str]) -> str | None:
    """Returns the nearest allowed effort, and the lower of two. It never turns reasoning off."""
    if wanted in allowed:
        return wanted
    choices = [effort for effort in EFFORTS[1:] if effort in allowed]
    if wanted not in EFFORTS or not choices:
        return None
    return min(choices, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted)))
