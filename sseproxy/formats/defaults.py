"""Writes a limit, an effort or a temperature into a client's body that has none, in that format's own spelling.

A `profile` is the model's, for a body that passes through. It is None for a translation, which fits the request later.
"""

from abc import ABC, abstractmethod

from msgspec import Raw

from sseproxy.core.jsontext import Fields, Json, dumps
from sseproxy.core.model import EFFORT_BUDGETS
from sseproxy.core.profile import Profile
from sseproxy.formats.anthropic.wire import MIN_BUDGET, AnthropicWire, can_think
from sseproxy.formats.gemini.wire import camel_case
from sseproxy.formats.interfaces import plain, value_of


class Defaults(ABC):
    """Edits a copy of the body's top level. Fields that it leaves alone keep their bytes."""

    limit_fields: tuple[str, ...]  # the first is written

    def __init__(self, fields: Fields) -> None:
        self.fields = dict(fields)

    def limit(self, tokens: int) -> None:
        if not any(plain(self.fields.get(name)) for name in self.limit_fields):
            self._set(self.limit_fields[0], tokens)

    @abstractmethod
    def effort(self, effort: str, profile: Profile | None) -> None: ...

    def temperature(self, value: float, profile: Profile | None) -> None:
        if not self._has("temperature"):
            self._set("temperature", value)

    def _has(self, *names: str) -> bool:
        return any(plain(self.fields.get(name)) is not None for name in names)

    def _object(self, name: str) -> Json:
        return value_of(self.fields, name, dict, "an object") or {}

    def _set(self, name: str, value: object) -> None:
        self.fields[name] = Raw(dumps(value))


class _Chat(Defaults):
    limit_fields = ("max_tokens", "max_completion_tokens")

    def effort(self, effort: str, profile: Profile | None) -> None:
        if self._has("reasoning_effort", "thinking") or self._object("reasoning").keys() - {"exclude", "summary"}:
            return
        if profile and profile.thinking == "switch" and effort == "none":
            self._set("thinking", {"type": "disabled"})
        else:
            self._set("reasoning_effort", effort)


class _Responses(Defaults):
    limit_fields = ("max_output_tokens",)

    def effort(self, effort: str, profile: Profile | None) -> None:
        if not (reasoning := self._object("reasoning")).get("effort"):
            self._set("reasoning", reasoning | {"effort": effort})


class _Anthropic(Defaults):
    limit_fields = ("max_tokens",)

    def effort(self, effort: str, profile: Profile | None) -> None:
        output, thinking = self._object("output_config"), self._object("thinking")
        if output.get("effort") or thinking.get("type") not in (None, "adaptive"):
            return
        if effort == "none":
            self._set("thinking", thinking or {"type": "disabled"})
        elif not profile or profile.thinking == "adaptive" or thinking:
            self._set("output_config", output | {"effort": effort})
            if profile and not thinking and self._may_think():
                self._set("thinking", {"type": "adaptive"})
        elif (limit := AnthropicWire().output_limit(self.fields)) > MIN_BUDGET:
            budget = EFFORT_BUDGETS[effort] if EFFORT_BUDGETS[effort] < limit else max(limit // 2, MIN_BUDGET)
            if self._may_think():
                self._set("thinking", {"type": "enabled", "budget_tokens": budget})

    def temperature(self, value: float, profile: Profile | None) -> None:
        """Claude takes none while it thinks, none beside `top_p`, and none above 1."""
        if not profile:
            super().temperature(value, profile)
        elif self._object("thinking").get("type") in (None, "disabled") and not self._has("top_p"):
            super().temperature(min(value, 1), profile)

    def _may_think(self) -> bool:
        """The client's own sampling and forced tool come before a default that Claude would refuse beside them."""
        try:
            return not self._has("temperature", "top_p", "top_k") and can_think(self.fields)
        except (LookupError, TypeError):
            return False  # the provider says what is wrong with the history


class _Gemini(Defaults):
    def limit(self, tokens: int) -> None:
        if not self._config().get("maxOutputTokens"):
            self._configure(maxOutputTokens=tokens)

    def effort(self, effort: str, profile: Profile | None) -> None:
        thinking = value_of(self._config(), "thinkingConfig", dict, "an object") or {}
        if thinking.get("thinkingBudget") is not None or thinking.get("thinkingLevel"):
            return
        if not profile or profile.thinking == "level":
            self._configure(thinkingConfig=thinking | {"thinkingLevel": effort.upper()})
        else:
            budget = min(EFFORT_BUDGETS.get(effort, 0), profile.max_thinking_tokens)
            self._configure(thinkingConfig=thinking | {"thinkingBudget": budget})

    def temperature(self, value: float, profile: Profile | None) -> None:
        if self._config().get("temperature") is None:
            self._configure(temperature=value)

    def _config(self) -> Json:
        config: Json = camel_case(self._object("generationConfig") or self._object("generation_config"))
        return config

    def _configure(self, **settings: object) -> None:
        self._set("generationConfig", self._config() | settings)
        self.fields.pop("generation_config", None)


DEFAULTS: dict[str, type[Defaults]] = {
    "openai": _Chat,
    "responses": _Responses,
    "anthropic": _Anthropic,
    "gemini": _Gemini,
}
