"""What all requests share under one configuration."""

from sseproxy.config import Config
from sseproxy.cooldowns import Cooldowns
from sseproxy.errors import worth_hiding
from sseproxy.routing import Router
from sseproxy.upstream import Upstream
from sseproxy.upstream.google import GoogleTokens


class Services:
    def __init__(self, config: Config, cooldowns: Cooldowns) -> None:
        server, providers = config.server, config.providers.values()
        self.config, self.cooldowns = config, cooldowns
        self.router = Router(config, cooldowns)
        self.upstream = Upstream(
            [provider.base_url for provider in providers],
            connect_timeout=server.connect_timeout,
            size=server.max_streams,
            ca_file=config.folder / server.ca_file if server.ca_file else None,
        )
        self.google = GoogleTokens(server.connect_timeout) if any(each.google_auth for each in providers) else None
        self.secrets = worth_hiding(config.secrets.values())
