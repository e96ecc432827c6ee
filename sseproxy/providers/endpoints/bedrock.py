"""Bedrock's runtime host: Converse, and Invoke with Anthropic's body. Their paths name the model."""

import base64
import re
from urllib.parse import quote

from sseproxy.core.jsontext import Json, dumps, without
from sseproxy.formats.anthropic.wire import MIN_BUDGET
from sseproxy.formats.interfaces import ClientRequest, count, plain
from sseproxy.providers.endpoints.claude import HostedClaude
from sseproxy.providers.endpoints.endpoint import Endpoint, list_of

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
