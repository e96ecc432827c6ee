"""Embeddings: passed through between a client and a provider that spell them alike, and otherwise translated."""

from msgspec.structs import replace

from sseproxy.core.errors import CallerError, bad_request
from sseproxy.core.jsontext import Json
from sseproxy.core.record import Tokens
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Signal, count
from sseproxy.gate.plan import ReplyPlan
from sseproxy.operations.batches import Batches
from sseproxy.operations.embeddings.clients import WANTED
from sseproxy.operations.embeddings.providers import embedder_for
from sseproxy.operations.embeddings.translated import TranslatedEmbeddings
from sseproxy.operations.operation import Operation
from sseproxy.providers.endpoints.bedrock import without_region
from sseproxy.providers.endpoints.endpoint import Endpoint


class Embed(Operation):
    name = "embed"

    def may_replace(self, first: str, other: str) -> bool:
        """Another model's vectors mean something else. A router may put the maker's name before the model's."""
        shorter, longer = sorted((f"/{without_region(name.lower())}" for name in (first, other)), key=len)
        return longer.endswith(shorter)

    def batches(self, asked: ClientRequest, client: Format, endpoint: Endpoint) -> Batches | None:
        upstream = endpoint.format
        if client.wire.embeddings == upstream.wire.embeddings:
            return None
        try:
            wanted = WANTED[client.wire.embeddings](asked)
        except RecursionError:
            raise bad_request("body", "is nested too deeply.") from None
        embedder = embedder_for(upstream.wire.name, endpoint.model, wanted)
        if not (embedder and (url := endpoint.url(replace(asked, route={"verb": embedder.verb}), stream=False))):
            raise self.unsupported(upstream)
        return TranslatedEmbeddings(url, wanted, embedder, endpoint)

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(400, f"No embeddings are known for this model in the format {upstream.wire.name}.")

    def classifier(self, plan: ReplyPlan) -> Classifier:
        is_translated = plan.client.wire.embeddings != plan.upstream.wire.embeddings
        return _Gathered(1) if is_translated else super().classifier(plan)


class _Gathered(Classifier):
    """Reads the gateway's own answer, whose vectors have been checked."""

    def frame(self, data: Json) -> Signal:
        return Signal.ERROR

    def body(self, data: Json) -> Signal:
        if tokens := count(data.get("usage"), "prompt_tokens") or count(data.get("usageMetadata"), "promptTokenCount"):
            self.tokens = Tokens(input=tokens, output=0)
        return Signal.LAST
