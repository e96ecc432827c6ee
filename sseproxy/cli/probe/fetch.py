"""Makes one request and keeps the answer as it came. It follows no redirect and uses no proxy.

The requests that a check makes: each format, with each way to ask for a stream or for JSON.
"""

import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

PROMPT = "Reply with one word: ok"

_PATHS = {"openai": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}


class Case(NamedTuple):
    format: str
    stream: bool | None  # None leaves the field out

    @property
    def label(self) -> str:
        if self.format == "gemini":
            return "streamGenerateContent" if self.stream else "generateContent"
        return {None: "stream omitted", False: "stream: false", True: "stream: true"}[self.stream]

    def path(self, model: str) -> str:
        if self.format == "gemini":
            name = quote(model, safe="/:@", errors="replace")
            return f"/v1beta/models/{name}:{self.label}" + ("?alt=sse" if self.stream else "")
        return _PATHS[self.format]

    def headers(self, key: str | None) -> dict[str, str]:
        headers = {"content-type": "application/json", "user-agent": "sseproxy-check"}
        if self.format == "anthropic":
            headers["anthropic-version"] = "2023-06-01"
        if key:
            name = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}.get(self.format)
            headers |= {name: key} if name else {"authorization": f"Bearer {key}"}
        return headers

    def body(self, model: str) -> dict[str, Any]:
        if self.format == "gemini":
            return {"contents": [{"role": "user", "parts": [{"text": PROMPT}]}]}
        field = "input" if self.format == "responses" else "messages"
        body: dict[str, Any] = {"model": model, field: [{"role": "user", "content": PROMPT}]}
        if self.format == "anthropic":
            body["max_tokens"] = 256  # required here; elsewhere providers disagree on the field's name
        if self.stream is not None:
            body["stream"] = self.stream
        return body


CASES = [Case(format, stream) for format in _PATHS for stream in (None, False, True)]
CASES += [Case("gemini", False), Case("gemini", True)]  # the verb decides, so nothing can be omitted


MAX_MIB = 8


class Unreachable(Exception):
    """No connection could be made."""


@dataclass
class Answer:
    status: int | None = None
    media_type: str = ""
    body: bytearray = field(default_factory=bytearray)
    broke: str | None = None  # why the HTTP response did not reach its end


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(default=None, repr=False)
    timeout: float = 60

    def ask(self, case: Case, model: str) -> Answer:
        answer = Answer()
        path, body = urlsplit(self.url).path + case.path(model), json.dumps(case.body(model)).encode()
        with closing(self._connect()) as connection:
            try:
                connection.request("POST", path, body, case.headers(self.key))
                with connection.getresponse() as response:
                    self._read(response, answer)
            except TimeoutError:
                answer.broke = f"{'still open' if answer.status else 'no answer'} after {self.timeout:g} s"
            except (OSError, HTTPException):
                answer.broke = "the connection broke" if answer.status else "no HTTP answer"
        return answer

    def _connect(self) -> HTTPConnection:
        address = urlsplit(self.url)
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        connection = kind(address.netloc, timeout=self.timeout)
        try:
            connection.connect()
        except (OSError, UnicodeError) as error:  # the second is a host name that DNS cannot carry
            connection.close()
            raise Unreachable(getattr(error, "strerror", None) or str(error)) from None
        return connection

    def _read(self, response: HTTPResponse, answer: Answer) -> None:
        answer.status = response.status
        answer.media_type = response.getheader("content-type", "").partition(";")[0].strip().lower()
        deadline = time.monotonic() + self.timeout
        while piece := response.read1(1 << 16):
            answer.body += piece
            if time.monotonic() > deadline:
                raise TimeoutError
            if len(answer.body) > MAX_MIB << 20:
                answer.broke = f"more than {MAX_MIB} MiB"
                return
        if response.length:
            raise IncompleteRead(b"")
