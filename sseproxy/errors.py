"""The two things that can go wrong: a request, and the configuration."""

from collections.abc import Iterable


class ConfigError(ValueError):
    """A configuration that cannot be used. The message names the file, the key and the fix."""


class ApiError(Exception):
    """A failure that the client is told about, in the shape of its own format."""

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
        self.overflow = False  # the prompt does not fit the model's context
        # The provider's own error JSON, which a client of the same family gets unchanged.
        self.family: str | None = None
        self.raw = b""

    def scrub(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if secret in self.message or secret.encode() in self.raw.replace(b"\\/", b"/"):
                self.message = self.message.replace(secret, "[redacted]")
                self.family, self.raw, self.code, self.param = None, b"", None, None
                self.args = (self.message,)


def bad_request(field: str, problem: str) -> ApiError:
    return ApiError(400, f"`{field}` {problem}", param=field)


def bad_answer(problem: str) -> ApiError:
    return ApiError(502, f"The provider {problem}.")


def worth_hiding(secrets: Iterable[str]) -> tuple[str, ...]:
    """Longest first, since one key may hold another. A stand-in such as "none" would only garble messages."""
    return tuple(sorted({secret for secret in secrets if len(secret) >= 6}, key=len, reverse=True))
