"""Model groups, their aliases and their fallbacks, as the [models] table."""

from typing import Any

from sseproxy.cli.litellm.deployments import SHARES, Deployment, Deployments
from sseproxy.cli.litellm.source import Section
from sseproxy.core.jsontext import Json, present
from sseproxy.core.patterns import matches

Chains = dict[str, list[str]]  # the names to try after a name; "*" stands for any other


class Models:
    def __init__(self, deployments: Deployments, router: Section, library: Section) -> None:
        self._groups, self._providers, self._source = deployments.groups, deployments.providers, router.source
        # We take the first pattern that matches, and LiteLLM the most specific.
        self._patterns = sorted((name for name in self._groups if "*" in name), key=len, reverse=True)
        self._aliases = _aliases(library, "model_alias_map") | _aliases(router, "model_group_alias")
        self._fallbacks = self._chains("fallbacks", library) | self._chains("fallbacks", router)
        for section in (router, library):
            if names := section.take("default_fallbacks", list, "a list"):
                self._fallbacks.setdefault("*", self._known(names, section.at("default_fallbacks")))
        for name in deployments.whole if self._fallbacks.get("*") else ():
            self._source.note(f"{name}/*", "default fallbacks do not apply, since provider/MODEL has one target")
        overflow = "context_window_fallbacks"
        self._overflow = self._chains(overflow, library) | self._chains(overflow, router)

    def table(self) -> Json:
        aliases = self._known(list(self._aliases), "model_group_alias")
        chained = self._known([name for name in self._fallbacks | self._overflow if name != "*"], "fallbacks")
        names = dict.fromkeys([*self._groups, *aliases, *chained])
        return {name: self._entry(name) for name in [*(each for each in names if "*" not in each), *self._patterns]}

    def _entry(self, name: str) -> Any:
        weights = _weights(self._deployments(name))
        for target in self._after(name, self._fallbacks):
            weights.setdefault(target, 0)
        spread = sum(map(bool, weights.values())) > 1
        targets = list(weights) if spread else sorted(weights, key=lambda target: not weights[target])
        overflow = list(dict.fromkeys(self._after(name, self._overflow)))
        if not (spread or overflow):
            return targets
        return present(targets=targets, weights=list(weights.values()) if spread else None, overflow=overflow or None)

    def _after(self, name: str, chains: Chains) -> list[str]:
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
                self._source.note(place, "an entry that is not a model's name is left out")
            elif not self._deployments(name):
                self._source.note(place, f"{name!r} is left out, since it leads to no name under [models]")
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
