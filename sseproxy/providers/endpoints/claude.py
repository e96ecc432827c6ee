"""Claude on the clouds, which take Anthropic's body with small changes."""

from typing import ClassVar
from urllib.parse import quote

from sseproxy.core.errors import CallerError
from sseproxy.core.jsontext import Json, without
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.providers.endpoints.endpoint import AnthropicEndpoint, Endpoint
from sseproxy.providers.endpoints.google import vertex_place

_FIRST_VERSION = AnthropicEndpoint.default_headers["anthropic-version"]


class HostedClaude(Endpoint):
    """The API's version goes in the body, where each cloud has its own name for the first one."""

    first_version: ClassVar[str]

    def arrange(self, headers: dict[str, str], body: Json) -> tuple[dict[str, str], Json]:
        version = headers.get("anthropic-version", _FIRST_VERSION)
        versioned = {"anthropic_version": self.first_version if version == _FIRST_VERSION else version}
        return without(headers, "anthropic-version"), versioned | body


class VertexClaudeEndpoint(HostedClaude):
    first_version = "vertex-2023-10-16"

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        if not self.provider.project:
            raise CallerError(400, "Claude on Vertex needs a `project` in the provider's configuration.")
        models = f"/v1{vertex_place(self.provider)}/publishers/anthropic/models"
        if asked.operation == "generate":
            return f"{models}/{quote(self.model, safe='@')}:{'streamRawPredict' if stream else 'rawPredict'}"
        return f"{models}/count-tokens:rawPredict" if asked.operation == "count" else None

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        body = super().envelope(body, asked, stream)
        return body if asked.operation == "count" else without(body, "model")
