"""The operations on a conversation: answer it, count its tokens, compact it, and look up a stored response."""

import re

from sseproxy.config.schema import Provider
from sseproxy.core.errors import ApiError, CallerError, bad_request
from sseproxy.core.jsontext import Json, dumps
from sseproxy.formats.interfaces import Classifier, ClientRequest, Destination, Format, Signal, count
from sseproxy.framing.frame import Frame, Shape
from sseproxy.gate.converters import BodyForwarder, Converter, Rebuilder, ReplyPlan, StreamForwarder
from sseproxy.operations.operation import Operation
from sseproxy.operations.tariffs import Free, Text
from sseproxy.providers.endpoints import Endpoint, endpoint_for
from sseproxy.providers.profiles import profile_for
from sseproxy.translate.bodies import Translation, for_provider, merged, neutral
from sseproxy.translate.estimate import estimate

_NO_COUNTER = (404, 405, 501)
_NO_COUNTER_FOR_MODEL = re.compile(r"support.{0,40}counting tokens")  # Bedrock's 400
_COUNT_FIELDS = ("input_tokens", "totalTokens", "inputTokens")  # Bedrock has the last in Anthropic's format too


class Generate(Operation):
    has_conversation = can_resume = True

    def endpoint(self, asked: ClientRequest, client: Format, provider: Provider, model: str) -> Endpoint:
        """A request that has to be translated anyway goes in the format that suits the model best."""
        default = endpoint_for(provider, model)
        if client.wire.family == default.format.wire.family and not client.wire.spelled_in(asked.fields):
            return default
        return endpoint_for(provider, model, "responses") if profile_for(provider, model).prefers_responses else default

    def streams(self, asked: ClientRequest, provider: Provider) -> bool:
        if provider.force_stream and not asked.stream and asked.choices > 1:
            raise bad_request("n", "above 1 cannot be folded from a provider that only streams.")
        return asked.stream or provider.force_stream

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        translation = for_provider(asked, client, upstream, to)
        if client.wire.family == upstream.wire.family:
            upstream.wire.cap_output(translation.body, to.quirks.output_cap(to.model), to.quirks)
        body = merged(translation.body, to.quirks.extra_body)
        try:
            dropped = upstream.wire.apply_quirks(body, to.quirks)
        except (LookupError, TypeError, AttributeError):
            raise bad_request(upstream.wire.history_field, "does not have this format's shape.") from None
        return Translation(body, list(dict.fromkeys(translation.dropped + dropped)), translation.editors)

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return plan.upstream.classifier(plan.asked.choices)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        is_body = shape is Shape.BODY
        if plan.same_family and not plan.editors and is_body != plan.asked.stream:
            return BodyForwarder if is_body else StreamForwarder
        return Rebuilder


class Count(Operation):
    has_conversation = True

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        return for_provider(asked, client, upstream, to)

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(404, f"The format {upstream.wire.name} has no token counter.")

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return _CountClassifier(1)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        return _Recounter

    def is_lacking(self, failure: ApiError, status: int | None) -> bool:
        return failure.status in _NO_COUNTER or status == 200 or bool(_NO_COUNTER_FOR_MODEL.search(failure.message))

    def stand_in(self, asked: ClientRequest, client: Format) -> Json:
        try:
            return {client.wire.count_field: estimate(neutral(asked, client))}
        except RecursionError:
            raise bad_request("body", "is nested too deeply.") from None


class _CountClassifier(Classifier):
    def frame(self, data: Json) -> Signal:
        return Signal.ERROR

    def body(self, data: Json) -> Signal:
        return Signal.LAST if data.keys() & _COUNT_FIELDS else Signal.END


class _Recounter(BodyForwarder):
    """A token count in the client's words."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        field = self.plan.client.wire.count_field
        if self.plan.same_family and field in (data or ()):
            return super().end(frame, data)
        return dumps({field: max(count(data, name) for name in _COUNT_FIELDS)})


class Compact(Operation):
    has_conversation = summarizes = True

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        return for_provider(asked, client, upstream, to)


class StoredResponse(Operation):
    """A request about a response or an answer that the gateway has stored, or that a provider holds."""

    names_model = needs_budget = False

    def __init__(self, name: str, method: str, path: str) -> None:
        super().__init__(name, Free)
        self.method, self.path = method, path

    def endpoint(self, asked: ClientRequest, client: Format, provider: Provider, model: str) -> Endpoint:
        return endpoint_for(provider, model, client.wire.name)

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return _AnyObject(plan)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        return GENERATE.converter(plan, shape) if plan.asked.stream else BodyForwarder


class _AnyObject(Classifier):
    """A stored response may be one that failed, and its usage was counted when it was made."""

    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(1)
        self._events = plan.upstream.classifier(1) if plan.asked.stream else None

    def frame(self, data: Json) -> Signal:
        return self._events.frame(data) if self._events else Signal.ERROR

    def body(self, data: Json) -> Signal:
        return Signal.LAST


GENERATE = Generate("generate", Text)
COUNT = Count("count", Free)
COMPACT = Compact("compact", Text)
GET_RESPONSE = StoredResponse("get_response", "GET", "/responses/<id:id>")
DELETE_RESPONSE = StoredResponse("delete_response", "DELETE", "/responses/<id:id>")
LIST_INPUT = StoredResponse("list_input", "GET", "/responses/<id:id>/input_items")
CANCEL_RESPONSE = StoredResponse("cancel_response", "POST", "/responses/<id:id>/cancel")
STORED_OPERATIONS = (GET_RESPONSE, DELETE_RESPONSE, LIST_INPUT, CANCEL_RESPONSE)
REJOIN = StoredResponse("rejoin", "GET", "/answers/<text:name>")
DELETE_ANSWER = StoredResponse("delete_answer", "DELETE", "/answers/<text:name>")
CACHED = StoredResponse("cached", "POST", "")  # it has no route; a request to generate turns out to be one
KEPT_OPERATIONS = (REJOIN, DELETE_ANSWER, CACHED)
