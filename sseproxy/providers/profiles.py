"""Finds a model's profile: the rules of profiles.toml, and over them the provider's own settings."""

import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files

import msgspec

from sseproxy.config.schema import Provider
from sseproxy.core.jsontext import Json, without
from sseproxy.core.profile import Profile, matches

_PREFIX = re.compile(r"^(ft:|([a-z-]+\.)+(?=[a-z]))")  # a fine-tuned model's, or Bedrock's region and vendor
_CLAUDE = re.compile(r"claude-(?:([a-z]+)-)?(\d\d?)(?:-(\d\d?))?(?!\d)(?:-([a-z]+))?")  # the family came last until 4


def profile_for(provider: Provider, model: str) -> Profile:
    profile = _built_in(provider.preset, model)
    changes: Json = {}
    if cap := provider.output_cap(model):
        changes["max_output_tokens"] = cap
    for pattern, table in provider.profiles.items():
        if matches(model, [pattern]) or matches(plain_name(model), [pattern]):
            changes |= {name: tuple(value) if isinstance(value, list) else value for name, value in table.items()}
    return msgspec.structs.replace(profile, **changes) if changes else profile


def plain_name(model: str) -> str:
    """The name that the model's maker uses, whichever cloud or router serves it."""
    name = _PREFIX.sub("", model.lower().rpartition("/")[2]).replace("@", "-")
    return name.replace(".", "-") if "claude" in name else name


@cache
def rules() -> list[Json]:
    text = files("sseproxy.providers").joinpath("profiles.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)["rule"])


@lru_cache(maxsize=1024)
def _built_in(preset: str | None, model: str) -> Profile:
    name = _rule_name(plain_name(model))
    settings: Json = {}
    for rule in rules():
        is_named = any(matches(model.lower() if "/" in each else name, [each]) for each in rule.get("models", ["*"]))
        if is_named and matches(preset or "none", rule.get("presets", ["*"])):
            settings |= without(rule, "models", "presets")
    return msgspec.convert(settings, Profile)


def _rule_name(name: str) -> str:
    """Spells a Claude model as `claude-FAMILY-MAJOR.MINOR`, so that a rule needs only one pattern for it."""
    if not (found := _CLAUDE.search(name)):
        return name
    family, major, minor, late_family = found.groups()
    return f"claude-{family or late_family}-{major}.{minor or 0}"
