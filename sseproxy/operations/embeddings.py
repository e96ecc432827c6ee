"""Embeddings. They pass through between formats that spell them alike, and are otherwise translated in batches."""

import struct
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

import msgspec
from msgspec.structs import replace

from sseproxy.core.errors import CallerError, bad_answer, bad_request
from sseproxy.core.jsontext import Json, dumps, loads, without
from sseproxy.core.record import Tokens
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Signal, count, plain
from sseproxy.formats.sequencer import MISSHAPEN
from sseproxy.framing.frame import Frame, Shape
from sseproxy.gate.converters import BodyForwarder, Converter, ReplyPlan
from sseproxy.operations.embedders import REQUESTS, Embedder, EmbeddingRequest, as_base64, embedder_for
from sseproxy.operations.operation import Batches, Operation
from sseproxy.operations.tariffs import PromptOnly
from sseproxy.providers.endpoints import Endpoint, without_region

_TOKENS_HEADER = "x-amzn-bedrock-input-token-count"


class TranslatedEmbeddings(Batches):
    def __init__(self, url: str, request: EmbeddingRequest, embedder: Embedder, endpoint: Endpoint) -> None:
        batches = list(_split(request.texts, embedder))
        bodies = [dumps(without(embedder.body(texts), *endpoint.provider.drop_fields)) for texts in batches]
        loses_task = request.task and not embedder.takes(request.task)
        super().__init__(url, bodies, [*request.dropped, "task type"] if loses_task else request.dropped)
        self._request, self._embedder, self._wire = request, embedder, endpoint.format.wire
        self._counts = map(len, batches)  # how many vectors each reply must have
        self._width = request.dimensions
        self._vectors: list[msgspec.Raw] = []  # as the client gets them, which takes far less room than floats
        self._tokens = 0

    def add(self, reply: bytes, headers: Mapping[str, str]) -> None:
        try:
            if (data := loads(reply)).get("error"):
                raise read_failure(self._wire, reply)
            vectors = self._embedder.vectors(data)
            if len(vectors) != (expected := next(self._counts)):
                raise bad_answer(f"sent {len(vectors)} embeddings for {expected} texts")
            for vector in vectors:
                self._keep(vector)
            if tokens := self._embedder.tokens(data) or max(int(headers.get(_TOKENS_HEADER, 0)), 0):
                self._tokens += tokens
                self.used[-1] = tokens
        except (*MISSHAPEN, OverflowError):
            raise bad_answer("sent embeddings that are cut short or not in its format") from None

    def answer(self) -> bytes:
        return dumps(self._request.answer(self._vectors, self._tokens))

    def _keep(self, values: Any) -> None:
        vector = msgspec.convert(values, list[float])
        if not (vector and isfinite(sum(vector))):
            raise bad_answer("sent an embedding that is empty or not finite")
        self._width = self._width or len(vector)
        if len(vector) != self._width:
            raise bad_answer(f"sent an embedding of {len(vector)} dimensions, where {self._width} were expected")
        self._vectors.append(encoded := msgspec.Raw(self._request.encoded(vector)))
        self.size += len(encoded)


def _split(texts: list[str], embedder: Embedder) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        length = len(text.encode(errors="replace"))
        if batch and (len(batch) == embedder.max_texts or size + length > embedder.max_bytes):
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += length
    yield batch


class Embed(Operation):
    def may_replace(self, first: str, other: str) -> bool:
        """Another model's vectors mean something else. A router may put the maker's name before the model's."""
        shorter, longer = sorted((f"/{without_region(name.lower())}" for name in (first, other)), key=len)
        return longer.endswith(shorter)

    def batches(self, asked: ClientRequest, client: Format, endpoint: Endpoint) -> Batches | None:
        upstream = endpoint.format
        if client.wire.embeddings == upstream.wire.embeddings:
            return None
        try:
            request = REQUESTS[client.wire.embeddings](asked)
        except RecursionError:
            raise bad_request("body", "is nested too deeply.") from None
        embedder = embedder_for(upstream.wire.name, endpoint.model, request)
        if not (embedder and (url := endpoint.url(replace(asked, route={"verb": embedder.verb}), stream=False))):
            raise self.unsupported(upstream)
        return TranslatedEmbeddings(url, request, embedder, endpoint)

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(400, f"No embeddings are known for this model in the format {upstream.wire.name}.")

    def classifier(self, plan: ReplyPlan) -> Classifier:
        is_translated = plan.client.wire.embeddings != plan.upstream.wire.embeddings
        return _TranslatedClassifier(1) if is_translated else super().classifier(plan)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        return _Base64Forwarder if plain(plan.asked.fields.get("encoding_format")) == "base64" else BodyForwarder


EMBED = Embed("embed", PromptOnly)


class _Base64Forwarder(BodyForwarder):
    """Some servers ignore `encoding_format`, and OpenAI's Node SDK would decode their numbers as base64."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        try:
            in_floats = [each for each in (data or {}).get("data") or () if isinstance(each.get("embedding"), list)]
            for each in in_floats:
                each["embedding"] = as_base64(each["embedding"])
        except (*MISSHAPEN, OverflowError, struct.error):
            raise bad_answer("sent embeddings that are not in its format") from None
        return dumps(data) if in_floats else super().end(frame, data)


class _TranslatedClassifier(Classifier):
    """Reads the gateway's own answer, whose vectors have been checked."""

    def frame(self, data: Json) -> Signal:
        return Signal.ERROR

    def body(self, data: Json) -> Signal:
        if tokens := count(data.get("usage"), "prompt_tokens") or count(data.get("usageMetadata"), "promptTokenCount"):
            self.tokens = Tokens(input=tokens, output=0)
        return Signal.LAST
