"""Endpoints: the address and the envelope in which each provider takes a format."""

import base64
import re
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import quote

from sseproxy.config.schema import Provider
from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Json, dumps, present, without
from sseproxy.core.profile import matches
from sseproxy.formats.anthropic.wire import MIN_BUDGET
from sseproxy.formats.gemini.wire import counted
from sseproxy.formats.interfaces import ClientRequest, Format, count, plain, value_of
from sseproxy.formats.registry import PROVIDER_FORMATS
from sseproxy.framing.bodies import AnyDeframer
from sseproxy.framing.frame import Deframer


class Endpoint:
    key_header: ClassVar[str] = "authorization"
    default_headers: ClassVar[Mapping[str, str]] = {}
    paths: ClassVar[Mapping[str, str]] = {}  # by operation
    models_path: ClassVar[str | None] = None  # where it lists its models
    deframer: ClassVar[type[Deframer]] = AnyDeframer

    def __init__(self, format: Format, provider: Provider, model: str) -> None:
        self.format, self.provider, self.model = format, provider, model

    def url(self, asked: ClientRequest, stream: bool) -> str | None:
        """None if the provider does not have the operation."""
        path = self.path(asked, stream)
        return None if path is None else self.url_of(path)

    def url_of(self, path: str) -> str:
        base, mark, query = self.provider.base_url.partition("?")
        return base.rstrip("/") + path + ("&" if mark and "?" in path else mark) + query

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        return self.paths.get(asked.operation)

    def arrange(self, headers: dict[str, str], body: Json) -> tuple[dict[str, str], Json]:
        """For a host that takes in the body what the format has in headers."""
        return headers, body

    def body(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        dropped = self.provider.drop_fields  # from the body, and from what the envelope adds or wraps around it
        return without(self.envelope(without(body, *dropped), asked, stream), *dropped)

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        return body | ({"model": self.model, "stream": True} if stream else {"model": self.model})

    def encode(self, body: Json, asked: ClientRequest) -> bytes:
        """The last step, after which nothing edits the body."""
        return dumps(body)


class ChatEndpoint(Endpoint):
    models_path = "/models"
    paths = {"generate": "/chat/completions", "embed": "/embeddings"}

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        options = value_of(body, "stream_options", dict, "an object") or {}
        if not stream:
            body = without(body, "stream_options")
        elif options.get("include_usage") is not True:
            body = body | {"stream_options": options | {"include_usage": True}}
        return super().envelope(body, asked, stream)


class ResponsesEndpoint(Endpoint):
    models_path = "/models"
    paths = {
        "generate": "/responses",
        "count": "/responses/input_tokens",
        "compact": "/responses/compact",
        "embed": "/embeddings",
    }

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        return asked.route.get("held") or super().path(asked, stream)


class AnthropicEndpoint(Endpoint):
    key_header = "x-api-key"
    models_path = "/v1/models?limit=1000"
    default_headers = {"anthropic-version": "2023-06-01"}
    paths = {"generate": "/v1/messages", "count": "/v1/messages/count_tokens"}


def list_of(body: Json, name: str, kind: type, described: str) -> list[Any]:
    """A client's list that an endpoint has to edit."""
    items = plain(body[name])
    if not (isinstance(items, list) and all(isinstance(each, kind) for each in items)):
        raise bad_request(name, f"must be a list of {described}.")
    return items


_TUNED_MODEL = re.compile(r"tunedModels/[\w-]+", re.ASCII)
_VERTEX_ENDPOINT = re.compile(r"(projects/[\w-]+/locations/[\w-]+/)?(endpoints/[\w-]+)", re.ASCII)


class GeminiEndpoint(Endpoint):
    key_header = "x-goog-api-key"
    models_path: ClassVar[str | None] = "/v1beta/models?pageSize=1000"
    paths = {"generate": "generateContent", "count": "countTokens"}

    @property
    def bare_model(self) -> str:
        return self.model.removeprefix("models/")

    @property
    def is_tuned(self) -> bool:
        return bool(_TUNED_MODEL.fullmatch(self.bare_model))

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        verb = self.paths.get(asked.operation) or asked.route.get("verb")
        if stream:
            verb = "streamGenerateContent" if asked.array else "streamGenerateContent?alt=sse"
        return verb and f"{self.resource(asked, quote(self.bare_model, safe='@'))}:{verb}"

    def resource(self, asked: ClientRequest, model: str) -> str:
        version = asked.route.get("version")
        if version not in ("v1", "v1alpha") or "publisher" in asked.route:
            version = "v1beta"
        return f"/{version}/{self.bare_model}" if self.is_tuned else f"/{version}/models/{model}"

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        named = {"model": self.bare_model if self.is_tuned else f"models/{self.bare_model}"}
        if asked.operation == "count" and body.keys() - {"contents", "model"}:
            return {"generateContentRequest": counted(body) | named}  # the only place for tools and system text
        if asked.operation == "embed" and "requests" in body:
            body = body | {"requests": [each | named for each in list_of(body, "requests", dict, "objects")]}
        return body | named if "model" in body else body


class VertexEndpoint(GeminiEndpoint):
    models_path = None

    def resource(self, asked: ClientRequest, model: str) -> str:
        """The project is the operator's, like the credentials, whichever one the client named."""
        version = "v1beta1" if asked.route.get("version") in ("v1beta", "v1beta1") else "v1"
        if found := _VERTEX_ENDPOINT.fullmatch(self.bare_model):
            place = vertex_place(self.provider)
            return f"/{version}{place}/{found[2] if place else found[0]}"
        return f"/{version}{vertex_place(self.provider)}/publishers/google/models/{model}"

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        return without(counted(body) if asked.operation == "count" else body, "model")


class CloudCodeEndpoint(GeminiEndpoint):
    models_path = None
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


_PROFILE_PREFIX = re.compile(r"^(us|us-gov|eu|apac|jp|au|ca|global)\.")


class BedrockEndpoint(Endpoint):
    stream_path: str

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        verb = self.stream_path if stream and asked.operation == "generate" else self.paths.get(asked.operation)
        model = without_region(self.model) if asked.operation == "count" else self.model  # it knows no profiles
        return verb and f"/model/{quote(model, safe='')}/{verb}"


class ConverseEndpoint(BedrockEndpoint):
    paths = {"generate": "converse", "count": "count-tokens", "embed": "invoke"}
    stream_path = "converse-stream"

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        return body

    def encode(self, body: Json, asked: ClientRequest) -> bytes:
        return dumps({"input": {"converse": body}} if asked.operation == "count" else body)


class InvokeEndpoint(HostedClaude, BedrockEndpoint):
    paths = {"generate": "invoke", "count": "count-tokens"}
    stream_path = "invoke-with-response-stream"
    first_version = "bedrock-2023-05-31"

    def arrange(self, headers: dict[str, str], body: Json) -> tuple[dict[str, str], Json]:
        headers, body = super().arrange(headers, body)
        in_body = list_of(body, "anthropic_beta", str, "strings") if "anthropic_beta" in body else []
        in_header = dict.fromkeys(beta.strip() for beta in headers.pop("anthropic-beta", "").split(","))
        if betas := [beta for beta in in_header if beta and beta not in in_body]:
            body["anthropic_beta"] = in_body + betas
        return headers, body

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        return without(body, "model", "stream")

    def encode(self, body: Json, asked: ClientRequest) -> bytes:
        if asked.operation != "count":
            return dumps(body)
        limit = max(count(plain(body.get("thinking")), "budget_tokens") + 1, MIN_BUDGET)  # the counter demands one
        wrapped = base64.b64encode(dumps({"max_tokens": limit} | body)).decode()
        return dumps({"input": {"invokeModel": {"body": wrapped}}})


def without_region(model: str) -> str:
    """The model behind an inference profile, which spreads it over regions."""
    return _PROFILE_PREFIX.sub("", model)


ENDPOINTS: dict[str, type[Endpoint]] = {
    "openai": ChatEndpoint,
    "responses": ResponsesEndpoint,
    "anthropic": AnthropicEndpoint,
    "gemini": GeminiEndpoint,
    "vertex": VertexEndpoint,
    "cloudcode": CloudCodeEndpoint,
    "converse": ConverseEndpoint,
}
_FOR_CLAUDE: dict[type[Endpoint], type[Endpoint]] = {
    ConverseEndpoint: InvokeEndpoint,
    VertexEndpoint: VertexClaudeEndpoint,
}


def endpoint_for(provider: Provider, model: str, format: str | None = None) -> Endpoint:
    """`format` is for a provider that speaks another one too."""
    name = format or provider.format
    if (for_claude := _FOR_CLAUDE.get(ENDPOINTS[name])) and matches(model, provider.claude_models):
        return for_claude(PROVIDER_FORMATS["anthropic"], provider, model)
    return ENDPOINTS[name](PROVIDER_FORMATS[name], provider, model)
