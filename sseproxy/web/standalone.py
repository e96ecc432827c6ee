"""The gateway as a whole program: it guards access, keeps a ledger and logs by itself."""

import os

from sseproxy.config import Config
from sseproxy.core.errors import ConfigError
from sseproxy.exchange.backends import Backends
from sseproxy.web.access import Access
from sseproxy.web.gateway import Gateway


class Standalone(Gateway):
    _standalone = True

    def check(self) -> None:
        self._accounting.check()

    def start(self, worker: object) -> None:
        self._drain.worker = worker
        self._accounting.start()

    def reload(self, config: Config) -> None:
        """Open streams keep the old connections, and close them when they end."""
        old, self._setup = (self._setup[0], (Backends(config, self._cooldowns), Access(config, self._standalone)))
        self._accounting.reload(config)
        old.http.close()


def create_app(path: str | os.PathLike[str] | None = None) -> Gateway:
    """The WSGI app for a configuration file, by default the one that $SSEPROXY_CONFIG names."""
    if not (path := path or os.environ.get("SSEPROXY_CONFIG")):
        raise ConfigError("no configuration: pass the path of a TOML file, or set SSEPROXY_CONFIG to it")
    return Standalone(Config.from_file(path))
