"""The endpoint for each `format` that a provider can have."""

from sseproxy.config.schema import Provider
from sseproxy.formats.registry import FORMATS
from sseproxy.providers.endpoints.endpoint import AnthropicEndpoint, ChatEndpoint, Endpoint, ResponsesEndpoint
from sseproxy.providers.endpoints.google import CloudCodeEndpoint, GeminiEndpoint, VertexEndpoint

ENDPOINTS: dict[str, type[Endpoint]] = {
    "openai": ChatEndpoint,
    "responses": ResponsesEndpoint,
    "anthropic": AnthropicEndpoint,
    "gemini": GeminiEndpoint,
    "vertex": VertexEndpoint,
    "cloudcode": CloudCodeEndpoint,
}


def endpoint_for(provider: Provider, model: str, format: str | None = None) -> Endpoint:
    """`format` is for a provider that speaks another one too."""
    name = format or provider.format
    return ENDPOINTS[name](FORMATS[name], provider, model)
