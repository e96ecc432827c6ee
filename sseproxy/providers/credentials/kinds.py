"""No credentials, a fixed key, and a token that expires."""

import re
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from importlib.util import find_spec

from sseproxy.core.errors import ConfigError, ProviderError

Headers = dict[str, str]
Body = bytes | Iterable[bytes]  # an upload comes in pieces, and can be read more than once

_FITS_A_HEADER = re.compile("[!-~]+")


def require(module: str, extra: str, setting: str) -> None:
    """Looks without importing, since these libraries are slow to load."""
    if not (find_spec(module.partition(".")[0]) and find_spec(module)):
        library = module.replace(".", "-")
        raise ConfigError(f"{setting}: {library} is not installed; install sseproxy with its `{extra}` extra")


class Credentials:
    """Used on the thread that makes the call, so a slow renewal gets keep-alives like any other wait."""

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        """The headers to send with exactly these bytes."""
        return headers

    def refused(self, signed: Headers) -> bool:
        """The provider answered 401. Says whether signing again might help."""
        return False

    def secrets(self) -> tuple[str, ...]:
        """Those that the configuration does not hold, so that errors can be cleaned of them."""
        return ()


class ApiKey(Credentials):
    def __init__(self, header: str, key: str) -> None:
        self._header = {header.lower(): f"Bearer {key}" if header.lower() == "authorization" else key}

    def sign(self, url: str, headers: Headers, body: Body, method: str = "POST") -> Headers:
        return headers | self._header


class ExpiringToken(Credentials, ABC):
    """Calls that need a new token at the same time share one renewal, and its failure."""

    description = "access token"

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
        return headers | {"authorization": f"Bearer {token if token and self.is_fresh() else self._renewed(token)}"}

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
            fetched = self._fetched()
            self._renewal = None
            renewal.set_result(fetched)
        if isinstance(result := renewal.result(), Exception):
            raise ProviderError(502, f"No {self.description} could be had ({type(result).__name__}).")
        return result

    def _fetched(self) -> str | Exception:
        try:
            if not _FITS_A_HEADER.fullmatch(token := self.fetch()):
                return ValueError()
        except Exception as error:  # a malformed reply raises whatever the library's parsing runs into
            return error
        self._recent.append(token)
        self._token = token
        return token
