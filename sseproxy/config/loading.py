"""Loads a configuration, checks its tables and looks up its secrets."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sseproxy.config.keys import key_entry
from sseproxy.config.presets import with_preset
from sseproxy.config.schema import ClientKey, Model, Price, Provider, Server, Team
from sseproxy.config.tables import as_table, nearest, read_text, refuse_unknown, typed, variables
from sseproxy.core.errors import ConfigError
from sseproxy.core.profile import matches

IN_VARIABLE = "$SSEPROXY_CONFIG"  # stands for a file in the current folder, when that variable holds the TOML itself

_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_BASE_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?([/?][!-\"$-~]*)?", re.ASCII)

_WILDCARD = re.compile(r"[*?]|\[.+?\]")


@dataclass(frozen=True)
class Config:
    """A checked configuration. Build one with `from_file` or `from_dict`."""

    server: Server
    providers: dict[str, Provider]
    models: dict[str, Model]
    keys: dict[str, ClientKey]
    teams: dict[str, Team]
    prices: dict[str, Price]
    folder: Path  # relative paths start here
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # by the name of their variable

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Config:
        return load(path, os.environ)

    @classmethod
    def from_dict(cls, tables: Mapping[str, Any]) -> Config:
        """`tables` has the shape of the TOML file."""
        if not isinstance(tables, Mapping):
            raise ConfigError(f"the tables must be a dict, not {type(tables).__name__}; `from_file` takes a path")
        return _with_variables(tables, Path.cwd(), os.environ)

    @property
    def ca_file(self) -> Path | None:
        return self.folder / self.server.ca_file if self.server.ca_file else None

    def as_program(self) -> Config:
        return replace(self, server=self.server.as_program())


def load(path: str | os.PathLike[str], environment: Mapping[str, str]) -> Config:
    with _errors_name_file(path):
        return _with_variables(read_toml(path), Path(path).absolute().parent, environment)


def without_variables(path: str) -> Config:
    """Loads a file and reads no variable. The result can be checked, but cannot call a provider."""
    with _errors_name_file(path):
        return _parse(read_toml(path), Path(path).absolute().parent, default_region="any")


def outline(path: str | None) -> Config:
    """Loads only the ledger's secret, for a command that calls no provider. No file gives the defaults."""
    if path is None:
        return Config(server=Server(), providers={}, models={}, keys={}, teams={}, prices={}, folder=Path.cwd())
    config = without_variables(path)
    if name := config.server.ledger_password_env:
        with _errors_name_file(path):
            known = variables(config.server, config.folder, os.environ)
            config.secrets[name] = _secret("server.ledger_password_env", name, known, config.server)
    return config


def path_from_variable() -> str | None:
    """The path that $SSEPROXY_CONFIG holds, or `IN_VARIABLE`. Errors repeat a path, so TOML must not pass as one."""
    value = os.environ.get("SSEPROXY_CONFIG")
    is_toml = value and re.search("[=\n]", value) and not os.path.exists(value)  # noqa: PTH110 (Path would raise)
    return IN_VARIABLE if is_toml else value or None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = os.environ.get("SSEPROXY_CONFIG", "") if path == IN_VARIABLE else read_text(Path(path))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"is not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError("is nested too deeply") from None


def server_entry(tables: Mapping[str, Any]) -> Server:
    return typed(tables.get("server", {}), Server, "server")


def provider_entry(name: str, table: Any, default_region: str | None = None) -> Provider:
    from sseproxy.formats.registry import PROVIDER_FORMATS  # slow to load, and most commands need no format

    where = f"providers.{name}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"{where}: name a provider with letters, digits, '.', '_' and '-' only")
    provider = typed(with_preset(name, as_table(table, where), default_region), Provider, where)
    if provider.format not in PROVIDER_FORMATS:
        raise ConfigError(f"{where}.format: {provider.format!r} is unknown; use one of {', '.join(PROVIDER_FORMATS)}")
    if not _is_base_url(provider.base_url):
        raise ConfigError(f"{where}.base_url: write http(s)://host[:port][/path], with no password or space")
    for header, value in provider.headers.items():
        if not (_HEADER_NAME.fullmatch(header) and _HEADER_VALUE.fullmatch(value)):
            raise ConfigError(f"{where}.headers: {header!r} needs a name and a value in plain ASCII, on one line")
    for header in provider.headers_env:
        if not _HEADER_NAME.fullmatch(header):
            raise ConfigError(f"{where}.headers_env: {header!r} is not a header's name")
    if provider.key_header and not _HEADER_NAME.fullmatch(provider.key_header):
        raise ConfigError(f"{where}.key_header: write a header's name alone, such as x-api-key")
    return provider


def unmatched(patterns: Iterable[str] | None, config: Config) -> Iterator[str]:
    """Yields a warning for each pattern that matches no model name which a client could ask for."""
    if len(config.providers) < 2 and not config.models:
        return
    names = [*config.models, *(f"{provider}/*" for provider in config.providers)]
    for pattern in patterns or ():
        if not any(overlap(pattern.removeprefix("models/"), name) for name in names):
            yield f"{pattern!r} matches no model; {nearest(pattern, names)}"


def overlap(first: str, second: str) -> bool:
    """Whether some name could match both. Where both have wildcards, only their fixed ends are compared."""
    one, other = _WILDCARD.split(first), _WILDCARD.split(second)
    if len(one) == 1 or len(other) == 1 or first == second:
        return matches(first, [second]) or matches(second, [first])
    starts_agree = one[0].startswith(other[0]) or other[0].startswith(one[0])
    ends_agree = one[-1].endswith(other[-1]) or other[-1].endswith(one[-1])
    return starts_agree and ends_agree


