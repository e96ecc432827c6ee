"""Applies the built-in provider defaults of providers/presets.toml and cloud_presets.toml."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from sseproxy.config.clouds import placed
from sseproxy.core.errors import ConfigError

_OTHER_ACCESS = {"api_key_env", "google_auth", "aws_auth", "azure_auth", "headers_env", "base_url"}


@cache
def presets() -> dict[str, dict[str, Any]]:
    folder = files("sseproxy.providers")
    texts = [folder.joinpath(name).read_text(encoding="utf-8") for name in ("presets.toml", "cloud_presets.toml")]
    return tomllib.loads("\n".join(texts))


def with_preset(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    """A provider's table over the defaults of the preset that it names, is named after, or points at."""
    where, chosen = f"providers.{name}", table.get("preset") or _implied(name, table)
    if chosen is None:
        return placed(where, {}, table)
    if not isinstance(chosen, str) or chosen not in presets():
        raise ConfigError(f"{where}.preset: {chosen!r} is unknown; use one of {', '.join(presets())}")
    defaults = dict(presets()[chosen])
    usual_key = defaults.pop("usual_key", None)
    if usual_key and not table.keys() & _OTHER_ACCESS:
        raise ConfigError(f'{where}.api_key_env: missing; add api_key_env = "{usual_key}"')
    return placed(where, defaults, table) | {"preset": chosen}


def _implied(name: str, table: Mapping[str, Any]) -> str | None:
    if not {"format", "base_url"} <= table.keys():
        return name if name in presets() else None
    address = (table["format"], str(table["base_url"]).rstrip("/"))
    return next((key for key, each in presets().items() if (each["format"], each.get("base_url")) == address), None)
