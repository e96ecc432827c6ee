"""Sends a request through requests' adapter, and turns a failed connection into the gateway's error.

A `Session` would share cookies between callers, read `.netrc` and follow redirects with the key attached, so
prepared requests go straight to the adapter.
"""

import errno
import os
import re
import ssl
import threading
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from http.client import BadStatusLine, LineTooLong
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies, select_proxy
from urllib3.util import create_urllib3_context

from sseproxy.core.errors import ApiError, ConfigError, GatewayError, ProviderError, bad_answer
from sseproxy.core.forks import PerProcess
from sseproxy.upstream.connections import Lease, with_leases

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
# A reused connection that fails this soon was stale. A later failure may come after the provider began to bill.
STALE_SECONDS = 1.0
SMALL_BODY = 1 << 14  # bytes that fit the buffer of any idle socket
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


class HttpClient:
    """Keeps the connections to providers. It reads the proxy and certificate variables once, when it is made."""

    def __init__(self, base_urls: Iterable[str], *, connect_timeout: float, size: int, ca_file: Path | None) -> None:
        self._connect_timeout = connect_timeout
        self._proxies = {urlsplit(url)[:2]: get_environ_proxies(url) for url in base_urls}
        self._ca_bundle = next(filter(None, map(os.environ.get, _CA_VARIABLES)), DEFAULT_CA_BUNDLE_PATH)
        self._adapter = PerProcess(lambda: _Adapter(self, size))
        if ca_file:
            try:
                self.tls.load_verify_locations(ca_file)
            except OSError:
                raise ConfigError(f"server.ca_file: {ca_file} is not a readable PEM file; check the path") from None

    def post(
        self,
        url: str,
        headers: Mapping[str, str],
        body: Any,
        lease: Lease,
        *,
        method: str = "POST",
        connect_timeout: float | None = None,
    ) -> requests.Response:
        """Blocks until the status line. `body` is bytes, or has a length and can be iterated more than once."""
        request = requests.PreparedRequest()
        request.method, request.url, request.body = method, url, body
        request.headers = CaseInsensitiveDict({**headers, "content-length": str(len(body))})
        origin, adapter = urlsplit(url)[:2], self._adapter.get()
        proxies = self._proxies[origin]
        if len(body) > SMALL_BODY or not adapter.has_pool(origin):  # a mock never has one
            lease.will_block()
        timeout = (connect_timeout or self._connect_timeout, None)
        while True:
            began = time.monotonic()
            lease.begin()
            try:
                response = adapter.send(request, stream=True, timeout=timeout, proxies=proxies)
            except (OSError, ValueError) as error:
                was_stale = lease.reused and time.monotonic() - began < STALE_SECONDS
                if lease.cancelled or lease.needs_new_connection or not was_stale:
                    raise unreachable(error, select_proxy(url, proxies), sent=lease.connected) from None
                lease.needs_new_connection = True
            else:
                del response.request  # its body may be large, and the stream long
                return response

    def close(self) -> None:
        if adapter := self._adapter.pop():
            adapter.close()

    @cached_property
    def tls(self) -> ssl.SSLContext:
        context = create_urllib3_context()
        context.load_verify_locations(**{"capath" if Path(self._ca_bundle).is_dir() else "cafile": self._ca_bundle})
        return context


