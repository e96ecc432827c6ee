"""From the model name that a client asked for to the targets to try, in order."""

import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec

from sseproxy.config import Config
from sseproxy.config.schema import Provider
from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import dumps, loads
from sseproxy.core.patterns import matches
from sseproxy.routing.cooldowns import Cooldowns

MAX_MODEL_NAME = 512


class Target(msgspec.Struct):
    name: str
    provider: Provider
    model: str
    key_name: str | None
    first_choice: bool = False  # where this conversation goes while all is well

    @property
    def cooling_name(self) -> str:
        return f"{self.name}/{self.model}#{self.key_name or ''}"


class Router:
    def __init__(self, config: Config, cooldowns: Cooldowns) -> None:
        self._config, self._cooldowns = config, cooldowns

    def targets(self, model: str, history: msgspec.Raw | None) -> list[Target]:
        targets = []
        for name, upstream_model in self._resolve(model):
            provider = self._config.providers[name]
            targets += [Target(name, provider, upstream_model, key) for key in _key_order(provider, history)]
        targets[0].first_choice = True
        if len(targets) == 1:
            return targets
        now = time.time()
        targets.sort(key=lambda target: max(self._cooldowns.due(target.cooling_name), now))
        return targets[:1] if self._cooldowns.due(targets[0].cooling_name) > now else targets

    def listed(self) -> list[str]:
        names = [name for name in self._config.models if "*" not in name]
        for name, provider in self._config.providers.items():
            names += [f"{name}/{model}" for model in provider.models]
        return names

    def _resolve(self, model: str) -> list[tuple[str, str]]:
        if len(model) > MAX_MODEL_NAME or not model.isprintable() or {".", ".."} & set(model.split("/")):
            raise bad_request("model", "is not a model name.")
        config = self._config
        provider, _, rest = model.partition("/")
        if model not in config.models and provider in config.providers and rest:
            return [(provider, rest)]
        patterns = [model] if model in config.models else [name for name in config.models if matches(model, [name])]
        if patterns:
            pairs = (target.partition("/") for target in config.models[patterns[0]].targets)
            return [(name, pattern.replace("*", model)) for name, _, pattern in pairs]
        if len(config.providers) == 1 and not config.models:
            return [(next(iter(config.providers)), model)]
        advice = "Ask for a name under [models], or for provider/model."
        raise CallerError(404, f"The model `{model}` is unknown. {advice}", code="model_not_found", param="model")


def _key_order(provider: Provider, history: msgspec.Raw | None) -> list[str | None]:
    """Each conversation ranks the keys in its own fixed order, so that it keeps hitting one prompt cache."""
    if len(provider.key_names) < 2:
        return [*provider.key_names] or [None]
    opening = blake2b(_opening(history)).digest() if history else b""
    return [*sorted(provider.key_names, key=lambda name: blake2b(opening + name.encode()).digest())]


def _opening(history: msgspec.Raw) -> bytes:
    """The first user message's words. Later turns repeat them, but move cache marks and change its shape."""
    with suppress(ValueError, AttributeError, RecursionError):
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
