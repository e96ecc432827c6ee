"""The requests that a check makes: each format, with each way to ask for a stream or for JSON."""

from typing import Any, NamedTuple
from urllib.parse import quote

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
