"""`model_list`: each deployment becomes a target, and those that share a login and address share a provider."""

from dataclasses import dataclass
from itertools import count

from sseproxy.cli.litellm.providers import provider_table
from sseproxy.cli.litellm.source import Section
from sseproxy.cli.litellm.vendors import vendor_of
from sseproxy.config.loading import provider_entry
from sseproxy.core.errors import ConfigError
from sseproxy.core.jsontext import Json, as_text

SHARES = ("weight", "rpm", "tpm")  # LiteLLM spreads by the first of these that is set

_PRICES = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cached": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}


@dataclass
class Deployment:
    target: str
    order: float
    shares: dict[str, float]


class Deployments:
    def __init__(self, root: Section) -> None:
        self.providers: dict[str, Json] = {}
        self.prices: dict[str, Json] = {}
        self.groups: dict[str, list[Deployment]] = {}  # by the name that clients ask for
        self.whole: list[str] = []  # providers that clients reach as provider/MODEL
        self._names: dict[str, str] = {}  # of providers, by their table's text
        self._credentials = dict(map(_credential, root.sections("credential_list")))
        entries = [(each.text("model_name") or "", each) for each in root.sections("model_list")]
        # A name that begins with a provider's goes straight to it, so no other provider may take such a prefix.
        self._prefixes = {name.partition("/")[0] for name, _ in entries if "*" in name and "/" in name}
        for name, entry in sorted(entries, key=lambda each: not each[0].endswith("/*")):
            params, facts = entry.section("litellm_params"), entry.section("model_info")
            try:
                self._add(name, entry, params, facts)
            except ConfigError as error:
                entry.source.note(f"{entry.place} ({name or 'no name'})", f"LEFT OUT: {error}")
                entry.values = params.values = facts.values = {}

    def _add(self, name: str, entry: Section, params: Section, facts: Section) -> None:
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
        self._add_price(target, params, facts)
        return None

    def _add_whole_provider(self, name: str, table: Json) -> None:
        if self.providers.get(name, table) != table:
            raise ConfigError(f"{name}/MODEL can reach only one provider")
        provider_entry(name, table)
        self.providers[name] = table
        self.whole.append(name)
        self._names.setdefault(as_text(table), name)

    def _provider(self, suggested: str, table: Json) -> str:
        if (text := as_text(table)) not in self._names:
            names = (suggested if number == 1 else f"{suggested}-{number}" for number in count(1))
            name = next(name for name in names if name not in self.providers and name not in self._prefixes)
            self._names[text], self.providers[name] = name, table
        return self._names[text]

    def _add_price(self, target: str, params: Section, facts: Section) -> None:
        found = {
            ours: round(per_token * 1e6, 9)
            for section in (facts, params)
            for ours, theirs in _PRICES.items()
            if (per_token := section.number(theirs, 1e6)) is not None
        }
        if found and not {"input", "output"} <= found.keys():
            params.source.note(params.place, "its price lacks input or output, for which 0 is filled in")
        price = {"input": 0, "output": 0} | found
        if found and self.prices.setdefault(target, price) != price:
            params.source.note(params.place, f"its price is left out, since {target} already has another")


def _credential(entry: Section) -> tuple[str | None, Json]:
    entry.values.pop("credential_info", None)  # a description
    return entry.text("credential_name"), entry.take("credential_values", dict, "a mapping") or {}


def _share(name: str, params: Section, entry: Section) -> float | None:
    section = params if name in params.values else entry
    if (value := section.number(name)) is not None and name != "weight":
        section.note(name, "no limit here; it only sets the share of a deployment that has no weight")
    return value
