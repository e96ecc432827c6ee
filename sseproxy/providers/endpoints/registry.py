"""The endpoint for each `format` that a provider can have."""

from sseproxy.config.schema import Provider
from sseproxy.core.patterns import matches
from sseproxy.formats.registry import PROVIDER_FORMATS
from sseproxy.providers.endpoints.bedrock import ConverseEndpoint, InvokeEndpoint
from sseproxy.providers.endpoints.claude import VertexClaudeEndpoint
from sseproxy.providers.endpoints.endpoint import AnthropicEndpoint, ChatEndpoint, Endpoint, ResponsesEndpoint
from sseproxy.providers.endpoints.google import CloudCodeEndpoint, GeminiEndpoint, VertexEndpoint

ENDPOINTS: dict[str, type[Endpoint]] = {
    "openai": ChatEndpoint,
    "responses": ResponsesEndpoint,
    "anthropic": AnthropicEndpoint,
    "gemini": GeminiEndpoint,
    "vertex": VertexEndpoint,
    "cloudcode": CloudCodeEndpoint,
    "converse": ConverseEndpoint,
}
_FOR_CLAUDE: dict[str, type[Endpoint]] = {"converse": InvokeEndpoint, "vertex": VertexClaudeEndpoint}


def endpoint_for(provider: Provider, model: str, format: str | None = None) -> Endpoint:
    """`format` is for a provider that speaks another one too."""
    name = format or provider.format
    if name in _FOR_CLAUDE and matches(model, provider.claude_models):
        return _FOR_CLAUDE[name](PROVIDER_FORMATS["anthropic"], provider, model)
    return ENDPOINTS[name](PROVIDER_FORMATS[name], provider, model)
