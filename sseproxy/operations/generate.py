"""Generation: a model's answer to a conversation."""

from sseproxy.config.schema import Provider
from sseproxy.core.errors import bad_request
from sseproxy.formats.interfaces import Classifier, ClientRequest, Destination, Format
from sseproxy.framing.frame import Shape
from sseproxy.gate.converters import BodyForwarder, Converter, Rebuilder, StreamForwarder
from sseproxy.gate.plan import ReplyPlan
from sseproxy.operations.operation import Operation
from sseproxy.providers.endpoints.endpoint import Endpoint
from sseproxy.providers.endpoints.registry import endpoint_for
from sseproxy.providers.profiles import profile_for
from sseproxy.translate.bodies import Translation, for_provider, merged


class Generate(Operation):
    name = "generate"
    writes_text = True

    def endpoint(self, asked: ClientRequest, client: Format, provider: Provider, model: str) -> Endpoint:
        """A request that has to be translated anyway goes in the format that suits the model best."""
        usual = endpoint_for(provider, model)
        if client.wire.family == usual.format.wire.family and not client.wire.spelled_in(asked.fields):
            return usual
        return endpoint_for(provider, model, "responses") if profile_for(provider, model).prefers_responses else usual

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
