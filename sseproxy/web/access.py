"""Who may call: client keys, and without them the loopback rule."""

import hmac
from hashlib import sha256
from ipaddress import ip_address

from werkzeug import Request

from sseproxy.config import Config
from sseproxy.core.errors import CallerError
from sseproxy.core.patterns import matches

_KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key")
_FORWARDING = frozenset(
    f"HTTP_{name}"
    for name in ("FORWARDED", "VIA", "X_FORWARDED_FOR", "X_FORWARDED_HOST", "X_FORWARDED_PROTO", "X_REAL_IP")
) | {"HTTP_CF_CONNECTING_IP", "HTTP_TRUE_CLIENT_IP"}
ADD_A_KEY = 'add a client key ([keys.NAME] with key_env = "VARIABLE"), or set no_auth = true'


class Access:
    def __init__(self, config: Config, standalone: bool) -> None:
        self._config = config
        self._digests = {name: _digest(config.secrets[key.key_env]) for name, key in config.keys.items()}
        self._guarded = standalone and not config.keys

    def guard(self, request: Request) -> None:
        """With no keys, being on this machine is the permission. A web page that is open here does not have it."""
        if not self._guarded:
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
        """The caller's name under [keys]. A browser adds Basic credentials by itself, so they never spend."""
        self.guard(request)
        if not self._digests:
            return None
        offered = [request.args.get("key"), *map(request.headers.get, _KEY_HEADERS)]
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offered.append(credentials.strip())
        elif from_browser and credentials.isascii() and request.authorization:
            offered.append(request.authorization.password)
        digests = [_digest(each) for each in offered if each]
        names = [name for name, known in self._digests.items() for each in digests if hmac.compare_digest(known, each)]
        if not names:
            raise CallerError(
                401, "The API key is not valid." if digests else "An API key is needed.", code="invalid_api_key"
            )
        return names[0]

    def require_admin(self, request: Request) -> None:
        key = self.key_of(request, from_browser=True)
        if key and not self._config.keys[key].admin:
            raise CallerError(403, "This needs a key with admin = true.")

    def may_use(self, key: str | None, model: str) -> bool:
        allowed = self._config.keys[key].models if key else None
        return allowed is None or matches(model, allowed)


def is_loopback(host: str) -> bool:
    if host.lower() in ("127.0.0.1", "localhost"):
        return True
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()
