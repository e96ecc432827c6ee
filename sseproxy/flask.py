"""The Flask extension."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from msgspec.structs import replace
from werkzeug import Request, Response
from werkzeug.routing import BuildError

from sseproxy.cli.main import main
from sseproxy.cli.options import APP_CONFIG
from sseproxy.config import Config
from sseproxy.config.schema import DEFAULT_LEDGER
from sseproxy.core.errors import ConfigError
from sseproxy.core.record import Record
from sseproxy.storage.responses.store import DEFAULT_FILE
from sseproxy.web import direct
from sseproxy.web.access import BLUEPRINT, GivenOwner, Identify, User, Who, checked_user
from sseproxy.web.answers import OnAnswer
from sseproxy.web.gateway import Gateway
from sseproxy.web.hooks import OnRequest
from sseproxy.web.routes import ROUTES

try:
    from flask import Blueprint, Flask, current_app, has_app_context, has_request_context, request, url_for
except ModuleNotFoundError:
    raise ModuleNotFoundError("sseproxy.flask needs a further package; run pip install flask") from None

if TYPE_CHECKING:
    import httpx2

__all__ = ["SSEProxy"]

_Hook = TypeVar("_Hook", bound=Callable[..., Any])
_Identify = TypeVar("_Identify", bound=Identify)
_OnRequest = TypeVar("_OnRequest", bound=OnRequest)
_OnAnswer = TypeVar("_OnAnswer", bound=OnAnswer)
_OnComplete = TypeVar("_OnComplete", bound=Callable[[Record], object])

_METHODS = {"OPTIONS", *(method for rule in ROUTES.iter_rules() for method in rule.methods or ())}


class SSEProxy:
    """Gives each app a `Gateway`, from `app.config["SSEPROXY"]`: a file's path, the tables, or a `Config`."""

    def __init__(self, app: Flask | None = None) -> None:
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._configs: weakref.WeakKeyDictionary[Flask, Config] = weakref.WeakKeyDictionary()
        self.api = self._blueprint("sseproxy", (Who.OWNER, Who.ANYONE), ["/<path:rest>"])
        self.admin = self._blueprint("sseproxy_admin", (Who.ADMIN,), _admin_rules())
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if "sseproxy" in app.extensions:
            raise RuntimeError("this app has an SSEProxy already; import and use that one")
        config = _with_stores(_config_of(app), Path(app.instance_path))
        app.extensions["sseproxy"] = self._new_gateway(app, config)
        app.cli.add_command(_commands(config))
        self._configs[app] = config

    def identify(self, function: _Identify) -> _Identify:
        """Registers the function that says whose request it is."""
        return self._register("identify", function)

    def on_request(self, function: _OnRequest) -> _OnRequest:
        """Registers the function that may change or refuse a request."""
        return self._register("on_request", function)

    def on_answer(self, function: _OnAnswer) -> _OnAnswer:
        """Registers the function that gets each whole answer."""
        return self._register("on_answer", function)

    def on_complete(self, function: _OnComplete) -> _OnComplete:
        """Registers the function that gets each request's record."""
        return self._register("on_complete", function)

    @property
    def gateway(self) -> Gateway:
        """The current app's gateway."""
        if _current_app() not in self._configs:
            raise RuntimeError("the current app is not registered with this SSEProxy; call init_app(app) first")
        gateway: Gateway = current_app.extensions["sseproxy"]
        return gateway

    def call(
        self,
        body: Mapping[str, Any],
        *,
        format: str = "openai",
        user: User | None = None,
        key: str | None = None,
        wait: bool = True,
    ) -> direct.Result:
        """As `Gateway.call`. In a view, it is for the user that `identify` gives, and refused if there is none."""
        view = _current_request() if has_request_context() else None
        respond = self.gateway._respond
        mount = self._api_prefix() if view and not wait else ""  # for the address in a 202
        return direct.call(respond, self._owner(user), body, format=format, key=key, wait=wait, view=view, mount=mount)

    def transport(self, user: User | None = None) -> "httpx2.BaseTransport":
        """As `Gateway.transport`, for the same owner as `call`. One that is made in a view is for that view alone."""
        from sseproxy.web.transport import Transport

        return Transport(self.gateway._respond, self._owner(user))

    def _api_prefix(self) -> str:
        try:
            return url_for(f"{self.api.name}.view", rest="v1").removesuffix("/v1")
        except BuildError:  # the blueprint is not registered, or its prefix has a variable
            return ""

    def _owner(self, user: User | None) -> GivenOwner:
        if user is None and "identify" in self._hooks and has_request_context():
            return _current_request()
        return checked_user(user)

    def _register(self, name: str, function: _Hook) -> _Hook:
        """A gateway takes its hooks when it is made, so an app that came first gets a new one."""
        self._hooks[name] = function
        for app, config in self._configs.items():
            before = app.extensions["sseproxy"]
            app.extensions["sseproxy"] = self._new_gateway(app, config)
            before.close()
        return function

    def _new_gateway(self, app: Flask, config: Config) -> Gateway:
        hooks: dict[str, Any] = {}
        for name, hook in self._hooks.items():
            in_context = _in_callers_context if name in ("identify", "on_request") else _in_new_context
            hooks[name] = partial(in_context, app, hook)
        return Gateway(config, **hooks)

    def _blueprint(self, name: str, serves: tuple[Who, ...], rules: list[str]) -> Blueprint:
        def view(root: str = "", rest: str = "", **in_prefix: object) -> Response:
            request.environ[BLUEPRINT] = serves
            return self.gateway.handle(_current_request(), "/".join(filter(None, (root, rest))))

        blueprint = Blueprint(name, __name__)
        for rule in rules:
            blueprint.add_url_rule(rule, "view", view, methods=_METHODS)
        return blueprint


