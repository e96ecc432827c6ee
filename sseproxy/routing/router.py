"""From the model name that a client asked for to the targets to try, in order."""

from __future__ import annotations

import re
import secrets
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import translate
from functools import cached_property, lru_cache
from hashlib import blake2b, shake_128
from math import inf, log
from typing import Any, Self

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sseproxy.config import Config
from sseproxy.config.schema import Model, OnCut, Provider
from sseproxy.core.errors import ApiError, CallerError, bad_request
from sseproxy.core.jsontext import dumps, loads
from sseproxy.core.profile import matches
from sseproxy.routing.cooldowns import Cooldowns

MAX_MODEL_NAME = 512
_GOOGLE_PREFIX = re.compile(r"^((?:[^/]+/)?)models/")
_SELECTOR = re.compile(r"(?<=.)\[\w+\]\Z")  # as in Claude Code's `[1m]`; it is the client's own affair


class Target(Struct, frozen=True):
    name: str
    provider: Provider
    model: str
    key_name: str | None
    first_choice: bool = False  # where this conversation goes while all is well

    def cooling_name(self, operation: str) -> str:
        """A failure cools a target for that operation alone."""
        return f"{self.name}/{self.model}#{self.key_name or ''}#{operation}"


class Route(Struct, frozen=True, kw_only=True):
    targets: list[Target]
    overflow: list[Target]  # for a prompt that is too long for those
    first_choice: str  # the provider that would be first if nothing were cooling
    on_cut: OnCut
    max_resumes: int
    stop_loops: bool = False

    @classmethod
    def to(cls, target: Target) -> Self:
        return cls(targets=[target], overflow=[], first_choice=target.name, on_cut="error", max_resumes=0)

    def only(self, targets: list[Target]) -> Self:
        """For a request that names state which these targets hold."""
        targets = [replace(each, first_choice=True) for each in targets]
        return replace(self, targets=targets, overflow=[], first_choice=targets[0].name)


class Router:
    def __init__(self, config: Config, cooldowns: Cooldowns) -> None:
        self._config, self._cooldowns = config, cooldowns
        self._fixed: dict[str, list[Target]] = {}  # the targets that are the same for every request

    def route(
        self,
        model: str,
        history: Raw | None,
        operation: str,
        may_replace: Callable[[str, str], bool] = lambda first, other: True,
    ) -> Route:
        """`may_replace` says whether another model may answer in place of the one that is listed first."""
        entry, model = self._entry(model)
        server = self._config.server
        conversation = Conversation(history)
        names = conversation.spread(entry.targets, entry.weights) if entry.weights else entry.targets
        first = _split(entry.targets[0], model)[1]
        targets, overflow = (
            [target for target in self._targets(each, model, conversation) if may_replace(first, target.model)]
            for each in (names, entry.overflow)
        )
        targets[0] = replace(targets[0], first_choice=True)
        return Route(
            targets=self._healthy_first(targets, operation),
            overflow=self._healthy_first(overflow, operation),
            first_choice=targets[0].name,
            on_cut=entry.on_cut or server.on_cut,
            max_resumes=server.max_resumes if entry.max_resumes is None else entry.max_resumes,
            stop_loops=server.stop_loops if entry.stop_loops is None else entry.stop_loops,
        )

    def settings(self, model: str) -> Model:
        """The table that a name falls under."""
        return self._entry(model)[0]

    def every_target(self, model: str) -> list[Target]:
        """Each target and key that could get this name, whatever is cooling."""
        entry, model = self._entry(model)
        return self._targets((*entry.targets, *entry.overflow), model, Conversation(None))

    def account(self, provider_name: str, key_name: str | None) -> Target | None:
        """A target for a request that names no model, if that provider and key are still configured."""
        provider = self._config.providers.get(provider_name)
        if provider and key_name in (provider.key_names or (None,)):
            return Target(provider_name, provider, "", key_name)
        return None

    def without_selector(self, model: str) -> str:
        return model if not model.endswith("]") or model in self._config.models else _SELECTOR.sub("", model)

    def listed(self) -> list[str]:
        names = [name for name in self._config.models if "*" not in name]
        for name, provider in self._config.providers.items():
            names += [f"{name}/{model}" for model in provider.models]
        return names

    def passed_on(self) -> list[tuple[str, str]]:
        """Each pattern whose names go to a provider as they are, and that provider, unless its `models` are given."""
        providers, models = self._config.providers, self._config.models
        targets = [(name, target) for name, entry in models.items() if "*" in name for target in entry.targets]
        if len(providers) == 1 and not models:
            targets = [("*", f"{name}/*") for name in providers]
        found = [(pattern, *target.split("/", 1)) for pattern, target in targets]
        return [(pattern, name) for pattern, name, model in found if model == "*" and not providers[name].models]

    def _entry(self, model: str) -> tuple[Model, str]:
        """The entry for a name, and what a `*` in its targets stands for."""
        config, model = self._config, self.without_selector(model)
        if len(model) > MAX_MODEL_NAME or not model.isprintable() or {".", ".."} & set(model.split("/")):
            raise bad_request("model", "is not a model name.")
        if model in config.models:
            return config.models[model], model
        provider, _, rest = model.partition("/")
        if provider in config.providers and rest:
            return Model(targets=(f"{provider}/*",)), rest
        if pattern := next((name for name in config.models if matches(model, [name])), None):
            return config.models[pattern], model
        if len(config.providers) == 1 and not config.models:
            return Model(targets=(f"{next(iter(config.providers))}/*",)), model
        advice = "Ask for a name under [models], or for provider/model."
        raise CallerError(404, f"The model `{model}` is unknown. {advice}", code="model_not_found", param="model")

    def _targets(self, names: tuple[str, ...], model: str, conversation: Conversation) -> list[Target]:
        targets: list[Target] = []
        for name in names:
            targets += self._fixed.get(name) or self._keyed(name, model, conversation)
        return targets

    def _keyed(self, name: str, model: str, conversation: Conversation) -> list[Target]:
        provider_name, upstream_model = _split(name, model)
        provider = self._config.providers[provider_name]
        targets = [
            Target(provider_name, provider, upstream_model, key) for key in conversation.rank(provider.key_names)
        ]
        if len(targets) == 1 and "*" not in name:
            self._fixed[name] = targets
        return targets

    def _healthy_first(self, targets: list[Target], operation: str) -> list[Target]:
        """Cooling only changes the order: of those that are cooling, the one that is due first comes first."""
        if len(targets) < 2 or self._cooldowns.is_empty():
            return targets
        now = time.time()
        return sorted(targets, key=lambda target: max(self._cooldowns.due(target.cooling_name(operation)), now))


