"""Access tokens for Google Cloud, from the operator's application default credentials."""

import re
import threading
from functools import partial
from importlib.util import find_spec
from typing import Any

from sseproxy.errors import ApiError, ConfigError

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_TOKEN = re.compile("[!-~]+")  # it goes into a header


class GoogleTokens:
    def __init__(self, timeout: float) -> None:
        if not (find_spec("google") and find_spec("google.auth")):
            raise ConfigError("google_auth: google-auth is not installed; install sseproxy with its `vertex` extra")
        self._timeout = timeout
        self._credentials: Any = None
        self._lock = threading.Lock()

    def token(self, refused: str | None = None) -> str:
        """A valid token, and a new one if the present one is the one that was `refused`."""
        import google.auth
        from google.auth.transport.requests import Request

        with self._lock:
            try:
                self._credentials = self._credentials or google.auth.default(_SCOPES)[0]
                if not self._credentials.valid or self._credentials.token == refused:
                    self._credentials.refresh(partial(Request(), timeout=self._timeout))
                if not _TOKEN.fullmatch(token := self._credentials.token):
                    self._credentials = None
                    raise ValueError
            except Exception as error:  # a malformed reply raises whatever google-auth's parsing runs into
                raise ApiError(502, f"No Google access token could be had ({type(error).__name__}).") from None
            return str(token)
