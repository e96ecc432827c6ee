"""The providers' side of one configuration, which all requests share."""

from sseproxy.config import Config
from sseproxy.engine.hints import Lessons
from sseproxy.providers.credentials import Keyring
from sseproxy.routing.cooldowns import Cooldowns
from sseproxy.routing.router import Router
from sseproxy.upstream.client import HttpClient


class Backends:
    def __init__(self, config: Config, cooldowns: Cooldowns) -> None:
        server = config.server
        self.config, self.cooldowns = config, cooldowns
        self.router = Router(config, cooldowns)
        self.lessons = Lessons()
        self.keyring = Keyring(config)
        self.http = HttpClient(
            [provider.base_url for provider in config.providers.values()],
            connect_timeout=server.connect_timeout,
            size=server.max_streams,
            ca_file=config.folder / server.ca_file if server.ca_file else None,
        )
