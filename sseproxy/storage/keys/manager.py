"""Every change to a stored key or team. The commands, the admin API and the pages all come here."""

import logging
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from sseproxy.config import Config
from sseproxy.config.keys import Change, Key, key_entry
from sseproxy.config.loading import unmatched
from sseproxy.config.schema import ClientKey, Team
from sseproxy.config.tables import refuse_unknown, typed
from sseproxy.core.errors import CallerError, ConfigError
from sseproxy.storage.keys.store import (
    PREFIX,
    Contents,
    Edit,
    KeysMarker,
    OldSecret,
    StoredKey,
    digest_of,
    open_key_store,
)
from sseproxy.storage.location import Location

Settings = Mapping[str, Any]  # as in a [keys] or [teams] table. None removes one

KEY_SETTINGS = tuple(name for name in ClientKey.__struct_fields__ if name != "key_env")
LIMITS = Team.__struct_fields__
MAX_OVERLAP = 366 * 86400

_NAME = re.compile(r"\w[\w.@+-]{0,99}")

log = logging.getLogger("sseproxy")


class BadSetting(CallerError):
    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(400, f"{setting}: {problem}", param=setting)
        self.problem = problem


class KeyManager:
    """Its methods raise a `CallerError` and change nothing, or a `StoreError`. `actor` is who asks, for the log."""

    def __init__(self, config: Config, ledger: Location, actor: str) -> None:
        self._config, self._ledger, self._actor = config, ledger, actor

    def keys(self) -> dict[str, Key]:
        stored = {name: each.as_key(name) for name, each in self._read().keys.items()}
        configured = {name: Key(name, settings) for name, settings in self._config.keys.items()}
        return dict(sorted((stored | configured).items()))

    def key(self, name: str) -> Key:
        if key := self.keys().get(name):
            return key
        raise _missing("key", name)

    def add_key(self, name: str, settings: Settings) -> tuple[Key, str]:
        """Returns the key and its secret."""
        _check_name("key", name)
        secret = _new_secret()
        new = StoredKey(digest=digest_of(secret), settings=_changed(ClientKey(key_env=""), settings), created=_now())

        def add(old: StoredKey | None) -> StoredKey:
            if old and not old.revoked:
                raise CallerError(409, f"The key {name} exists. Change it, rotate it, or revoke it first.")
            return new

        return self._edit_key(name, add, f"added the key {name}", settings), secret

    def change_key(self, name: str, settings: Settings) -> Key:
        """Settings that are not given stay."""

        def change(old: StoredKey | None) -> StoredKey:
            key = _unrevoked(name, old)
            return replace(key, settings=_changed(key.settings, settings))

        return self._edit_key(name, change, f"changed the key {name}", settings)

    def rotate_key(self, name: str, overlap: Any = 0) -> tuple[Key, str]:
        """Returns the key and its new secret. No earlier secret works for more than `overlap` seconds from now."""
        if type(overlap) not in (int, float) or not 0 <= overlap <= MAX_OVERLAP:
            raise BadSetting("overlap", f"expected a number of seconds from 0 to {MAX_OVERLAP}")
        secret = _new_secret()

        def rotate(old: StoredKey | None) -> StoredKey:
            key, now = _unrevoked(name, old), datetime.now(UTC)
            until = now + timedelta(seconds=overlap)
            earlier = [replace(each, until=min(each.until, until)) for each in key.old_secrets if each.until > now]
            return replace(key, digest=digest_of(secret), old_secrets=(*earlier, OldSecret(key.digest, until)))

        return self._edit_key(name, rotate, f"rotated the key {name}", {"overlap": overlap}), secret

    def revoke_key(self, name: str) -> Key:
        def revoke(old: StoredKey | None) -> StoredKey:
            if old is None:
                raise _missing("key", name)
            return replace(old, revoked=old.revoked or _now())

        return self._edit_key(name, revoke, f"revoked the key {name}", {})

    def warnings(self, key: Key) -> Iterator[str]:
        """Neither is refused: the model may be about to be added, and a past day is a way to pause a key."""
        yield from unmatched(key.settings.models, self._config)
        if key.state == "expired":
            yield "its expiry is in the past, so the key does not work."

    def teams(self) -> dict[str, Team]:
        return dict(sorted((self._read().teams | self._config.teams).items()))

    def team(self, name: str) -> Team:
        if team := self.teams().get(name):
            return team
        raise _missing("team", name)

    def set_team(self, name: str, limits: Settings, *, keep_others: bool = False) -> Team:
        """Adds the team if it is new."""
        _check_name("team", name)
        _check_not_configured("teams", name, self._config.teams)

        def put(contents: Contents) -> None:
            kept = contents.teams.get(name) if keep_others else None
            with _as_bad_setting("teams."):
                contents.teams[name] = typed({**asdict(kept or Team()), **limits}, Team, "teams")

        return self._update(put, f"set the team {name}", limits).teams[name]

    def delete_team(self, name: str) -> None:
        _check_not_configured("teams", name, self._config.teams)

        def delete(contents: Contents) -> None:
            if not contents.teams.pop(name, None):
                raise _missing("team", name)
            keys = {each: key.settings for each, key in contents.keys.items() if not key.revoked} | self._config.keys
            if members := sorted(each for each, settings in keys.items() if settings.team == name):
                some = ", ".join(members[:5])
                raise CallerError(409, f"The team {name} still has keys, such as {some}. Move or revoke them first.")

        self._update(delete, f"deleted the team {name}", {})

    def _edit_key(self, name: str, change: Callable[[StoredKey | None], StoredKey], deed: str, given: Settings) -> Key:
        _check_not_configured("keys", name, self._config.keys)

        def edit(contents: Contents) -> None:
            key = change(contents.keys.get(name))
            team = given.get("team")
            if team is not None and team not in contents.teams and team not in self._config.teams:
                raise BadSetting("team", f"there is no team named {team[:100]!r}; add it first")
            contents.keys[name] = replace(key, last_change=Change(_now(), self._actor))

        return self._update(edit, deed, given).keys[name].as_key(name)

    def _read(self) -> Contents:
        if self._ledger is None:
            return Contents({}, {})
        with closing(open_key_store(self._ledger)) as store:
            return store.read()

    def _update(self, edit: Edit, deed: str, given: Settings) -> Contents:
        if self._ledger is None:
            raise CallerError(409, "Keys and teams are stored beside the ledger, and server.ledger is false or unset.")
        with closing(open_key_store(self._ledger)) as store:
            contents = store.update(edit)
        if contents.keys:
            KeysMarker(self._ledger, self._config.folder).set()
        log.warning("%s %s%s", self._actor, deed, f": {as_words(given)}" if given else "")
        return contents


