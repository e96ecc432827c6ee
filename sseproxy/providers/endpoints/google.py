"""The Gemini API, Vertex AI and Cloud Code. Their paths name the model and the operation."""

from urllib.parse import quote

from sseproxy.config.schema import Provider
from sseproxy.core.jsontext import Json, present, without
from sseproxy.formats.gemini.wire import counted
from sseproxy.formats.interfaces import ClientRequest
from sseproxy.providers.endpoints.endpoint import Endpoint, list_of


class GeminiEndpoint(Endpoint):
    key_header = "x-goog-api-key"
    paths = {"generate": "generateContent", "count": "countTokens"}

    @property
    def bare_model(self) -> str:
        return self.model.removeprefix("models/")

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        verb = self.paths.get(asked.operation) or asked.route.get("verb")
        if stream:
            verb = "streamGenerateContent" if asked.array else "streamGenerateContent?alt=sse"
        return verb and f"{self.resource(asked, quote(self.bare_model, safe='@'))}:{verb}"

    def resource(self, asked: ClientRequest, model: str) -> str:
        version = asked.route.get("version")
        if version not in ("v1", "v1alpha") or "vertex" in asked.route:
            version = "v1beta"
        return f"/{version}/models/{model}"

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        named = {"model": f"models/{self.bare_model}"}
        if asked.operation == "count" and body.keys() - {"contents", "model"}:
            return {"generateContentRequest": counted(body) | named}  # the only place for tools and system text
        if asked.operation == "embed" and "requests" in body:
            body = body | {"requests": [each | named for each in list_of(body, "requests", dict, "objects")]}
        return body | named if "model" in body else body


class VertexEndpoint(GeminiEndpoint):
    def resource(self, asked: ClientRequest, model: str) -> str:
        """The project is the operator's, like the credentials, whichever one the client named."""
        version = "v1beta1" if asked.route.get("version") in ("v1beta", "v1beta1") else "v1"
        return f"/{version}{vertex_place(self.provider)}/publishers/google/models/{model}"

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        return without(counted(body) if asked.operation == "count" else body, "model")


class CloudCodeEndpoint(GeminiEndpoint):
    key_header = "authorization"

    def resource(self, asked: ClientRequest, model: str) -> str:
        return "/v1internal"

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        if asked.operation == "count":
            return {"request": counted(body) | {"model": f"models/{self.model}"}}
        project = present(project=self.provider.project)
        return {**(asked.envelope or {}), **project, "model": self.model, "request": body}


def vertex_place(provider: Provider) -> str:
    return f"/projects/{quote(provider.project)}/locations/{quote(provider.location)}" if provider.project else ""
