"""The [models] table: a name's targets, as a list or as a table of settings."""

from collections.abc import Collection, Mapping
from typing import Any

from sseproxy.config.schema import Model
from sseproxy.config.tables import typed
from sseproxy.core.errors import ConfigError


def model_entry(name: str, value: Any, providers: Collection[str]) -> Model:
    where = f"models.{name}"
    if isinstance(value, Mapping) and not value.keys() & set(Model.__struct_fields__):
        raise ConfigError(
            f'{where}: put a name that holds a dot in quotes, as in "gpt-4.1" = [...]; a table needs targets = [...]'
        )
    table = dict(value) if isinstance(value, Mapping) else {"targets": value}
    for field in ("targets", "overflow"):
        if field in table:
            table[field] = _targets(
                table[field], f"{where}.{field}" if isinstance(value, Mapping) else where, providers
            )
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
