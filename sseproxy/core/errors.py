"""What can go wrong. A request's failure says by its type whose fault it is."""

from collections.abc import Iterable


class ConfigError(ValueError):
    """A configuration that cannot be used. The message names the file, the key and the fix."""


class ApiError(Exception):
    """A failure that the client is told about, in the shape of its own format. Raise one of its subclasses."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after
        self.should_retry = True  # if not, SDKs are told so, since they would wait for all of `retry_after`
        # The provider's own error JSON, which a client of the same family gets unchanged.
        self.family: str | None = None
        self.raw = b""
        self.body = ""  # all that the provider said, as JSON text if it was JSON; never for a client or a record

    @property
    def overflow(self) -> bool:
        return isinstance(self, Overflow)

    def scrub(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            self.body = self.body.replace(secret, "[redacted]")
            if secret in self.body.replace("\\", ""):  # escaped, in JSON inside JSON
                self.body = ""
            if secret in self.message or secret.encode() in self.raw.replace(b"\\/", b"/"):
                self.message = self.message.replace(secret, "[redacted]")
                self.family, self.raw, self.code, self.param = None, b"", None, None
                self.args = (self.message,)


class CallerError(ApiError):
    """The request is at fault, whether the gateway or a provider says so. No other target would do better."""


class Overflow(CallerError):
    """The prompt does not fit the model's context. A target with a larger one may take it."""


class ProviderError(ApiError):
    """The target is at fault. It cools down, and another may take over."""


class GatewayError(ApiError):
    """The gateway is at fault, full or stopping, which says nothing about the target."""


def needs_extra(extra: str) -> str:
    """The advice names no package, since `sseproxy` on a package index is somebody else's."""
    return f"needs the `{extra}` extra; in your clone of sseproxy, run pip install '.[{extra}]'"


def bad_request(field: str, problem: str) -> CallerError:
    return CallerError(400, f"`{field}` {problem}", param=field)


def bad_answer(problem: str) -> ProviderError:
    return ProviderError(502, f"The provider {problem}.")


def worth_hiding(secrets: Iterable[str]) -> tuple[str, ...]:
    """Longest first, since one key may hold another. A stand-in such as "none" would only garble messages."""
    return tuple(sorted({secret for secret in secrets if len(secret) >= 6}, key=len, reverse=True))
