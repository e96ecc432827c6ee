"""The usual endpoint: a fixed path for each operation, with the model and the stream decision in the body."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sseproxy.config.schema import Provider
from sseproxy.core.errors import bad_request
from sseproxy.core.jsontext import Json, dumps, without
from sseproxy.formats.interfaces import ClientRequest, Format, plain, value_of
from sseproxy.framing.deframer import AnyDeframer
from sseproxy.framing.frame import Deframer


class Endpoint:
    key_header: ClassVar[str] = "authorization"
    default_headers: ClassVar[Mapping[str, str]] = {}
    paths: ClassVar[Mapping[str, str]] = {}  # by operation
    deframer: ClassVar[type[Deframer]] = AnyDeframer

    def __init__(self, format: Format, provider: Provider, model: str) -> None:
        self.format, self.provider, self.model = format, provider, model

    def url(self, asked: ClientRequest, stream: bool) -> str | None:
        """None if the provider does not have the operation."""
        if (path := self.path(asked, stream)) is None:
            return None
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
    paths = {"generate": "/chat/completions", "embed": "/embeddings"}

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        options = value_of(body, "stream_options", dict, "an object") or {}
        if not stream:
            body = without(body, "stream_options")
        elif options.get("include_usage") is not True:
            body = body | {"stream_options": options | {"include_usage": True}}
        return super().envelope(body, asked, stream)


class ResponsesEndpoint(Endpoint):
    paths = {
        "generate": "/responses",
        "count": "/responses/input_tokens",
        "compact": "/responses/compact",
        "embed": "/embeddings",
    }

    def path(self, asked: ClientRequest, stream: bool) -> str | None:
        return asked.route["path"] if asked.operation == "stored" else super().path(asked, stream)


class AnthropicEndpoint(Endpoint):
    key_header = "x-api-key"
    default_headers = {"anthropic-version": "2023-06-01"}
    paths = {"generate": "/v1/messages", "count": "/v1/messages/count_tokens"}


def list_of(body: Json, name: str, kind: type, described: str) -> list[Any]:
    """A client's list that an endpoint has to edit."""
    items = plain(body[name])
    if not (isinstance(items, list) and all(isinstance(each, kind) for each in items)):
        raise bad_request(name, f"must be a list of {described}.")
    return items
