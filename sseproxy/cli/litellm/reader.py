"""Reads LiteLLM's file. Every setting that is not carried over is reported, and no secret is repeated."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sseproxy.core.errors import ConfigError

# The report gives this advice for settings that are not carried over.
_CALLBACKS = "success_callback failure_callback callbacks service_callbacks alerting"
_SETTINGS_BY_ADVICE = {
    "not carried over; see the ledger, /metrics and on_complete, and server.otlp_endpoint for traces": _CALLBACKS,
    "has no counterpart; each key and target is tried once, and one that fails cools down": (
        "num_retries max_retries retry_after retry_policy allowed_fails allowed_fails_policy cooldown_time"
    ),
    "has no counterpart; conversations are spread by `weights`": "routing_strategy routing_strategy_args",
    "not needed; a hint that a model does not take is left out, and recorded": "drop_params modify_params",
    "not needed; the address has no version": "api_version",
    "not carried over; to share usage and limits between machines, set server.ledger to a redis:// address": (
        "redis_host redis_port redis_password redis_url redis_db"
    ),
    "its virtual keys, teams and models are not read; make keys with `sseproxy keys add`": (
        "database_url store_model_in_db"
    ),
    "has no counterpart; limits belong to client keys": (
        "max_budget budget_duration max_parallel_requests global_max_parallel_requests"
    ),
    "a default has no counterpart; the provider's `extra_body` would override what clients send": (
        "top_p seed stop presence_penalty frequency_penalty thinking"
    ),
    "has no counterpart; for a deployment with a name of its own, add its price under [prices]": "base_model",
    "HAS NO COUNTERPART, so requests are not checked; `on_request` can check them in Python": (
        "guardrails custom_auth enable_jwt_auth allowed_ips"
    ),
    "not copied; put them in the file that server.env_file names": "environment_variables",
    "not copied; name the file in GOOGLE_APPLICATION_CREDENTIALS": "vertex_credentials vertex_ai_credentials",
    "not copied; AWS's own variables and profiles give one login for all providers": (
        "aws_access_key_id aws_secret_access_key aws_session_token aws_role_name aws_session_name"
    ),
    "not copied; set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or use a managed identity": (
        "tenant_id client_id client_secret azure_ad_token"
    ),
}

ADVICE = {name: text for text, names in _SETTINGS_BY_ADVICE.items() for name in names.split()}
NAMES_ONLY = {*_CALLBACKS.split(), "environment_variables"}  # what they list may be shown

MAX_BYTES = 4 << 20
REFERENCE = "os.environ/"
SECRET_NAME = re.compile(r"(key|secret|token|password|authorization|credentials?)$", re.I)

_WORD = re.compile(r"[A-Za-z_]\w{0,60}", re.ASCII)


class ConfigReader:
    """Reads the file and its includes, and collects the notes for the user."""

    def __init__(self) -> None:
        self.sections: list[Section] = []
        self._file_variables: dict[Any, Any] = {}  # its `environment_variables`
        self._secret_variables: set[str] = set()  # those that the result names
        self._notes: defaultdict[str, list[str]] = defaultdict(list)  # the places that each text is about
        self._literal_secrets: dict[str, str] = {}  # the variable that each secret is to go into
        self._stems: Counter[str] = Counter()

    def read(self, path: Path) -> Section:
        """As in LiteLLM, an included file extends the lists and replaces all else. Each file is read once."""
        tables = _load(path)
        waiting, seen = deque(_includes(tables, path)), {path.resolve()}
        while waiting:
            name, folder = waiting.popleft()
            file = folder / name if os.path.lexists(folder / name) else path.parent / name
            if (real := Path(os.path.realpath(file))) in seen:
                continue
            seen.add(real)
            try:
                more = _load(file)
            except ConfigError as error:
                raise ConfigError(f"include: {name} {error}") from None
            waiting += _includes(more, file)
            for key, value in more.items():
                extends = isinstance(value, list) and isinstance(tables.get(key), list)
                if key in tables and not extends:
                    self.note(_safe_name(key), f"replaced by that of {name}, as in LiteLLM")
                tables[key] = tables[key] + value if extends else value
        if isinstance(variables := tables.get("environment_variables"), dict):
            self._file_variables = variables
        return Section(self, "", tables)

    def variable(self, name: str) -> str | None:
        """Returns a variable's value as LiteLLM sees it: the file's own comes before the environment's."""
        value = self._file_variables.get(name)
        if isinstance(value, str) and value.startswith(REFERENCE):
            value = os.environ.get(value.removeprefix(REFERENCE))
        if not isinstance(value, str | int | float):
            value = os.environ.get(name, "")
        return str(value).strip() or None

    def first_set(self, names: str) -> str | None:
        """Returns a reference to the first of these variables that has a value, or that the file takes from another."""
        found = (name for name in names.split() if self.variable(name) or self._file_variables.get(name))
        return next((REFERENCE + name for name in found), None)

    def is_on(self, name: str) -> bool:
        return (self.variable(name) or "").lower() == "true"

    def note(self, place: str, text: str) -> None:
        self._notes[text].append(place)

    def note_unset(self, names: str) -> None:
        for name in names.split():
            self.note(name, "not set here, so the defaults apply; if LiteLLM runs with one, set it and import again")

    def variable_for(self, secret: str, stem: str, place: str) -> str:
        """The variable that a secret names, or a new one for a secret that was typed in."""
        if secret.startswith(REFERENCE) and _WORD.fullmatch(name := secret.removeprefix(REFERENCE)):
            in_file = str(self._file_variables.get(name) or "")
            if in_file.startswith(REFERENCE) and _WORD.fullmatch(other := in_file.removeprefix(REFERENCE)):
                name, in_file = other, ""
            self._secret_variables.add(name)
            if not in_file or os.environ.get(name, in_file) == in_file:
                return name
            secret, place = in_file, f"environment_variables.{name}"  # that name holds another key here
        if secret not in self._literal_secrets:
            stem = re.sub("[^A-Z0-9]", "_", stem.upper())
            self._stems[stem] += 1
            self._literal_secrets[secret] = f"{stem}_{self._stems[stem]}"
        self.note(place, f"typed in, and not copied; put its value in the variable {self._literal_secrets[secret]}")
        return self._literal_secrets[secret]

    def report(self) -> Iterator[str]:
        for section in self.sections:
            section.note_unread()
        for text, places in self._notes.items():
            yield f"{', '.join(dict.fromkeys(places))}: {text}"

    def scrubbed(self, text: str) -> str:
        """Replaces keys, also inside addresses. A short key is left: it may be a model's name too."""
        named = {name for name in [*self._file_variables, *os.environ] if SECRET_NAME.search(str(name))}
        secrets = {self.variable(name) or "": str(name) for name in sorted(named | self._secret_variables, key=str)}
        for secret, variable in (secrets | self._literal_secrets).items():
            if len(secret) >= 16:
                text = text.replace(secret, variable)
        return text


