"""The gateway as a whole program: it guards access, keeps a ledger and logs by itself."""

import logging
import os
import time

from sseproxy.config import Config
from sseproxy.core.errors import ConfigError
from sseproxy.engine.backends import Backends
from sseproxy.monitoring.log import take_over
from sseproxy.monitoring.traces import Tracer
from sseproxy.web.access import Access
from sseproxy.web.gateway import Gateway

log = logging.getLogger("sseproxy")


class Standalone(Gateway):
    _standalone = True
    _serving = False  # a master only hands its state on to the workers that it forks

    def __init__(self, config: Config) -> None:
        super().__init__(config.as_program())

    def check(self) -> None:
        self._accounting.check()
        self._stored.check()

    def say_what_is_kept(self) -> None:
        if notice := self._stored.notice():
            log.warning(notice)

    def start(self, worker: object) -> None:
        self._drain.worker, self._serving = worker, True
        self._accounting.start()
        self._setup[1].keys.start()
        self._publish()

    def reload(self, config: Config) -> None:
        """Open streams keep the old connections, and close them when they end."""
        config = config.as_program()
        backends, access = self._setup
        reloaded = Access(config, self._standalone, before=access)
        self._setup, self._tracer = (Backends(config, self._cooldowns), reloaded), Tracer(config)
        self._accounting.reload(config)
        self._stored.reload(config)
        backends.http.close()
        take_over(config.server.log_format)
        if backends.config.keys and not (config.keys or config.server.no_auth or self._serving):
            log.warning("[keys] is now empty, but a key is still needed; only no_auth = true lifts that")
        self._publish()

    def reload_failed(self, error: ConfigError) -> None:
        self._setup[1].reload_failure = time.time(), str(error)
        self._publish()

    def _publish(self) -> None:
        if self._serving:
            self._accounting.metrics.reloaded(self._setup[1].reload_failure is None)


def create_app(path: str | os.PathLike[str] | None = None) -> Gateway:
    """The WSGI app for a configuration file, by default the one that $SSEPROXY_CONFIG names."""
    if not (path := path or os.environ.get("SSEPROXY_CONFIG")):
        raise ConfigError("no configuration: pass the path of a TOML file, or set SSEPROXY_CONFIG to it")
    app = Standalone(Config.from_file(path))
    app.say_what_is_kept()
    return app
