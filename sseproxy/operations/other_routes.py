"""Completions, reranking, moderation, images and audio. They pass through to providers that have OpenAI's routes."""

from sseproxy.config.schema import Provider
from sseproxy.core.errors import bad_answer
from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import Classifier, ClientRequest, Format, Writer
from sseproxy.formats.openai.other_routes import PATHS, CompletionClassifier, MediaClassifier, as_events
from sseproxy.formats.openai.wire import OpenAIWire
from sseproxy.formats.sequencer import MISSHAPEN
from sseproxy.framing import sse
from sseproxy.framing.bodies import RawDeframer
from sseproxy.framing.frame import Frame, Shape, too_large
from sseproxy.gate.converters import BodyForwarder, Converter, ReplyPlan, StreamForwarder, unreadable
from sseproxy.operations.operation import Operation
from sseproxy.operations.tariffs import Images, Query, Speech, Text, Transcript
from sseproxy.providers.endpoints import ChatEndpoint, Endpoint


class _JsonEndpoint(Endpoint):
    paths = PATHS

    def envelope(self, body: Json, asked: ClientRequest, stream: bool) -> Json:
        return body | {"model": self.model}  # each route has its own way to ask for a stream, which stays


class _RawEndpoint(_JsonEndpoint):
    deframer = RawDeframer


class _CompletionEndpoint(ChatEndpoint):
    paths = PATHS


class OtherRoute(Operation):
    def endpoint(self, asked: ClientRequest, client: Format, provider: Provider, model: str) -> Endpoint:
        default = super().endpoint(asked, client, provider, model)
        if not isinstance(default.format.wire, OpenAIWire):
            raise self.unsupported(default.format)
        return self._endpoint_kind(asked)(client, provider, model)

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return MediaClassifier(plan.asked.choices)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        if shape is Shape.BYTES:
            return _AudioForwarder if plan.asked.stream else _TextForwarder
        if not plan.asked.stream:
            return BodyForwarder
        return _Unfolder if shape is Shape.BODY else StreamForwarder

    def _endpoint_kind(self, asked: ClientRequest) -> type[Endpoint]:
        return _RawEndpoint if asked.raw else _JsonEndpoint


class Complete(OtherRoute):
    def classifier(self, plan: ReplyPlan) -> Classifier:
        return CompletionClassifier(plan.asked.choices)

    def _endpoint_kind(self, asked: ClientRequest) -> type[Endpoint]:
        return _CompletionEndpoint


OTHER_ROUTES = [
    Complete("complete", Text),
    OtherRoute("rerank", Query),
    OtherRoute("moderate", Query),
    OtherRoute("image", Images),
    OtherRoute("image_edit", Images),
    OtherRoute("speech", Speech),
    OtherRoute("transcribe", Transcript),
    OtherRoute("translate_audio", Transcript),
]


class _Unfolder(Converter):
    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        try:
            events = as_events(self.plan.asked.operation, data or {})
        except MISSHAPEN:
            raise unreadable(self.plan, frame) from None
        return b"".join(map(sse.write, events)) + self.writer.terminator(None)


class _AudioForwarder(Converter):
    def convert(self, frame: Frame, data: Json | None) -> bytes:
        if not frame.raw:
            raise bad_answer("ended its answer before any output")
        return frame.raw

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        return b""


class _TextForwarder(Converter):
    """Holds a plain-text answer until it is whole, so that a cut one can still be an HTTP error."""

    def __init__(self, plan: ReplyPlan, classifier: Classifier, writer: Writer) -> None:
        super().__init__(plan, classifier, writer)
        self._held = bytearray()

    def convert(self, frame: Frame, data: Json | None) -> bytes:
        self._held += frame.raw
        if len(self._held) > self.plan.max_event_bytes:
            raise too_large(self.plan.max_event_bytes)
        return b""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        return bytes(self._held)
