"""How a request to a provider is signed: with a fixed key, a token that expires, or an AWS signature."""

from __future__ import annotations

import re
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from hashlib import sha256
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from sseproxy.config import Config
from sseproxy.config.schema import Provider
from sseproxy.core.errors import ConfigError, ProviderError, needs_extra, worth_hiding
from sseproxy.providers.endpoints import ENDPOINTS, BedrockEndpoint, Endpoint

Headers = dict[str, str]
Body = bytes | Iterable[bytes]  # an upload comes in pieces, and can be read more than once

_FITS_A_HEADER = re.compile("[!-~]+")

_ENTRA_MARGIN_SECONDS = 120  # azure-identity renews its cached token only in the last five minutes

_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Keyring:
    """The credentials of every provider in one configuration. A missing extra raises a `ConfigError`."""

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
        """Returns every secret that must now be kept out of errors, headers and captures."""
        tokens = [secret for login in self._logins.values() for secret in login.secrets()]
        return worth_hiding([*self._configured, *tokens]) if tokens else self._configured

    def _login(self, name: str, provider: Provider, config: Config) -> Credentials | None:
        timeout = config.server.connect_timeout
        has_binary_stream = issubclass(ENDPOINTS[provider.format], BedrockEndpoint)
        if provider.aws_auth or has_binary_stream:  # botocore makes the signature, and reads the stream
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


class Credentials:
    """Signs a request. This base class adds nothing, for a provider that needs no key."""

    may_wait = False  # if so it signs on a second thread, and a slow renewal gets keep-alives like any other wait

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        """The headers to send with exactly these bytes."""
        return headers

    def refused(self, signed: Headers) -> bool:
        """The provider answered 401. Says whether signing again might help."""
        return False

    def secrets(self) -> tuple[str, ...]:
        """Returns the secrets that were fetched at run time, so that errors can be cleaned of them."""
        return ()


class ApiKey(Credentials):
    def __init__(self, header: str, key: str) -> None:
        self._header = {header.lower(): f"Bearer {key}" if header.lower() == "authorization" else key}

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        return headers | self._header


class ExpiringToken(Credentials, ABC):
    """Calls that need a new token at the same time share one renewal, and its failure."""

    description = "access token"
    may_wait = True

    def __init__(self) -> None:
        self._token: str | None = None
        self._recent: deque[str] = deque(maxlen=8)
        self._renewal: Future[str | Exception] | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def fetch(self) -> str: ...

    @abstractmethod
    def is_fresh(self) -> bool:
        """Whether the token that was last fetched will last for a while yet."""

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        token = self._token
        if not (token and self.is_fresh()):
            token = self._renewed(token)
        return headers | {"authorization": f"Bearer {token}"}

    def refused(self, signed: Headers) -> bool:
        if signed["authorization"] == f"Bearer {self._token}":
            self._token = None
        return True

    def secrets(self) -> tuple[str, ...]:
        return tuple(self._recent)

    def _renewed(self, stale: str | None) -> str:
        with self._lock:
            if self._token and self._token != stale:
                return self._token
            is_first = self._renewal is None
            renewal = self._renewal = self._renewal or Future()
        if is_first:
            fetched = self._try_fetch()
            self._renewal = None
            renewal.set_result(fetched)
        if isinstance(result := renewal.result(), Exception):
            raise ProviderError(502, f"No {self.description} could be had ({type(result).__name__}).")
        return result

    def _try_fetch(self) -> str | Exception:
        try:
            if not _FITS_A_HEADER.fullmatch(token := self.fetch()):
                return ValueError()
        except Exception as error:  # a malformed reply raises whatever the library's parsing runs into
            return error
        self._recent.append(token)
        self._token = token
        return token


class EntraToken(ExpiringToken):
    """An access token for Azure, from azure-identity's default chain."""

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
        return time.time() < self._expires_at - _ENTRA_MARGIN_SECONDS


class GoogleToken(ExpiringToken):
    """An access token for Google Cloud, from the operator's application default credentials."""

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

        self._account = self._account or google.auth.default(_GOOGLE_SCOPES)[0]
        self._account.refresh(partial(Request(), timeout=self._timeout))
        token: str = self._account.token
        return token

    def is_fresh(self) -> bool:
        return bool(self._account.valid)


class AwsSignature(Credentials):
    """Signs with SigV4, using the credentials that botocore's chain finds."""

    may_wait = True

    def __init__(self, provider: Provider) -> None:
        self._region, self._service, self._profile = provider.region, provider.aws_service, provider.aws_profile
        self._login: Any = None  # botocore renews it when it is temporary
        self._recent: deque[str] = deque(maxlen=8)
        self._searches = 0
        self._lock = threading.Lock()

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        # A proxy on the way may change other headers, which would spoil a signature that covered them.
        covered = {name: value for name, value in headers.items() if name.startswith(("content-type", "x-amz"))}
        if not isinstance(body, bytes):
            covered["x-amz-content-sha256"], body = _digest(body), b""
        request = AWSRequest(method, url, covered | {"host": urlsplit(url).netloc}, body)
        SigV4Auth(self._current(), self._service, self._region).add_auth(request)
        return headers | {name.lower(): value for name, value in request.headers.items()}

    def secrets(self) -> tuple[str, ...]:
        return tuple(self._recent)

    def _current(self) -> Any:
        try:
            login = self._login or self._find_login()
            current = login.get_frozen_credentials()
        except Exception as error:  # each source in the chain raises its own, and their texts may hold a secret
            raise ProviderError(502, f"No AWS credentials could be had ({type(error).__name__}).") from None
        known = self.secrets()
        self._recent.extend([each for each in (current.secret_key, current.token) if each and each not in known])
        return current

    def _find_login(self) -> Any:
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        searches = self._searches
        with self._lock:
            if not self._login and searches == self._searches:  # threads that waited do not repeat a failed search
                try:
                    session = Session(profile=self._profile)
                    session.set_config_variable("region", self._region)  # for the call that assumes a role
                    self._login = session.get_credentials()
                finally:
                    self._searches += 1
        if not self._login:
            raise NoCredentialsError
        return self._login


def require(module: str, extra: str, setting: str) -> None:
    """Raises if an extra is missing. It does not import the library, since these are slow to load."""
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        library = module.replace(".", "-")
        raise ConfigError(f"{setting}: {library} is not installed, so this {needs_extra(extra)}")


def _digest(pieces: Iterable[bytes]) -> str:
    digest = sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
