"""A client key as a gateway knows it, whether from [keys] or from `sseproxy keys`."""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any, Literal

from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from sseproxy.config.schema import ClientKey
from sseproxy.config.tables import as_table, typed
from sseproxy.core.errors import ConfigError


class Change(Struct, frozen=True):
    at: datetime
    by: str


class Key(Struct, frozen=True):
    """It holds no secret, and no hash of one."""

    name: str
    settings: ClientKey
    created: datetime | None = None  # None for a key under [keys]
    revoked: datetime | None = None
    overlap_ends: datetime | None = None  # until then, a secret that was rotated out still works
    last_change: Change | None = None

    @property
    def state(self) -> Literal["active", "expired", "revoked"]:
        if self.revoked:
            return "revoked"
        return "expired" if self.settings.expires and self.settings.expires <= datetime.now(UTC) else "active"

    def described(self) -> dict[str, Any]:
        """Returns the key as `keys list --json` and /v1/key show it."""
        settings = {name: value for name, value in asdict(self.settings).items() if name != "key_env"}
        dates = {"created": self.created, "revoked": self.revoked}
        return dict(to_builtins({"name": self.name, "state": self.state, **dates, **settings}))


def key_entry(name: str, value: Any) -> ClientKey:
    where = f"keys.{name}"
    table: Mapping[str, Any] = as_table(value, where)
    if table.get("expires") is not None:
        try:
            table = {**table, "expires": moment(table["expires"])}
        except ValueError as error:
            raise ConfigError(f"{where}.expires: {error}") from None
    return typed(table, ClientKey, where)


def moment(value: date | str) -> datetime:
    """A day means its start, and a time with no zone is UTC."""
    try:
        parsed = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else value)
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, TypeError, OverflowError):
        raise ValueError("write a day such as 2030-01-31, or a time such as 2030-01-31T18:00:00+01:00") from None