class Section:
    """One mapping of the file. Reading a value takes it out."""

    def __init__(self, reader: ConfigReader, place: str, values: Any) -> None:
        self.reader, self.place = reader, place
        self.values: dict[Any, Any] = dict(values) if isinstance(values, dict) else {}
        if values is not None and not isinstance(values, dict):
            reader.note(place, "left out, since it is not a mapping")
        reader.sections.append(self)

    def at(self, key: Any) -> str:
        return f"{self.place}.{_safe_name(key)}".removeprefix(".")

    def note(self, key: str, text: str) -> None:
        self.reader.note(self.at(key), text)

    def take(self, key: str, kind: type | tuple[type, ...], described: str) -> Any:
        value = self.values.pop(key, None)
        if value is None or isinstance(value, kind):
            return value
        self.note(key, f"left out, since it is not {described}")
        return None

    def first_given(self, *keys: str) -> str | None:
        return next((key for key in keys if self.values.get(key)), None)

    def section(self, key: str) -> Section:
        return Section(self.reader, self.at(key), self.values.pop(key, None))

    def sections(self, key: str) -> list[Section]:
        items = self.take(key, list, "a list") or []
        return [Section(self.reader, f"{self.at(key)}[{index}]", item) for index, item in enumerate(items)]

    def secret(self, key: str) -> str | None:
        """Returns the value as it is written: a reference to a variable, or the secret itself."""
        value = self.take(key, (str, int, float), "text")
        return None if value is None else str(value).strip()

    def text(self, key: str) -> str | None:
        """Returns a value that is not secret. A variable is resolved now, since only secrets can name one."""
        value = self.secret(key)
        if value is None or not value.startswith(REFERENCE):
            return value
        name = value.removeprefix(REFERENCE)
        if (found := self.reader.variable(name)) is None:
            self.note(key, f"{_safe_name(name)} is not set; set it and import again, or fill the value in")
            return None
        self.note(key, f"the present value of {_safe_name(name)} is filled in")
        return found

    def number(self, key: str, most: float = 1e9) -> float | None:
        """YAML takes 1e-6 for text, and so a number may come as either."""
        if (text := self.text(key)) is None:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if 0 <= number <= most:
            return int(number) if number.is_integer() else number
        self.note(key, f"left out, since it is not a number from 0 to {most:.0f}")
        return None

    def note_unread(self) -> None:
        """Any value may be a secret, so only names are shown."""
        for key, value in self.values.items():
            if value in (None, [], {}) and _safe_name(key) == key:
                continue
            listed = value if isinstance(value, list | dict) else [value]
            names = f" ({', '.join(map(_safe_name, listed))})" if key in NAMES_ONLY else ""
            self.reader.note(self.at(key) + names, ADVICE.get(key, "has no counterpart"))
        self.values = {}


def _safe_name(value: Any) -> str:
    """Returns only the first word of a name, since a typo such as `api_key:sk-1` puts a secret into it."""
    found = _WORD.match(value) if isinstance(value, str) else None
    if not found:
        return "..."
    return found[0] if found[0] == value else f"{found[0]}..."


def _includes(tables: dict[Any, Any], file: Path) -> list[tuple[str, Path]]:
    """Takes out the names that a file includes. Each comes with the folder to look in first."""
    included = tables.pop("include", None) or []
    names = included if isinstance(included, list) else [included]
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ConfigError("include: must list the names of files")
    return [(name, file.parent) for name in names]


def _load(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}); check the path") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"is larger than {MAX_BYTES >> 20} MiB")
    try:
        tables = yaml.safe_load(data)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        problem = re.sub(r"(['\"]).{12,}\1|(?<=alias ).*|(?<=tag ).*", "...", error.problem or "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"is not valid YAML at line {line}: {problem}") from None
    except yaml.YAMLError:
        raise ConfigError("is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError):
        raise ConfigError("is not valid YAML: it has an impossible date or number, or is nested too deeply") from None
    if not isinstance(tables, dict):
        raise ConfigError("is not a LiteLLM configuration; that has a model_list")
    return tables