class _Adapter(HTTPAdapter):
    def __init__(self, client: HttpClient, size: int) -> None:
        super().__init__(pool_maxsize=size)
        self._client = client
        self._pools: dict[tuple[str, ...], Any] = {}

    def has_pool(self, origin: tuple[str, ...]) -> bool:
        return origin in self._pools

    def get_connection_with_tls_context(self, request: Any, verify: Any, proxies: Any = None, cert: Any = None) -> Any:
        origin = urlsplit(request.url)[:2]
        return self._pools.get(origin) or self._pools.setdefault(origin, self._new_pool(request.url, proxies))

    def request_url(self, request: Any, proxies: Any) -> str:
        """With no proxy to choose, the URL need not be parsed again."""
        return str(super().request_url(request, proxies) if proxies else request.path_url)

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        """The shared context verifies. Naming the bundle here would parse it again for each connection."""

    def build_response(self, req: Any, resp: Any) -> requests.Response:
        """Unlike the standard one, this spends no time on cookies or on copying the headers."""
        response = requests.Response()
        response.status_code, response.headers, response.raw = resp.status, resp.headers, resp
        response.request = req
        return response

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _new_pool(self, url: str, proxies: Mapping[str, str]) -> Any:
        manager = self.poolmanager
        if proxy := select_proxy(url, proxies):
            options = {"proxy_ssl_context": self._client.tls} if proxy.startswith("https:") else {}
            manager = self.proxy_manager_for(proxy if "://" in proxy else f"http://{proxy}", **options)
        options = {"ssl_context": self._client.tls} if url.startswith("https:") else {}
        pool = manager.connection_from_url(url, pool_kwargs=options)
        pool.ConnectionCls = with_leases(type(pool).ConnectionCls)
        return pool


class FixedSession(requests.Session):
    """A session for a library that wants one. It posts to one URL with fixed headers, whatever the library adds."""

    def __init__(self, client: HttpClient, url: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        self._client, self._url, self._headers = client, url, headers
        self.last_status: int | None = None  # None if the last call got no answer

    def request(self, *_: Any, data: bytes, timeout: float, **__: Any) -> requests.Response:  # type: ignore[override]
        """Returns the status and headers, without the body."""
        self.last_status = None
        lease = Lease()
        timer = threading.Timer(timeout, lease.cancel)
        timer.daemon = True
        timer.start()
        try:
            response = self._client.post(self._url, self._headers, data, lease, connect_timeout=timeout)
        except ApiError as error:
            raise requests.ConnectionError(str(error)) from None
        finally:
            timer.cancel()
        response.close()
        self.last_status = response.status_code
        return response


def unreachable(error: BaseException, proxy: str | None, *, sent: bool) -> ApiError:
    if getattr(_root(error), "errno", None) in _OUT_OF_RESOURCES:
        return GatewayError(503, f"The gateway cannot open a connection ({_cause(error)}).", retry_after=1)
    if sent:
        return broken(error)
    address = (proxy or "").rpartition("@")[2].rpartition("://")[2].partition("/")[0]
    via = f" through the proxy {address}" if address else ""
    cause = _cause(error)
    return ProviderError(504 if cause == "timed out" else 502, f"The provider could not be reached{via} ({cause}).")


def broken(error: BaseException) -> ProviderError:
    if (cause := _cause(error)) == "timed out":
        return fell_silent()
    return bad_answer(f"broke the connection before the answer was complete ({cause})")


def fell_silent() -> ProviderError:
    return ProviderError(504, "The provider fell silent before the answer was complete (idle_timeout).")


def _cause(error: BaseException) -> str:
    """Never uses the exception's own text, which may hold a URL or a key."""
    error = _root(error)
    if isinstance(error, BadStatusLine | LineTooLong) and not isinstance(error, OSError):
        return "it did not answer in valid HTTP"
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or getattr(error, 'reason', 'failed')}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if refused := re.match(r"Tunnel connection failed: ([0-9]{3})", str(error)):
        return f"the proxy answered {refused[1]}"
    return getattr(error, "strerror", None) or "the connection ended early"


def _root(error: BaseException) -> BaseException:
    while (inner := _inner(error)) and not getattr(error, "errno", None):
        error = inner
    return error


def _inner(error: BaseException) -> BaseException | None:
    """requests and urllib3 wrap an error by raising from it, or by taking it as an argument."""
    wrapped = (each for each in error.args if isinstance(each, BaseException))
    return error.__cause__ or next(wrapped, None) or error.__context__
