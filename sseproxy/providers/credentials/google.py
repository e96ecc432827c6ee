"""Access tokens for Google Cloud, from the operator's application default credentials."""

from functools import partial
from typing import Any

from sseproxy.providers.credentials.kinds import Body, ExpiringToken, Headers

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GoogleToken(ExpiringToken):
    description = "Google access token"

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._account: Any = None

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        signed = super().sign(url, headers, body, method)
        project = self._account.quota_project_id  # a person's login is refused without the project that pays
        return {"x-goog-user-project": project} | signed if project else signed

    def fetch(self) -> str:
        import google.auth
        from google.auth.transport.requests import Request

        self._account = self._account or google.auth.default(_SCOPES)[0]
        self._account.refresh(partial(Request(), timeout=self._timeout))
        token: str = self._account.token
        return token

    def is_fresh(self) -> bool:
        return bool(self._account.valid)
