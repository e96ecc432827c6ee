"""Whose request this is, and who may use which route."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from datetime import date
from enum import Enum, auto
from ipaddress import ip_address

import msgspec
from msgspec.structs import replace
from werkzeug import Request

from sseproxy.config import Config
from sseproxy.config.keys import Key, moment
from sseproxy.config.schema import ClientKey
from sseproxy.core.errors import ApiError, CallerError, ConfigError, GatewayError, worth_hiding
from sseproxy.engine.attribution import as_id
from sseproxy.engine.call import Owner
from sseproxy.storage.keys.directory import Directory
from sseproxy.web.hooks import aborts_as_refusals

MAX_NAME = 190  # characters of a user's name; the ledger keeps 200 of an owner's
ADD_A_KEY = 'add a client key (sseproxy keys add NAME, or [keys.NAME] with key_env = "VARIABLE"), or set no_auth = true'

# These are keys of the WSGI environment. No header can set them, since a header's key begins with HTTP_.
GIVEN_OWNER = "sseproxy.owner"  # of a call from the program itself
BLUEPRINT = "sseproxy.blueprint"  # the kinds of route that the Flask blueprint which took the request serves

_KEY_HEADERS = ("HTTP_X_API_KEY", "HTTP_X_GOOG_API_KEY", "HTTP_API_KEY")
_FORWARDING = frozenset(
    f"HTTP_{name}"
    for name in ("FORWARDED", "VIA", "X_FORWARDED_FOR", "X_FORWARDED_HOST", "X_FORWARDED_PROTO", "X_REAL_IP")
) | {"HTTP_CF_CONNECTING_IP", "HTTP_TRUE_CLIENT_IP"}

_NOBODY = Owner()
_ONLY_OWNER = Owner(is_alone=True, settings=ClientKey(key_env="", admin=True))
_ONLY_OWNER_IN_A_VIEW = Owner(is_alone=True)
_ANONYMOUS = Owner(is_anonymous=True)
_PROGRAM = Owner(name="(program)")  # with a name, it shares nothing that is stored with callers who have no key

log = logging.getLogger("sseproxy")


class Who(Enum):
    """Who may use a route."""

    ANYONE = auto()
    OWNER = auto()
    ADMIN = auto()


class User:
    """One of the program's own users, as the owner of a request. It takes the settings of `[keys]`."""

    def __init__(
        self,
        name: str | int,
        *,
        models: Iterable[str] | None = None,
        requests_per_minute: int | None = None,
        tokens_per_day: int | None = None,
        usd_per_day: float | None = None,
        usd_per_month: float | None = None,
        expires: date | str | None = None,
        admin: bool = False,
        team: str | None = None,
    ) -> None:
        self.name = str(name)
        if name is None or as_id(self.name[:MAX_NAME]) != self.name:  # trimming it could make two users one
            raise ValueError(f"a user's name must be 1 to {MAX_NAME} printable characters, with no space at its ends")
        settings = {
            "key_env": "",
            "models": models if models is None or isinstance(models, str) else tuple(models),
            "requests_per_minute": requests_per_minute,
            "tokens_per_day": tokens_per_day,
            "usd_per_day": usd_per_day,
            "usd_per_month": usd_per_month,
            "expires": expires and moment(expires),
            "admin": admin,
            "team": team,
        }
        self._key = Key(f"user:{self.name}", msgspec.convert(settings, ClientKey))

    def __repr__(self) -> str:
        return f"User({self.name!r})"

    def _as_owner(self) -> Owner:
        return Owner(name=self._key.name, settings=self._key.settings, user=self.name)


Identify = Callable[[Request], User | None]
GivenOwner = User | Request | None  # a user, whoever sent that request, or the program itself


def checked_user(user: object) -> User | None:
    if user is None or isinstance(user, User):
        return user
    raise TypeError(f"user must be a sseproxy.User or None, not {type(user).__name__}")


