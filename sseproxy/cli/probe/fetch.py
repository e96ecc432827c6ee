"""The requests of a check: each format, with each way to ask for a stream or for JSON.

An answer is kept as it came. No redirect is followed, and no proxy is used.
"""

import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

PROMPT = "Reply with one word: ok"

_MESSAGES = [{"role": "user", "content": PROMPT}]

MAX_MIB = 8


class Route(NamedTuple):
    """How a client of one format makes a request."""

    path: str
    body: dict[str, Any]
    key_header: str | None = None  # None sends a bearer token
    headers: tuple[tuple[str, str], ...] = ()
    verb_in_path: bool = False  # the path names the model and says whether to stream, so the body does neither

    @property
    def stream_modes(self) -> tuple[bool | None, ...]:
        return (False, True) if self.verb_in_path else (None, False, True)


_ROUTES = {
    "openai": Route("/v1/chat/completions", {"messages": _MESSAGES}),
    "responses": Route("/v1/responses", {"input": _MESSAGES}),
    "anthropic": Route(
        "/v1/messages",
        {"messages": _MESSAGES, "max_tokens": 256},  # required here; elsewhere providers disagree on the field's name
        key_header="x-api-key",
        headers=(("anthropic-version", "2023-06-01"),),
    ),
    "gemini": Route(
        "/v1beta/models",
        {"contents": [{"role": "user", "parts": [{"text": PROMPT}]}]},
        key_header="x-goog-api-key",
        verb_in_path=True,
    ),
}


class Case(NamedTuple):
    format: str
    stream: bool | None  # None leaves the field out

    @property
    def route(self) -> Route:
        return _ROUTES[self.format]

    @property
    def label(self) -> str:
        if self.route.verb_in_path:
            return "streamGenerateContent" if self.stream else "generateContent"
        return {None: "stream omitted", False: "stream: false", True: "stream: true"}[self.stream]

    def path(self, model: str) -> str:
        if self.route.verb_in_path:
            name = quote(model, safe="/:@", errors="replace")
            return f"{self.route.path}/{name}:{self.label}" + ("?alt=sse" if self.stream else "")
        return self.route.path

    def headers(self, key: str | None) -> dict[str, str]:
        headers = {"content-type": "application/json", "user-agent": "sseproxy-check"}
        headers.update(self.route.headers)
        if key:
            name = self.route.key_header
            headers |= {name: key} if name else {"authorization": f"Bearer {key}"}
        return headers

    def body(self, model: str) -> dict[str, Any]:
        if self.route.verb_in_path:
            return self.route.body
        body = {"model": model, **self.route.body}
        if self.stream is not None:
            body["stream"] = self.stream
        return body


CASES = [Case(format, stream) for format, route in _ROUTES.items() for stream in route.stream_modes]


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
