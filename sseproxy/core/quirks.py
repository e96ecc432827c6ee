"""How one provider differs from others that speak the same format. Presets and [providers] fill these in."""

from typing import Any, Literal

from msgspec import Struct, ValidationError, convert

from sseproxy.core.patterns import matches
from sseproxy.core.profile import Count as Count
from sseproxy.core.profile import Profile


class Quirks(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    max_output_tokens: Count | dict[str, Count] | None = None  # one cap, or one per model pattern
    default_output_tokens: Count = 8192  # for formats that require a limit
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    extra_body: dict[str, Any] = {}
    drop_fields: tuple[str, ...] = ()
    cache_marks: bool = False
    short_call_ids: bool = False  # exactly nine letters or digits
    named_call_id_models: tuple[str, ...] = ("*[Kk]imi*",)  # they need `functions.NAME:N` back, however long
    reasoning_content: Literal["given", "always", "never"] = "given"
    think_tags: bool = False  # a leading <think>…</think> in a translated reply is reasoning
    profiles: dict[str, dict[str, Any]] = {}  # keys of a `Profile`, by model pattern
    adaptive_thinking_models: tuple[str, ...] | None = None  # these three each set one key of the profiles
    no_sampling_models: tuple[str, ...] | None = None
    no_reasoning_models: tuple[str, ...] | None = None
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
