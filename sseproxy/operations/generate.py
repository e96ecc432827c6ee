"""Generation: a model's answer to a conversation."""

from msgspec.structs import replace

from sseproxy.config.schema import Provider
from sseproxy.core.errors import bad_request
from sseproxy.formats.interfaces import Classifier, ClientRequest, Destination, Format
from sseproxy.framing.frame import Shape
from sseproxy.gate.converters import BodyForwarder, Converter, Rebuilder, StreamForwarder
from sseproxy.gate.plan import ReplyPlan
from sseproxy.operations.operation import Operation
from sseproxy.translate.bodies import Translation, for_provider, merged


class Generate(Operation):
    name = "generate"

    def streams(self, asked: ClientRequest, provider: Provider) -> bool:
        if provider.force_stream and not asked.stream and asked.choices > 1:
            raise bad_request("n", "above 1 cannot be folded from a provider that only streams.")
        return asked.stream or provider.force_stream

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        translation = for_provider(asked, client, upstream, to)
        if client.wire.family == upstream.wire.family:
            upstream.wire.cap_output(translation.body, to.quirks.output_cap(to.model), to.quirks)
        return replace(translation, body=merged(translation.body, to.quirks.extra_body))

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return plan.upstream.classifier(plan.asked.choices)

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        is_body = shape is Shape.BODY
        if plan.same_family and not plan.editors and is_body != plan.asked.stream:
            return BodyForwarder if is_body else StreamForwarder
        return Rebuilder