@lru_cache(maxsize=1024)
def allowed_by(patterns: tuple[str, ...] | None) -> Callable[[str], bool]:
    """Tests model names against an owner's `models`.

    To Google, models/NAME is NAME. So `gemini/m*` must not match gemini/models/pro.
    """
    if patterns is None:
        return lambda model: True
    matches_any = _matcher(patterns)
    matches_spelled_out = _matcher([each for each in patterns if _GOOGLE_PREFIX.match(each)])
    return lambda model: matches_any(_GOOGLE_PREFIX.sub(r"\1", model)) or matches_spelled_out(model)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A list of plain names may be long, and costs one look-up."""
    names = frozenset(patterns)
    wildcards = re.compile("|".join(translate(each) for each in patterns if re.search(r"[*?\[]", each)) or "(?!)")
    return lambda name: name in names or bool(wildcards.match(name))


def _split(target: str, asked: str) -> tuple[str, str]:
    provider, _, model = target.partition("/")
    return provider, model.replace("*", asked)


class Conversation:
    """Gives each conversation a fixed order of targets and keys, so that it keeps hitting one prompt cache.

    Each choice gets a score from a hash of the conversation's opening. That needs no state, so every worker and
    machine agrees, and a choice that fails moves only its own conversations.
    """

    def __init__(self, history: msgspec.Raw | None) -> None:
        self._history = history

    def rank(self, keys: tuple[str, ...]) -> Sequence[str | None]:
        if len(keys) < 2:
            return keys or (None,)
        return sorted(keys, key=self._hash)

    def spread(self, targets: tuple[str, ...], weights: tuple[float, ...]) -> tuple[str, ...]:
        """Each target comes first for its share of all conversations. Those of weight 0 come last, as listed."""
        draws = struct.unpack(f"<{len(targets)}I", shake_128(self._identity).digest(4 * len(targets)))
        waits = [
            -log((draw + 1) / 2**32) / weight if weight else inf for draw, weight in zip(draws, weights, strict=True)
        ]
        return tuple(targets[place] for place in sorted(range(len(targets)), key=waits.__getitem__))

    @cached_property
    def _identity(self) -> bytes:
        """A request that is no conversation has no cache to keep warm, so it goes anywhere."""
        opening = _opening(self._history) if self._history else b""
        return blake2b(opening).digest() if opening else secrets.token_bytes(16)

    def _hash(self, name: str) -> bytes:
        return blake2b(self._identity + name.encode()).digest()


def _opening(history: msgspec.Raw) -> bytes:
    """The first user message's words. Later turns repeat them, but move cache marks and change its shape."""
    with suppress(ApiError, ValueError, AttributeError, RecursionError):
        if isinstance(prompt := msgspec.json.decode(history, type=str | list[msgspec.Raw]), str):
            return dumps([prompt])
        for turn in map(loads, prompt):
            if turn.get("role") == "user":
                return dumps(list(_words(turn)))
    return b""


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _words(each)
    elif isinstance(value, dict):
        yield from _words([value.get(name) for name in ("text", "content", "parts")])
