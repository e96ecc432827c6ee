"""Counting a prompt's tokens: by the provider if it can, and otherwise by an estimate."""

import re

from sseproxy.core.errors import ApiError, CallerError, bad_request
from sseproxy.core.jsontext import Json, dumps
from sseproxy.formats.interfaces import Classifier, ClientRequest, Destination, Format, Signal, count
from sseproxy.framing.frame import Frame, Shape
from sseproxy.gate.converters import BodyForwarder, Converter
from sseproxy.gate.plan import ReplyPlan
from sseproxy.operations.operation import Operation
from sseproxy.translate.bodies import Translation, for_provider, neutral
from sseproxy.translate.estimate import estimate

_NO_COUNTER = (404, 405, 501)
_NO_COUNTER_FOR_MODEL = re.compile(r"support.{0,40}counting tokens")  # Bedrock's 400
_COUNT_FIELDS = ("input_tokens", "totalTokens", "inputTokens")  # Bedrock has the last in Anthropic's format too


class Count(Operation):
    name = "count"
    is_billed = False

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        return for_provider(asked, client, upstream, to)

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(404, f"The format {upstream.wire.name} has no token counter.")

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return _CountClassifier(1)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        return _Recounter

    def stand_in(self, asked: ClientRequest, client: Format, failure: ApiError, status: int | None) -> Json | None:
        if failure.status not in _NO_COUNTER and status != 200 and not _NO_COUNTER_FOR_MODEL.search(failure.message):
            return None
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
