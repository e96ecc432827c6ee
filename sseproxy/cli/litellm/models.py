"""Converts LiteLLM's deployments, aliases and fallbacks into the tables of a configuration."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, get_args

from sseproxy.cli.litellm.providers import UNKNOWN_ADDRESS, Destination, SharedSettings, timeout
from sseproxy.cli.litellm.reader import Section
from sseproxy.config.loading import provider_entry
from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import Json, as_text, present
from sseproxy.core.profile import Effort, matches

SHARES = ("weight", "rpm", "tpm")  # LiteLLM spreads by the first of these that is set

_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}

_NO_MODEL = "*?"  # no group has this name, so an alias for it is reported and left out

Chains = dict[str, list[str]]  # the names to try after a name; "*" stands for any other


def convert(root: Section) -> dict[str, Json]:
    router, library, general = map(root.section, ("router_settings", "litellm_settings", "general_settings"))
    deployments = Deployments(root, SharedSettings(router, library))
    if router.values.get("routing_strategy") == "simple-shuffle":  # which is what weights do
        del router.values["routing_strategy"]
    server = timeout(library, "request_timeout") | timeout(router, "timeout")
    if library.take("json_logs", bool, "true or false"):
        server["log_format"] = "json"
    return {
        "server": server,
        "providers": deployments.providers,
        "models": Models(deployments, router, library).table(),
        "keys": _keys(general),
        "prices": deployments.prices,
    }


def _keys(general: Section) -> Json:
    if not (key := general.secret("master_key") or general.reader.first_set("LITELLM_MASTER_KEY")):
        general.note("master_key", "is not set, so only this machine is answered until you run `sseproxy keys add`")
        return {}
    variable = general.reader.variable_for(key, "master_key", general.at("master_key"))
    return {"master": {"key_env": variable, "admin": True}}


@dataclass
class Deployment:
    target: str
    order: float = 0
    shares: dict[str, float] = field(default_factory=dict)
    defaults: Json = field(default_factory=dict)  # for requests that have none, under our names


class Deployments:
    """Reads `model_list`. Each entry becomes a target, and those with one login and address share a provider."""

    def __init__(self, root: Section, shared: SharedSettings) -> None:
        self._shared = shared
        self.providers: dict[str, Json] = {}
        self.prices: dict[str, Json] = {}
        self.groups: dict[str, list[Deployment]] = {}  # by the name that clients ask for
        self.whole_providers: list[str] = []  # clients reach these as provider/MODEL
        self._names: dict[str, str] = {}  # each provider's name, by the text of its table
        self._credentials = dict(map(_credential, root.sections("credential_list")))
        entries = [(each.text("model_name") or "", each) for each in root.sections("model_list")]
        # A name that begins with a provider's goes straight to it, so no other provider may take such a prefix.
        self._prefixes = {name.partition("/")[0] for name, _ in entries if "*" in name and "/" in name}
        whole_providers_first = sorted(entries, key=lambda each: not each[0].endswith("/*"))
        for name, entry in whole_providers_first:
            params, model_info = entry.section("litellm_params"), entry.section("model_info")
            try:
                self._add(name, entry, params, model_info)
            except ConfigError as error:
                entry.reader.note(f"{entry.place} ({name or 'no name'})", f"LEFT OUT: {error}")
                entry.values = params.values = model_info.values = {}  # so that they are not reported one by one
        for name, entry in entries:
            if self._would_stray(name):
                provider = self._provider("left-out", {"format": "openai", "base_url": UNKNOWN_ADDRESS})
                self.groups[name] = [Deployment(f"{provider}/model")]
                entry.reader.note(f"{entry.place} ({name})", "given a dead address, or another vendor would get it")

    def _would_stray(self, name: str) -> bool:
        """Says whether a name that was left out would be taken by a pattern, or by a provider of the same name."""
        if not name or name in self.groups or name.removesuffix("/*") in self.whole_providers:
            return False
        patterns = [each for each in self.groups if "*" in each]
        return matches(name, patterns) or ("/" in name and name.partition("/")[0] in self.providers)

    def _add(self, name: str, entry: Section, params: Section, model_info: Section) -> None:
        if credential := params.text("litellm_credential_name"):
            if credential not in self._credentials:
                raise ConfigError("its credential is not under credential_list")
            params.values = self._credentials[credential] | params.values
        if not (name and params.first_given("model")):
            raise ConfigError("it needs a model_name, and a model under litellm_params")
        destination = Destination(params, self._shared)
        suggested, table, model = destination.name, destination.table, destination.model
        if not model:
            raise ConfigError("its model has no name after the prefix")
        provider_entry(suggested, table)  # raises for a table that `serve` would refuse
        if model == "*" and name.endswith("/*") and name.count("/") == 1:
            self._add_whole_provider(name.removesuffix("/*"), table)
            return
        if "*" in model and (model != name or "/" in name):  # LiteLLM fills in only what the * on the left matched
            raise ConfigError(
                "a * on the right can stand only for the whole name; write the same pattern on both sides"
            )
        target = f"{self._provider(suggested, table)}/{'*' if '*' in model else model}"
        order = params.number("order")
        shares = {share: value for share in SHARES if (value := _share(share, params, entry)) is not None}
        deployment = Deployment(target, float("inf") if order is None else order, shares, _defaults(params))
        self.groups.setdefault(name, []).append(deployment)
        self._add_price(target, params, model_info)

    def _add_whole_provider(self, name: str, table: Json) -> None:
        if self.providers.get(name, table) != table:
            raise ConfigError(f"{name}/MODEL can reach only one provider")
        provider_entry(name, table)
        self.providers[name] = table
        self.whole_providers.append(name)
        self._names.setdefault(as_text(table), name)

    def _provider(self, suggested: str, table: Json) -> str:
        if (text := as_text(table)) not in self._names:
            names = (suggested if number == 1 else f"{suggested}-{number}" for number in count(1))
            name = next(name for name in names if name not in self.providers and name not in self._prefixes)
            self._names[text], self.providers[name] = name, table
        return self._names[text]

    def _add_price(self, target: str, params: Section, model_info: Section) -> None:
        found = {
            ours: round(per_token * 1e6, 9)
            for section in (model_info, params)
            for ours, theirs in _PRICES.items()
            if (per_token := section.number(theirs, 1e6)) is not None
        }
        if found and not {"input", "output"} <= found.keys():
            params.reader.note(params.place, "its price lacks input or output, for which 0 is filled in")
        price = {"input": 0, "output": 0} | found
        if found and self.prices.setdefault(target, price) != price:
            params.reader.note(params.place, f"its price is left out, since {target} already has another")


def _credential(entry: Section) -> tuple[str | None, Json]:
    entry.values.pop("credential_info", None)  # a description
    return entry.text("credential_name"), entry.take("credential_values", dict, "a mapping") or {}


def _defaults(params: Section) -> Json:
    effort = params.text("reasoning_effort")
    if effort not in (None, *get_args(Effort)):
        params.note("reasoning_effort", f"left out, since it is not one of {', '.join(get_args(Effort))}")
        effort = None
    limit = params.number(params.first_given("max_completion_tokens") or "max_tokens")
    return present(
        reasoning_effort=effort, temperature=params.number("temperature", 2), max_output_tokens=int(limit or 0) or None
    )


def _share(name: str, params: Section, entry: Section) -> float | None:
    section = params if name in params.values else entry
    if (value := section.number(name)) is not None and name != "weight":
        section.note(name, "no limit here; it only sets the share of a deployment that has no weight")
    return value


class Models:
    """Builds the [models] table from the model groups, their aliases and their fallbacks."""

    def __init__(self, deployments: Deployments, router: Section, library: Section) -> None:
        self._groups, self._providers, self._reader = deployments.groups, deployments.providers, router.reader
        # We take the first pattern that matches, and LiteLLM the most specific.
        self._patterns = sorted((name for name in self._groups if "*" in name), key=len, reverse=True)
        self._aliases = _aliases(library, "model_alias_map") | _aliases(router, "model_group_alias")
        self._fallbacks = self._chains("fallbacks", library) | self._chains("fallbacks", router)
        for section in (router, library):
            if names := section.take("default_fallbacks", list, "a list"):
                self._fallbacks.setdefault("*", self._known(names, section.at("default_fallbacks")))
        if self._fallbacks.get("*"):
            for name in deployments.whole_providers:
                self._reader.note(f"{name}/*", "default fallbacks do not apply, since provider/MODEL has one target")
        overflow = "context_window_fallbacks"
        self._overflow = self._chains(overflow, library) | self._chains(overflow, router)

    def table(self) -> Json:
        aliases = self._known(list(self._aliases), "model_group_alias")
        chained = self._known([name for name in self._fallbacks | self._overflow if name != "*"], "fallbacks")
        names = dict.fromkeys([*self._groups, *aliases, *chained])
        exact_names = [name for name in names if "*" not in name]
        for pattern in self._patterns:
            if taken := [f"{name}/" for name in self._providers if pattern.startswith(("*", f"{name}/"))]:
                self._reader.note(
                    pattern, f"a name that begins with {' or '.join(taken)} goes to that provider instead"
                )
        return {name: self._entry(name) for name in [*exact_names, *self._patterns]}

    def _entry(self, name: str) -> Any:
        weights = _weights(self._deployments(name))
        fallbacks, larger = self._following(name, self._fallbacks), self._following(name, self._overflow)
        for fallback in fallbacks:
            weights.setdefault(fallback.target, 0)
        spread = sum(map(bool, weights.values())) > 1
        targets = list(weights) if spread else sorted(weights, key=lambda target: not weights[target])
        options = present(
            weights=list(weights.values()) if spread else None,
            overflow=list(dict.fromkeys(each.target for each in larger)) or None,
        )
        options |= self._agreed_defaults(name, fallbacks + larger)
        return {"targets": targets} | options if options else targets

    def _agreed_defaults(self, name: str, others: list[Deployment]) -> Json:
        """LiteLLM's defaults belong to a deployment, and ours to a name with all of its targets."""
        own, agreed = self._deployments(name), {}
        for setting in dict.fromkeys(setting for each in own + others for setting in each.defaults):
            value, *different = {each.defaults.get(setting) for each in own}
            if different:
                self._reader.note(name, f"its default {setting} is left out, since its deployments do not agree")
                continue
            if any(each.defaults.get(setting) != value for each in others):
                self._reader.note(name, f"its fallbacks get this name's default {setting} or none, not their own")
            if value is not None:
                agreed[setting] = value
        return agreed

    def _following(self, name: str, chains: Chains) -> list[Deployment]:
        """A fallback's own fallbacks are tried too."""
        names, seen = [name], {name}
        for each in names:
            following = chains.get(each) or chains.get(self._aliases.get(each, "")) or chains.get("*", [])
            names += [other for other in dict.fromkeys(following) if other not in seen]
            seen.update(following)
        return [deployment for each in names[1:] for deployment in self._deployments(each)]

    def _deployments(self, name: str) -> list[Deployment]:
        name = self._aliases.get(name, name)
        if name in self._groups:
            return sorted(self._groups[name], key=lambda each: each.order)
        if "*" in name:
            return []
        if "/" in name and name.partition("/")[0] in self._providers:
            return [Deployment(name)]
        pattern = next((each for each in self._patterns if matches(name, [each])), None)
        group = self._deployments(pattern) if pattern and pattern not in self._aliases else []
        return [replace(each, target=each.target.replace("*", name)) for each in group]

    def _chains(self, key: str, section: Section) -> Chains:
        chains: Chains = {}
        for entry in section.take(key, list, "a list") or []:
            if not (isinstance(entry, dict) and all(isinstance(each, list) for each in entry.values())):
                section.note(key, "an entry that is not of the form {name: [names]} is left out")
                continue
            for name, names in entry.items():
                chains.setdefault(str(name), self._known(names, section.at(key)))
        return chains

    def _known(self, names: list[Any], place: str) -> list[str]:
        known = []
        for name in names:
            if not isinstance(name, str):
                self._reader.note(place, "an entry that is not a model's name is left out")
            elif not self._deployments(name):
                self._reader.note(place, f"{name!r} is left out, since it leads to no name under [models]")
            else:
                known.append(name)
        return known


def _aliases(section: Section, key: str) -> dict[str, str]:
    aliases = {}
    for alias, value in (section.take(key, dict, "a mapping") or {}).items():
        if isinstance(value, dict) and value.get("hidden"):
            section.note(key, "`hidden` has no counterpart, so the alias is in the model list")
        name = value.get("model") if isinstance(value, dict) else value
        aliases[str(alias)] = name if isinstance(name, str) else _NO_MODEL
    return aliases


def _weights(group: list[Deployment]) -> dict[str, float]:
    """Only the deployments of the lowest `order` take traffic. The others get 0, which means a fallback."""
    first = [each for each in group if each.order == group[0].order]
    share = next((name for name in SHARES if any(each.shares.get(name) for each in first)), None)
    weights: dict[str, float] = dict.fromkeys((each.target for each in group), 0)
    for each in first:
        weights[each.target] += each.shares.get(share, 0) if share else 1
    return weights