class Access:
    def __init__(self, config: Config, identify: Identify | None, before: Access | None = None) -> None:
        self._server, self._identify = config.server, identify
        self.keys: Directory = Directory(config, before=before.keys if before else None)

    def check(self, request: Request, who: Who, *, in_view: bool) -> tuple[Owner, ApiError | None]:
        """The request's owner as far as it is known, and why it may not use such a route."""
        owner = _NOBODY
        if who not in request.environ.get(BLUEPRINT, (who,)):
            return owner, CallerError(404, f"There is no route {request.method} {request.path[:200]}.")
        if who is Who.ANYONE:
            return owner, None
        given: GivenOwner = request.environ.get(GIVEN_OWNER, request)
        try:
            if given is None:
                owner = _PROGRAM
            elif isinstance(given, User):
                owner = given._as_owner()
                _check_state(given._key, "This user's access")
            elif user := self._user(given):
                owner = user._as_owner()
                self._check_origin_of_user(given)
                _check_state(user._key, "This user's access")
            elif key := self._key(given, from_browser=who is Who.ADMIN):
                owner = Owner(name=key.name, settings=key.settings)
                _check_state(key, "The API key")
            else:
                owner = self._keyless_owner(given, in_view)
            if who is Who.ADMIN and not owner.settings.admin:
                raise _no_admin(owner)
            if who is Who.OWNER and (team := owner.settings.team) is not None:  # an admin can still add its own team
                owner = replace(owner, team_limits=self.keys.limits_of_team(team))
        except ApiError as refusal:
            return owner, refusal.with_traceback(None)
        return owner, None

    def allowed_origin(self, request: Request) -> str | None:
        origin, listed = request.environ.get("HTTP_ORIGIN"), self._server.cors_origins
        return origin if origin and (origin in listed or "*" in listed) else None

    def allows_cookies_from(self, origin: str) -> bool:
        """`*` does not count, since it would let every site act as whoever is signed in."""
        return bool(self._identify) and origin in self._server.cors_origins

    def valid_keys(self, request: Request) -> tuple[str, ...]:
        """Only these are hidden. Hiding any word that a caller offers would let it blot out the name that is priced."""
        return worth_hiding(each for each in _offered(request, from_browser=False) if self.keys.find([each]))

    def _user(self, request: Request) -> User | None:
        if not self._identify:
            return None
        try:
            with aborts_as_refusals():
                user = self._identify(request)
            if not (user is None or isinstance(user, User)):
                raise TypeError(f"identify must return a sseproxy.User or None, not {type(user).__name__}")
        except ApiError:
            raise
        except Exception:
            log.exception("identify failed")
            raise GatewayError(500, "The gateway failed. Its log has the cause.") from None
        return user

    def _key(self, request: Request, from_browser: bool) -> Key | None:
        """None if the gateway needs no key."""
        offered = _offered(request, from_browser)
        if key := self.keys.find(offered):  # first, since it may find the very first key
            return key
        if not self.keys.needed:
            if self._identify:
                raise _unauthorized("Sign in first.")
            return None
        if self.keys.unread:
            raise GatewayError(503, "The gateway cannot read its stored keys. Its log has the cause.", retry_after=1)
        raise _unauthorized("The API key is not valid." if offered else "An API key is needed.")

    def _keyless_owner(self, request: Request, in_view: bool) -> Owner:
        """A program's own view has let its caller in. A blueprint may have been registered with no guard at all."""
        if not in_view or BLUEPRINT in request.environ:
            self._check_is_local(request)
        if in_view:
            return _ONLY_OWNER_IN_A_VIEW if self._server.no_auth else _ANONYMOUS
        return _ONLY_OWNER

    def _check_is_local(self, request: Request) -> None:
        environ = request.environ
        host_is_local = is_loopback(_host_name(environ.get("HTTP_HOST", "")))
        # Any site can point its own name at this machine, so only a page at a loopback name counts as our own.
        is_own_page = host_is_local and is_same_origin(request)
        if "HTTP_ORIGIN" in environ and not (is_own_page or self.allowed_origin(request)):
            raise _foreign_page()
        is_local = host_is_local and is_loopback(environ.get("REMOTE_ADDR") or "localhost")
        if not (self._server.no_auth or (is_local and _FORWARDING.isdisjoint(environ))):
            ways_in = f"give the Gateway an `identify` function, {ADD_A_KEY}"
            message = f"With no keys, only callers on this machine are answered. To let others in, {ways_in}."
            raise CallerError(403, message)

    def _check_origin_of_user(self, request: Request) -> None:
        """`identify` may have read a cookie, which a browser also sends for another site's page."""
        origin = request.environ.get("HTTP_ORIGIN")
        if origin is not None and not (is_same_origin(request) or self.allows_cookies_from(origin)):
            raise _foreign_page()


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


def _host_name(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def is_same_origin(request: Request) -> bool:
    """A proxy may have changed `Host`, but only the browser sets `Sec-Fetch-Site`."""
    environ = request.environ
    if site := environ.get("HTTP_SEC_FETCH_SITE"):
        return bool(site == "same-origin")
    _, _, host = environ.get("HTTP_ORIGIN", "").partition("://")
    return bool(host) and host.lower() == environ.get("HTTP_HOST", "").lower()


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


def _check_state(key: Key, subject: str) -> None:
    if (state := key.state) == "expired":
        raise _unauthorized(f"{subject} expired at {key.settings.expires:%Y-%m-%d %H:%M} UTC.")
    if state == "revoked":
        raise _unauthorized(f"{subject} has been revoked.")


def _no_admin(owner: Owner) -> CallerError:
    if owner.user:
        return CallerError(403, "This needs a user with admin=True.")
    if owner.name:
        return CallerError(403, "This needs a key with admin = true.")
    return CallerError(403, "This needs an admin: a User from `identify` with admin=True, or a key with admin = true.")


def _foreign_page() -> CallerError:
    return CallerError(403, "Web pages may not call this gateway. To allow one, list its origin in cors_origins.")


def _unauthorized(message: str) -> CallerError:
    return CallerError(401, message, code="invalid_api_key")
