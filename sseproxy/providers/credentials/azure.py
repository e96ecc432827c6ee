"""Entra access tokens for Azure, from azure-identity's default chain."""

import time
from typing import Any

from sseproxy.providers.credentials.kinds import ExpiringToken

_MARGIN_SECONDS = 120  # inside the five minutes in which azure-identity stops serving a token from its own cache


class EntraToken(ExpiringToken):
    description = "Entra access token"

    def __init__(self, scope: str, timeout: float) -> None:
        super().__init__()
        self._scope, self._timeout = scope, timeout
        self._account: Any = None
        self._expires_at = 0

    def fetch(self) -> str:
        from azure.identity import DefaultAzureCredential

        if self.is_fresh() or not self._account:  # a refused token would come back from the old account's cache
            limits = {"connection_timeout": self._timeout, "read_timeout": self._timeout, "retry_total": 1}
            self._account = DefaultAzureCredential(**limits)
        token, self._expires_at = self._account.get_token(self._scope)
        return str(token)

    def is_fresh(self) -> bool:
        return time.time() < self._expires_at - _MARGIN_SECONDS
