"""Converts LiteLLM's deployments, aliases and fallbacks into the tables of a configuration."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import Any

from sseproxy.cli.litellm.providers import provider_table, timeouts, vendor_of
from sseproxy.cli.litellm.reader import Section
from sseproxy.config.loading import provider_entry
from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import Json, as_text, present
from sseproxy.core.profile import matches

SHARES = ("weight", "rpm", "tpm")  # LiteLLM spreads by the first of these that is set

_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}

Chains = dict[str, list[str]]  # the names to try after a name; "*" stands for any other


def convert(root: Section) -> dict[str, Json]:
    router, library, general = map(root.section, ("router_settings", "litellm_settings", "general_settings"))
    deployments = Deployments(root)
    if router.values.get("routing_strategy") == "simple-shuffle":  # which is what weights do
        del router.values["routing_strategy"]
    server = timeouts(library, "request_timeout") | timeouts(router, "timeout")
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
    if not (key := general.secret("master_key")):
        general.note("master_key", "is not set, so only this machine is answered until you run `sseproxy keys add`")
        return {}
    return {
        "master": {"key_env": general.reader.variable_for(key, "master_key", general.at("master_key")), "admin": True}
    }


@dataclass
class Deployment:
    target: str
    order: float
    shares: dict[str, float]


class Deployments:
    """Reads `model_list`. Each entry becomes a target, and those with one login and address share a provider."""

    def __init__(self, root: Section) -> None:
        self.providers: dict[str, Json] = {}
        self.prices: dict[str, Json] = {}
        self.groups: dict[str, list[Deployment]] = {}  # by the name that clients ask for
        self.whole_providers: list[str] = []  # clients reach these as provider/MODEL
        self._names: dict[str, str] = {}  # each provider's name, by the text of its table
        self._credentials = dict(map(_credential, root.sections("credential_list")))
        entries = [(each.text("model_name") or "", each) for each in root.sections("model_list")]
        # A name that begins with a provider's goes straight to it, so no other provider may take such a prefix.
        self._prefixes = {name.partition("/")[0] for name, _ in entries if "*" in name and "/" in name}
        for name, entry in sorted(entries, key=lambda each: not each[0].endswith("/*")):
            params, model_info = entry.section("litellm_params"), entry.section("model_info")
            try:
                self._add(name, entry, params, model_info)
            except ConfigError as error:
                entry.reader.note(f"{entry.place} ({name or 'no name'})", f"LEFT OUT: {error}")
                entry.values = params.values = model_info.values = {}

    def _add(self, name: str, entry: Section, params: Section, model_info: Section) -> None:
        if credential := params.text("litellm_credential_name"):
            if credential not in self._credentials:
                raise ConfigError("its credential is not under credential_list")
            params.values = self._credentials[credential] | params.values
        vendor, model = vendor_of(params.text("model") or "", params.text("custom_llm_provider"))
        if not (name and model):
            raise ConfigError("it needs a model_name, and a model under litellm_params")
        if not vendor:
            raise ConfigError(
                f"the vendor of {model!r} is not known here; if it speaks one of our formats, add it by hand"
            )
        suggested, table = provider_table(vendor, params)
        provider_entry(suggested, table)
        if model == "*" and name.endswith("/*") and name.count("/") == 1:
            return self._add_whole_provider(name.removesuffix("/*"), table)
        if "*" in model and (model not in ("*", name) or "/" in name):
            raise ConfigError("a * on the right can stand only for the whole name that was asked for")
        target = f"{self._provider(suggested, table)}/{'*' if '*' in model else model}"
        order = params.number("order")
        shares = {share: value for share in SHARES if (value := _share(share, params, entry)) is not None}
        self.groups.setdefault(name, []).append(Deployment(target, float("inf") if order is None else order, shares))
        self._add_price(target, params, model_info)
        return None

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
        return {name: self._entry(name) for name in [*exact_names, *self._patterns]}

    def _entry(self, name: str) -> Any:
        weights = _weights(self._deployments(name))
        for target in self._fallback_targets(name, self._fallbacks):
            weights.setdefault(target, 0)
        spread = sum(map(bool, weights.values())) > 1
        targets = list(weights) if spread else sorted(weights, key=lambda target: not weights[target])
        overflow = list(dict.fromkeys(self._fallback_targets(name, self._overflow)))
        if not (spread or overflow):
            return targets
        return present(targets=targets, weights=list(weights.values()) if spread else None, overflow=overflow or None)

    def _fallback_targets(self, name: str, chains: Chains) -> list[str]:
        """A fallback's own fallbacks are tried too."""
        names, seen = [name], {name}
        for each in names:
            following = chains.get(each) or chains.get(self._aliases.get(each, "")) or chains.get("*", [])
            names += [other for other in dict.fromkeys(following) if other not in seen]
            seen.update(following)
        return [deployment.target for each in names[1:] for deployment in self._deployments(each)]

    def _deployments(self, name: str) -> list[Deployment]:
        name = self._aliases.get(name, name)
        if name in self._groups:
            return sorted(self._groups[name], key=lambda each: each.order)
        if "*" in name:
            return []
        if "/" in name and name.partition("/")[0] in self._providers:
            return [Deployment(name, 0, {})]
        pattern = next((each for each in self._patterns if matches(name, [each])), None)
        group = self._deployments(pattern) if pattern and pattern not in self._aliases else []
        return [Deployment(each.target.replace("*", name), each.order, each.shares) for each in group]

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
        aliases[str(alias)] = name if isinstance(name, str) else "*?"
    return aliases


def _weights(group: list[Deployment]) -> dict[str, float]:
    """Only the deployments of the lowest `order` take traffic. The others get 0, which means a fallback."""
    first = [each for each in group if each.order == group[0].order]
    share = next((name for name in SHARES if any(each.shares.get(name) for each in first)), None)
    weights: dict[str, float] = dict.fromkeys((each.target for each in group), 0)
    for each in first:
        weights[each.target] += each.shares.get(share, 0) if share else 1
    return weights