def _admin_rules() -> list[str]:
    """They name each first segment, so that they win over the API's one rule under the same prefix."""
    roots = {rule.rule.split("/")[1] for rule in ROUTES.iter_rules() if rule.endpoint.who is Who.ADMIN}
    root = f"/<any({', '.join(map(repr, sorted(roots - {''})))}):root>"
    return ["/", root, f"{root}/<path:rest>"]


def _config_of(app: Flask) -> Config:
    given = app.config.get("SSEPROXY")
    if isinstance(given, str | os.PathLike):
        return Config.from_file(Path(app.config.root_path, given))
    if isinstance(given, Mapping):
        return Config.from_dict(given)
    if isinstance(given, Config):
        return given
    raise ConfigError('set app.config["SSEPROXY"] to the path of a TOML file, or to its tables as a dict')


def _with_stores(config: Config, folder: Path) -> Config:
    """The stores are on by default, since an app's workers must share each user's spend and answers."""
    server = config.server.as_program()
    if server.ledger is True:
        folder.mkdir(parents=True, exist_ok=True)
        server = replace(server, ledger=str(folder / DEFAULT_LEDGER))
    elif server.stored_responses is True and not server.ledger:
        folder.mkdir(parents=True, exist_ok=True)
        server = replace(server, stored_responses=str(folder / DEFAULT_FILE))
    return dataclasses.replace(config, server=server)


def _commands(config: Config) -> click.Group:
    """`serve` is left out, since it would run without the app's login and hooks."""

    class Commands(click.Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return [name for name in main.list_commands(ctx) if name != "serve"]

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
            ctx.meta[APP_CONFIG] = config
            return main.get_command(ctx, cmd_name) if cmd_name in self.list_commands(ctx) else None

    return Commands("sseproxy", help="The LLM gateway's commands, on this app's configuration.")


def _in_callers_context(app: Flask, hook: Callable[[Any], Any], argument: object) -> Any:
    """In a view, such a hook sees that view's `g`."""
    return hook(argument) if has_app_context() and _current_app() is app else _in_new_context(app, hook, argument)


def _in_new_context(app: Flask, hook: Callable[[Any], Any], argument: object) -> Any:
    """With a context of its own, a hook has its own database session, whether or not the view has returned."""
    with app.app_context():
        return hook(argument)


def _current_app() -> Flask:
    return current_app._get_current_object()  # type: ignore[attr-defined,no-any-return]


def _current_request() -> Request:
    return request._get_current_object()  # type: ignore[attr-defined,no-any-return]
