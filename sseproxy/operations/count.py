"""Counting a prompt's tokens: by the provider if it can, and otherwise by an estimate."""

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


class Count(Operation):
    name = "count"

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        return for_provider(asked, client, upstream, to)

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(404, f"The format {upstream.wire.name} has no token counter.")

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return _CountClassifier(plan.upstream.wire.count_field)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        return BodyForwarder if plan.same_family else _Recounter

    def stand_in(self, asked: ClientRequest, client: Format, failure: ApiError, status: int | None) -> Json | None:
        if failure.status not in _NO_COUNTER and status != 200:
            return None
        try:
            return {client.wire.count_field: estimate(neutral(asked, client))}
        except RecursionError:
            raise bad_request("body", "is nested too deeply.") from None


class _CountClassifier(Classifier):
    def __init__(self, field: str) -> None:
        super().__init__(1)
        self._field = field

    def frame(self, data: Json) -> Signal:
        return Signal.ERROR

    def body(self, data: Json) -> Signal:
        return Signal.LAST if self._field in data else Signal.END


class _Recounter(Converter):
    """A token count in the client's words."""

    def end(self, frame: Frame | None, data: Json | None) -> bytes:
        return dumps({self.plan.client.wire.count_field: count(data, self.plan.upstream.wire.count_field)})
