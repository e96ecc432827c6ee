"""What every operation provides. As it stands, an operation passes a JSON body through in both directions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from sseproxy.config.schema import Provider
from sseproxy.core.errors import ApiError, CallerError
from sseproxy.core.jsontext import Json
from sseproxy.formats.interfaces import Classifier, ClientRequest, Destination, Format, Signal
from sseproxy.framing.frame import Shape
from sseproxy.gate.converters import BodyForwarder, Converter, ReplyPlan
from sseproxy.operations.tariffs import Estimate, Estimator, Free, Tariff, charged_for_batches
from sseproxy.providers.endpoints import Endpoint, endpoint_for
from sseproxy.translate.bodies import Translation
from sseproxy.translate.estimate import prompt_tokens


class Batches(ABC):
    """Each of `bodies` is posted to `url` in turn. `add` and `answer` run on the thread that makes the calls."""

    def __init__(self, url: str, bodies: list[bytes], dropped: list[str]) -> None:
        self.url, self.bodies, self.dropped = url, bodies, dropped
        self.size = 0  # the bytes of the answer so far
        self.used: list[int] = []  # the tokens of each call that may be billed; estimated until its reply says

    @abstractmethod
    def add(self, reply: bytes, headers: Mapping[str, str]) -> None:
        """Take the next call's reply. Raises an `ApiError` if it is not a whole one."""

    @abstractmethod
    def answer(self) -> bytes:
        """The client's body, once every call has its reply."""


class Operation:
    method: str = "POST"
    names_model: ClassVar[bool] = True
    has_conversation: ClassVar[bool] = False
    summarizes: ClassVar[bool] = False  # its answer takes the conversation's place
    can_resume: ClassVar[bool] = False  # a further attempt can take over after a cut
    needs_budget: ClassVar[bool] = True  # an owner whose budget is spent is refused

    def __init__(self, name: str, tariff: type[Tariff]) -> None:
        """There is no default tariff, so that no operation is free by oversight."""
        self.name, self.tariff = name, tariff

    @property
    def is_billed(self) -> bool:
        return self.tariff is not Free

    def endpoint(self, asked: ClientRequest, client: Format, provider: Provider, model: str) -> Endpoint:
        return endpoint_for(provider, model)

    def may_replace(self, first: str, other: str) -> bool:
        """Whether another model may answer in place of the one that is listed first."""
        return True

    def streams(self, asked: ClientRequest, provider: Provider) -> bool:
        """Whether the provider is asked for a stream."""
        return asked.stream

    def body(self, asked: ClientRequest, client: Format, upstream: Format, to: Destination) -> Translation:
        """What the provider gets. Raises if its format cannot express the request."""
        return Translation(dict(asked.fields))

    def batches(self, asked: ClientRequest, client: Format, endpoint: Endpoint) -> Batches | None:
        """The calls that make the answer, if the operation makes them itself in place of one with `body`."""
        return None

    def unsupported(self, upstream: Format) -> CallerError:
        return CallerError(400, f"This provider speaks {upstream.wire.name}, which has no {self.name} route.")

    def classifier(self, plan: ReplyPlan) -> Classifier:
        return _AnyBody(plan.upstream.classifier(1))

    def converter(self, plan: ReplyPlan, shape: Shape) -> type[Converter]:
        return BodyForwarder

    def reservation(self, asked: ClientRequest, client: Format) -> Estimate:
        """What a budget sets aside for the request."""
        prompt = sum(prompt_tokens(bytes(value)) for value in asked.fields.values())
        return self.tariff(asked, client.wire, prompt).reserved()

    def estimator(self, asked: ClientRequest, client: Format, body: bytes, batches: Batches | None) -> Estimator:
        """Says what a budget is charged, beyond the provider's report, for the attempt that sends this."""
        if batches:
            return partial(charged_for_batches, batches.used)
        return self.tariff(asked, client.wire, prompt_tokens(body)).charged

    def is_lacking(self, failure: ApiError, status: int | None) -> bool:
        """Whether the failure shows that the provider lacks the operation, and `stand_in` can answer in its place.

        `status` is the provider's, or None if it was not reached or has no such route.
        """
        return False

    def stand_in(self, asked: ClientRequest, client: Format) -> Json:
        raise NotImplementedError


class _AnyBody(Classifier):
    """Any object that is no error is the answer. The format's own classifier still finds errors and usage."""

    def __init__(self, own: Classifier) -> None:
        super().__init__(1)
        self._own = own

    def frame(self, data: Json) -> Signal:
        return self._own.frame(data)

    def body(self, data: Json) -> Signal:
        signal = self._own.body(data)
        self.tokens = self._own.tokens
        return Signal.LAST if data and signal is Signal.END else signal
