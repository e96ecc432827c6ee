"""Applies the built-in provider defaults of providers/presets.toml and cloud_presets.toml.

Where a cloud's provider is: its region, and the address that follows from that.
"""

import os
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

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


_PLACE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_VERTEX = "https://aiplatform.googleapis.com"
_VERTEX_BY_LOCATION = {
    "global": _VERTEX,
    "us": "https://aiplatform.us.rep.googleapis.com",
    "eu": "https://aiplatform.eu.rep.googleapis.com",
}


def placed(where: str, defaults: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """`table` over `defaults`, whose address is made the one for the table's region or location."""
    _refuse_two_logins(where, table)
    settings = {**defaults, **table}
    usual_address = "" if "base_url" in table else defaults.get("base_url", "")
    if settings.get("aws_auth") or "{region}" in usual_address:
        region = settings.get("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        settings["region"] = _checked(f"{where}.region", region, 'set region = "us-east-1", or $AWS_REGION')
    if "{region}" in usual_address:
        settings["base_url"] = usual_address.format(region=settings["region"])
    elif usual_address == _VERTEX and settings.get("project"):
        location = _checked(f"{where}.location", settings.get("location", "global"), 'set location = "us-east5"')
        settings["base_url"] = _VERTEX_BY_LOCATION.get(location, f"https://{location}-aiplatform.googleapis.com")
    return settings


def _checked(where: str, place: Any, advice: str) -> str:
    """It becomes part of a host's name."""
    if not (isinstance(place, str) and _PLACE.fullmatch(place)):
        problem = f"{place!r} is not a region's name" if place else "missing"
        raise ConfigError(f"{where}: {problem}; for example, {advice}")
    return place


def _refuse_two_logins(where: str, table: Mapping[str, Any]) -> None:
    given = [name for name in ("aws_auth", "azure_auth", "google_auth", "api_key_env") if table.get(name)]
    if len(given) > 1 and given[0] != "google_auth":  # that one has always been allowed beside a key, and wins
        raise ConfigError(f"{where}.{given[0]}: {given[1]} is set too; keep one of them")