@contextmanager
def _errors_name_file(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _with_variables(tables: Mapping[str, Any], folder: Path, environment: Mapping[str, str]) -> Config:
    known = variables(server_entry(tables), folder, environment)
    config = _parse(tables, folder, default_region=known.get("AWS_REGION") or known.get("AWS_DEFAULT_REGION"))
    for where, variable in _secret_variables(config):
        config.secrets[variable] = _secret(where, variable, known, config.server)
    _check_secrets(config)
    return config


def _parse(tables: Mapping[str, Any], folder: Path, default_region: str | None) -> Config:
    refuse_unknown(tables, ("server", "providers", "models", "keys", "teams", "prices"))

    def entries(name: str) -> Iterator[tuple[str, Any]]:
        yield from as_table(tables.get(name, {}), name).items()

    providers = {name: provider_entry(name, table, default_region) for name, table in entries("providers")}
    if not providers:
        raise ConfigError("providers: none is defined; add a [providers.NAME] table with format and base_url")
    for name, _ in entries("keys"):
        if name.startswith("user:") or name == "(program)":
            raise ConfigError(f"keys.{name}: this name is for the program's own users and calls; choose another")
    return Config(
        server=server_entry(tables),
        providers=providers,
        models={name: _model_entry(name, value, providers) for name, value in entries("models")},
        keys={name: key_entry(name, table) for name, table in entries("keys")},
        teams={name: typed(table, Team, f"teams.{name}") for name, table in entries("teams")},
        prices={name: _price_entry(name, table) for name, table in entries("prices")},
        folder=folder,
    )


def _model_entry(name: str, value: Any, providers: Collection[str]) -> Model:
    where = f"models.{name}"
    if isinstance(value, Mapping) and not value.keys() & set(Model.__struct_fields__):
        raise ConfigError(
            f'{where}: put a name that holds a dot in quotes, as in "gpt-4.1" = [...]; a table needs targets = [...]'
        )
    table = dict(value) if isinstance(value, Mapping) else {"targets": value}
    for setting in ("targets", "overflow"):
        if setting in table:
            place = f"{where}.{setting}" if isinstance(value, Mapping) else where
            table[setting] = _targets(table[setting], place, providers)
    model = typed(table, Model, where)
    if model.weights is not None and len(model.weights) != len(model.targets):
        raise ConfigError(f"{where}.weights: give one number for each of the {len(model.targets)} targets")
    if model.weights is not None and not any(model.weights):
        raise ConfigError(f"{where}.weights: all are 0, which means a fallback only; give one target more")
    return model


def _targets(value: Any, where: str, providers: Collection[str]) -> list[str]:
    targets = [value] if isinstance(value, str) else value
    if not (isinstance(targets, list | tuple) and targets and all(isinstance(each, str) for each in targets)):
        raise ConfigError(f'{where}: expected a list such as ["provider/model"]')
    for target in targets:
        provider, _, model = target.partition("/")
        if provider not in providers or not model:
            raise ConfigError(f"{where}: write {target!r} as provider/model, with one of {', '.join(providers)}")
    return list(targets)


def _price_entry(name: str, value: Any) -> Price:
    """A price for each call may stand alone. One for tokens needs both `input` and `output`."""
    where = f'prices."{name}"'
    table = as_table(value, where)
    if table.keys() == {"per_request"}:
        table = {"input": 0, "output": 0, **table}
    return typed(table, Price, where)


def _is_base_url(url: str) -> bool:
    try:
        return bool(_BASE_URL.fullmatch(url)) and urlsplit(url).port != 0
    except ValueError:
        return False


def _check_secrets(config: Config) -> None:
    """The errors name a variable, and never repeat its value."""
    if (name := config.server.alert_webhook_env) and not _is_base_url(config.secrets[name]):
        raise ConfigError(f"server.alert_webhook_env: {name} must hold http(s)://host[:port][/path], with no password")
    holders: dict[str, str] = {}
    for name, key in config.keys.items():
        if (first := holders.setdefault(config.secrets[key.key_env], name)) != name:
            raise ConfigError(f"keys.{name}.key_env: the same key as keys.{first}; give each its own")


def _secret(where: str, variable: str, known: Mapping[str, str], server: Server) -> str:
    value = known.get(variable, "")
    looks_like_a_key = not _VARIABLE.fullmatch(variable) or (len(variable) > 19 and not variable.isupper())
    if not value and looks_like_a_key:  # so the error does not repeat it
        raise ConfigError(f"{where}: must name an environment variable that is set, not hold the key")
    if not value:
        fix = f"add it to {server.env_file}, or export it" if server.env_file else "export it"
        raise ConfigError(f"{where}: {variable} is not set; {fix} before starting")
    if not _HEADER_VALUE.fullmatch(value):
        raise ConfigError(f"{where}: {variable} holds a line break or a non-ASCII character; copy it again")
    return value


def _secret_variables(config: Config) -> Iterator[tuple[str, str]]:
    for name, provider in config.providers.items():
        yield from ((f"providers.{name}.api_key_env", each) for each in provider.key_names)
        yield from ((f"providers.{name}.headers_env", each) for each in provider.headers_env.values())
    yield from ((f"keys.{name}.key_env", key.key_env) for name, key in config.keys.items())
    yield from (("server.otlp_headers_env", each) for each in config.server.otlp_headers_env.values())
    if config.server.alert_webhook_env:
        yield "server.alert_webhook_env", config.server.alert_webhook_env
    if config.server.ledger_password_env:
        yield "server.ledger_password_env", config.server.ledger_password_env
