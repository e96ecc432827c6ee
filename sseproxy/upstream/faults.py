"""Words for a connection that failed. An exception's own text is never used, since it may hold a URL or a key."""

import errno
import re
import ssl
from http.client import BadStatusLine, LineTooLong

from sseproxy.core.errors import ApiError, GatewayError, ProviderError, bad_answer

_OUR_OWN = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def unreachable(error: BaseException, proxy: str | None, *, sent: bool) -> ApiError:
    if getattr(_root(error), "errno", None) in _OUR_OWN:
        return GatewayError(503, f"The gateway cannot open a connection ({_cause(error)}).", retry_after=1)
    if sent:
        return broken(error)
    address = (proxy or "").rpartition("@")[2].rpartition("://")[2].partition("/")[0]
    via, cause = f" through the proxy {address}" if address else "", _cause(error)
    return ProviderError(504 if cause == "timed out" else 502, f"The provider could not be reached{via} ({cause}).")


def broken(error: BaseException) -> ProviderError:
    if (cause := _cause(error)) == "timed out":
        return fell_silent()
    return bad_answer(f"broke the connection before the answer was complete ({cause})")


def fell_silent() -> ProviderError:
    return ProviderError(504, "The provider fell silent before the answer was complete (idle_timeout).")


def _cause(error: BaseException) -> str:
    error = _root(error)
    if isinstance(error, BadStatusLine | LineTooLong) and not isinstance(error, OSError):
        return "it did not answer in valid HTTP"
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or getattr(error, 'reason', 'failed')}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if refused := re.match(r"Tunnel connection failed: ([0-9]{3})", str(error)):
        return f"the proxy answered {refused[1]}"
    return getattr(error, "strerror", None) or type(error).__name__


def _root(error: BaseException) -> BaseException:
    while (inner := _inner(error)) and not getattr(error, "errno", None):
        error = inner
    return error


def _inner(error: BaseException) -> BaseException | None:
    """requests and urllib3 wrap an error by raising from it, or by taking it as an argument."""
    wrapped = (each for each in error.args if isinstance(each, BaseException))
    return error.__cause__ or next(wrapped, None) or error.__context__
