"""The credentials of every provider in one configuration."""

from sseproxy.config import Config
from sseproxy.config.schema import Provider
from sseproxy.core.errors import worth_hiding
from sseproxy.providers.credentials.aws import AwsSignature
from sseproxy.providers.credentials.azure import EntraToken
from sseproxy.providers.credentials.google import GoogleToken
from sseproxy.providers.credentials.kinds import ApiKey, Credentials, require
from sseproxy.providers.endpoints.endpoint import Endpoint


class Keyring:
    """Making one raises a `ConfigError` if a provider needs an extra that is not installed."""

    def __init__(self, config: Config) -> None:
        self._keys, self._configured = config.secrets, worth_hiding(config.secrets.values())
        self._google: GoogleToken | None = None  # there is one account, so its providers share a token
        logins = {name: self._login(name, each, config) for name, each in config.providers.items()}
        self._logins = {name: login for name, login in logins.items() if login}

    def credentials(self, provider_name: str, key_name: str | None, endpoint: Endpoint) -> Credentials:
        if login := self._logins.get(provider_name):
            return login
        if key_name:
            return ApiKey(endpoint.provider.key_header or endpoint.key_header, self._keys[key_name])
        return Credentials()

    def secrets(self) -> tuple[str, ...]:
        """All that must be kept out of errors, headers and captures at this moment."""
        tokens = [secret for login in self._logins.values() for secret in login.secrets()]
        return worth_hiding([*self._configured, *tokens]) if tokens else self._configured

    def _login(self, name: str, provider: Provider, config: Config) -> Credentials | None:
        timeout = config.server.connect_timeout
        if provider.aws_auth or provider.format == "converse":  # botocore also reads the binary stream
            require("botocore", "aws", f"providers.{name}")
        if provider.aws_auth:
            return AwsSignature(provider)
        if provider.azure_auth:
            require("azure.identity", "azure", f"providers.{name}.azure_auth")
            return EntraToken(provider.azure_scope, timeout)
        if provider.google_auth:
            require("google.auth", "vertex", f"providers.{name}.google_auth")
            self._google = self._google or GoogleToken(timeout)
            return self._google
        return None
