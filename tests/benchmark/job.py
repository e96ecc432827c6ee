"""One request, and the check that its answer is complete, so that a failure cannot look fast."""

import json
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from tests.benchmark.script import BLANK, MARK, STAMP, Script
from tests.support import reader
from tests.support.questions import TOOLS, key_headers, question, route

TURN = MARK + '\n    if name == "value":  # quotes and line breaks need escapes' * 29
TURNS_PER_MB = 500


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Job:
    client: str = "openai"
    provider: str = "openai"
    script: Script = Script()  # noqa: RUF009
    stream: bool = True
    turns: int = 0  # of history, 2 KB each
    tools: int = 0

    def request(self, gateway):
        model = gateway.model.format(format=self.provider)
        body = json.dumps(self._question(model)).encode()
        address = urlsplit(gateway.url)
        headers = {"host": address.netloc, "content-type": "application/json", "content-length": len(body)}
        headers |= {"anthropic-version": "2023-06-01"} if self.client == "anthropic" else {}
        headers |= key_headers(self.client, "made-up") | gateway.headers
        path = address.path.rstrip("/") + route(self.client, model, stream=self.stream)
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        return "\r\n".join(lines).encode() + body

    def verify(self, calls):
        for call in calls:
            if call.status and call.status != 200:
                raise Failed(f"status {call.status}: {call.body[:200]!r}")
            if not call.ended:
                raise Failed("an answer broke off or did not end in time")
        read = reader.read_stream if self.stream else reader.read_json
        expected = self.script.answer.text
        for body in {call.body for call in calls}:
            try:
                result = read(self.client, body)
            except (AssertionError, LookupError, TypeError, ValueError) as error:
                raise Failed(f"a malformed answer: {error!r:.200}") from error
            if result.stop != "end" or STAMP.sub(BLANK, result.text) != expected:
                raise Failed(result.error or "the answer is not what the provider sent")

    def _question(self, model):
        prompt = replace(self.script, marks=self.turns + self.tools).prompt
        body = question(self.client, model, prompt=prompt, tools=self._tools(), stream=self.stream)
        turns = [("user", prompt), *((("assistant", "user")[n % 2], TURN) for n in range(self.turns))]
        if self.client == "gemini":
            roles = {"user": "user", "assistant": "model"}
            return body | {"contents": [{"role": roles[role], "parts": [{"text": text}]} for role, text in turns]}
        field = "input" if self.client == "responses" else "messages"
        return body | {field: [{"role": role, "content": text} for role, text in turns]}

    def _tools(self):
        schema = "input_schema" if self.client == "anthropic" else "parameters"
        tools = [{"name": f"tool_{n}", "description": MARK, schema: TOOLS["weather"]} for n in range(self.tools)]
        if self.client == "openai":
            return [{"type": "function", "function": tool} for tool in tools]
        if self.client == "responses":
            return [{"type": "function", **tool} for tool in tools]
        return [{"functionDeclarations": tools}] if tools and self.client == "gemini" else tools