def settings_from_text(texts: Mapping[str, str]) -> dict[str, Any]:
    """Reads flags or a form's fields. An empty text removes its setting."""
    settings: dict[str, Any] = {name: text.strip() or None for name, text in texts.items()}
    for name in settings.keys() & {*LIMITS, "overlap"}:
        for kind in int, float:
            with suppress(ValueError):  # what is no number is refused later, by the setting's own rule
                settings[name] = kind(texts[name])
                break
    if settings.get("models"):
        settings["models"] = [pattern.strip() for pattern in texts["models"].split(",") if pattern.strip()]
        if not settings["models"]:
            raise BadSetting("models", "name a model")
    return settings


def as_words(settings: Settings) -> str:
    """As JSON, a value cannot begin a new line of the log."""
    return " ".join(f"{name}={msgspec.json.encode(value).decode()}" for name, value in settings.items())


def _changed(old: ClientKey, settings: Settings) -> ClientKey:
    """The rules are those of a [keys] table."""
    with _as_bad_setting("keys.."):  # the entry's name, between the dots, is empty
        refuse_unknown(settings, KEY_SETTINGS)
        return key_entry("", {**asdict(old), **settings})


@contextmanager
def _as_bad_setting(prefix: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        setting, _, problem = str(error).removeprefix(prefix).partition(": ")
        raise BadSetting(setting, problem) from None


def _check_name(kind: str, name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        rule = "up to 100 letters, digits and . @ + _ -, and begin with no sign"
        raise CallerError(400, f"Name a {kind} with {rule}.", param="name")


def _check_not_configured(table: str, name: str, configured: Mapping[str, object]) -> None:
    if name in configured:
        raise CallerError(409, f"{table}.{name} is set in the configuration. Change it there, and reload.")


def _unrevoked(name: str, key: StoredKey | None) -> StoredKey:
    if key is None:
        raise _missing("key", name)
    if key.revoked:
        raise CallerError(409, f"The key {name} is revoked. Add a new one of that name.")
    return key


def _missing(kind: str, name: str) -> CallerError:
    return CallerError(404, f"There is no {kind} named {name[:100]!r}.")


def _new_secret() -> str:
    return PREFIX + secrets.token_hex(32)


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
