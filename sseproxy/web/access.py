"""Who may call: client keys, and without them the loopback rule."""

from __future__ import annotations

import re
from contextlib import closing
from ipaddress import ip_address

from werkzeug import Request

from sseproxy.config import Config
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import CallerError, ConfigError, GatewayError, worth_hiding
from sseproxy.core.profile import matches
from sseproxy.storage.keys.directory import Directory

_KEY_HEADERS = ("HTTP_X_API_KEY", "HTTP_X_GOOG_API_KEY", "HTTP_API_KEY")
_GOOGLE_PREFIX = re.compile(r"^((?:[^/]+/)?)models/")
_FORWARDING = frozenset(
    f"HTTP_{name}"
    for name in ("FORWARDED", "VIA", "X_FORWARDED_FOR", "X_FORWARDED_HOST", "X_FORWARDED_PROTO", "X_REAL_IP")
) | {"HTTP_CF_CONNECTING_IP", "HTTP_TRUE_CLIENT_IP"}
ADD_A_KEY = 'add a client key (sseproxy keys add NAME, or [keys.NAME] with key_env = "VARIABLE"), or set no_auth = true'


class Access:
    def __init__(self, config: Config, standalone: bool, before: Access | None = None) -> None:
        self._config, self._standalone = config, standalone
        self.keys: Directory = Directory(config, before=before.keys if before else None)
        self.reload_failure: tuple[float, str] | None = None  # when and why this configuration stayed in force

    def guard(self, request: Request) -> None:
        """With no keys, being on this machine is the permission. A web page that is open here does not have it."""
        if not self._standalone or self.keys.needed:
            return
        environ = request.environ
        if "HTTP_ORIGIN" in environ and not self.allowed_origin(request):
            raise CallerError(
                403, "Web pages may not call this gateway. To allow one, list its origin in cors_origins."
            )
        host = environ.get("HTTP_HOST", "")
        host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        local = is_loopback(environ.get("REMOTE_ADDR") or "localhost") and is_loopback(host)
        if not self._config.server.no_auth and not (local and _FORWARDING.isdisjoint(environ)):
            raise CallerError(
                403, f"With no keys, only callers on this machine are answered. To let others in, {ADD_A_KEY}."
            )

    def allowed_origin(self, request: Request) -> str | None:
        origin, listed = request.environ.get("HTTP_ORIGIN"), self._config.server.cors_origins
        return origin if origin and (origin in listed or "*" in listed) else None

    def key_of(self, request: Request, *, from_browser: bool = False) -> str | None:
        """The name of the caller's key, or None if none is needed."""
        key = self.keys.find(offered := _offered(request, from_browser))  # first, since it may find the very first key
        if not self.keys.needed:
            self.guard(request)
            return None
        if key is None and self.keys.unread:
            raise GatewayError(503, "The gateway cannot read its stored keys. Its log has the cause.", retry_after=1)
        if key is None:
            raise _unauthorized("The API key is not valid." if offered else "An API key is needed.")
        if (state := key.state) == "expired":
            raise _unauthorized(f"The API key expired at {key.settings.expires:%Y-%m-%d %H:%M} UTC.")
        if state == "revoked":
            raise _unauthorized("The API key has been revoked.")
        return key.name

    def valid_keys(self, request: Request) -> tuple[str, ...]:
        """Only these are hidden. Hiding any word that a caller offers would let it blot out the name that is priced."""
        offered = _offered(request, from_browser=False)
        return worth_hiding(offered if len(offered) == 1 else [each for each in offered if self.keys.find([each])])

    def settings(self, name: str) -> ClientKey:
        if (key := self.keys.named(name)) is None:  # the store was replaced a moment ago
            raise _unauthorized("The API key is not valid.")
        return key.settings

    def require_admin(self, request: Request) -> None:
        key = self.key_of(request, from_browser=True)
        if key is not None and not self.settings(key).admin:
            raise CallerError(403, "This needs a key with admin = true.")

    def may_use(self, key: str | None, model: str) -> bool:
        """To Google, models/NAME is NAME. So `gemini/m*` must not match gemini/models/pro."""
        if key is None or (allowed := self.settings(key).models) is None:
            return True
        spelled_out = [each for each in allowed if _GOOGLE_PREFIX.match(each)]
        return matches(_GOOGLE_PREFIX.sub(r"\1", model), allowed) or matches(model, spelled_out)


def check_host(config: Config) -> None:
    """Refuses to listen for other machines if all of them would be turned away."""
    if is_loopback(config.server.host) or config.server.no_auth or config.keys:
        return
    with closing(Directory(config.as_program())) as keys:
        if not keys.needed:
            raise ConfigError(f"server.host: {config.server.host} is open to other machines; {ADD_A_KEY} (--no-auth)")


def is_loopback(host: str) -> bool:
    if host.lower() in ("127.0.0.1", "localhost"):
        return True
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _offered(request: Request, from_browser: bool) -> list[str]:
    """A browser adds Basic credentials by itself, so they never spend."""
    environ = request.environ
    offered = [request.args.get("key") if request.query_string else None, *map(environ.get, _KEY_HEADERS)]
    scheme, _, credentials = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() == "bearer":
        offered.append(credentials.strip())
    elif from_browser and credentials.isascii() and request.authorization:
        offered.append(request.authorization.password)
    return [each for each in offered if each]


def _unauthorized(message: str) -> CallerError:
    return CallerError(401, message, code="invalid_api_key")
