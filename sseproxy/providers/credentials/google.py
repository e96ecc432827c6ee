"""Access tokens for Google Cloud, from the operator's application default credentials."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from sseproxy.core.errors import ConfigError
from sseproxy.providers.credentials.kinds import ExpiringToken

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GoogleToken(ExpiringToken):
    description = "Google access token"

    def __init__(self, timeout: float) -> None:
        if not (find_spec("google") and find_spec("google.auth")):
            raise ConfigError("google_auth: google-auth is not installed; install sseproxy with its `vertex` extra")
        super().__init__()
        self._timeout = timeout
        self._account: Any = None

    def fetch(self) -> str:
        import google.auth
        from google.auth.transport.requests import Request

        self._account = self._account or google.auth.default(_SCOPES)[0]
        self._account.refresh(partial(Request(), timeout=self._timeout))
        token: str = self._account.token
        return token

    def is_fresh(self) -> bool:
        return bool(self._account.valid)
