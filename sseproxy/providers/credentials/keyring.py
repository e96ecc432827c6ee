"""The credentials of every provider in one configuration."""

from sseproxy.config import Config
from sseproxy.core.errors import worth_hiding
from sseproxy.providers.credentials.google import GoogleToken
from sseproxy.providers.credentials.kinds import ApiKey, Credentials
from sseproxy.providers.endpoints.endpoint import Endpoint


class Keyring:
    def __init__(self, config: Config) -> None:
        self._keys = config.secrets
        using_google = [name for name, provider in config.providers.items() if provider.google_auth]
        self._logins: dict[str, Credentials] = {}  # by provider
        if using_google:
            self._logins |= dict.fromkeys(using_google, GoogleToken(config.server.connect_timeout))

    def credentials(self, provider_name: str, key_name: str | None, endpoint: Endpoint) -> Credentials:
        if login := self._logins.get(provider_name):
            return login
        if key_name:
            return ApiKey(endpoint.provider.key_header or endpoint.key_header, self._keys[key_name])
        return Credentials()

    def secrets(self) -> tuple[str, ...]:
        """All that must be kept out of errors, headers and captures at this moment."""
        tokens = [secret for login in self._logins.values() for secret in login.secrets()]
        return worth_hiding([*self._keys.values(), *tokens])
