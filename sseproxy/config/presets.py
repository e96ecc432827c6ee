"""Applies the provider defaults of providers/presets.toml, and puts a cloud's region into its address."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from sseproxy.core.errors import ConfigError

_LOGINS = ("aws_auth", "azure_auth", "google_auth", "api_key_env")
_ACCESS_SETTINGS = {*_LOGINS, "headers_env", "base_url"}  # a preset that takes a key needs one of these

_REGION = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_VERTEX = "https://aiplatform.googleapis.com"
_VERTEX_BY_LOCATION = {
    "global": _VERTEX,
    "us": "https://aiplatform.us.rep.googleapis.com",
    "eu": "https://aiplatform.eu.rep.googleapis.com",
}


@cache
def presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files("sseproxy.providers").joinpath("presets.toml").read_text(encoding="utf-8"))


def with_preset(name: str, table: Mapping[str, Any], default_region: str | None) -> dict[str, Any]:
    """Lays a provider's table over the preset that it names, is named after, or has the address of."""
    where = f"providers.{name}"
    _refuse_two_logins(where, table)
    chosen = table.get("preset") or _implied_preset(name, table)
    if chosen is None:
        return _with_address(where, {}, table, default_region)
    if not isinstance(chosen, str) or chosen not in presets():
        raise ConfigError(f"{where}.preset: {chosen!r} is unknown; use one of {', '.join(presets())}")
    defaults = dict(presets()[chosen])
    defaults.pop("self_hosted", None)
    key_variable = defaults.pop("key_variable", None)
    if key_variable and not table.keys() & _ACCESS_SETTINGS:
        raise ConfigError(f'{where}.api_key_env: missing; add api_key_env = "{key_variable}"')
    return _with_address(where, defaults, table, default_region) | {"preset": chosen}


def _implied_preset(name: str, table: Mapping[str, Any]) -> str | None:
    if not {"format", "base_url"} <= table.keys():
        return name if name in presets() else None
    address = (table["format"], str(table["base_url"]).rstrip("/"))
    return next((key for key, each in presets().items() if (each["format"], each.get("base_url")) == address), None)


def _with_address(
    where: str, defaults: Mapping[str, Any], table: Mapping[str, Any], default_region: str | None
) -> dict[str, Any]:
    """Lays `table` over `defaults`, and fills the region or location into the preset's address."""
    settings = {**defaults, **table}
    preset_address = "" if "base_url" in table else defaults.get("base_url", "")
    if settings.get("aws_auth") or "{region}" in preset_address:
        region = settings.get("region") or default_region
        settings["region"] = _checked_region(f"{where}.region", region, 'set region = "us-east-1", or $AWS_REGION')
    if "{region}" in preset_address:
        settings["base_url"] = preset_address.format(region=settings["region"])
    elif preset_address == _VERTEX and settings.get("project"):
        location = _checked_region(f"{where}.location", settings.get("location", "global"), 'set location = "us-east5"')
        settings["base_url"] = _VERTEX_BY_LOCATION.get(location, f"https://{location}-aiplatform.googleapis.com")
    return settings


def _checked_region(where: str, place: Any, advice: str) -> str:
    """A region becomes part of a host name, so it may hold only the characters of one."""
    if not (isinstance(place, str) and _REGION.fullmatch(place)):
        problem = f"{place!r} is not a region's name" if place else "missing"
        raise ConfigError(f"{where}: {problem}; for example, {advice}")
    return place


def _refuse_two_logins(where: str, table: Mapping[str, Any]) -> None:
    given = [name for name in _LOGINS if table.get(name)]
    if len(given) > 1:
        raise ConfigError(f"{where}.{given[0]}: {given[1]} is set too; keep one of them")
