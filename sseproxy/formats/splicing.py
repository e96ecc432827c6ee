"""What a format provides so that an answer which was cut can go on in the same stream."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from sseproxy.core.jsontext import Json
from sseproxy.core.model import Thinking
from sseproxy.core.signatures import seal

# The signature of reasoning that broke off. No provider has this name, so none is ever given that reasoning back.
CUT_SHORT = seal(Thinking(issuer="cut short"))


class Splicer(ABC):
    """Reads the events that a client has been sent, and makes those of a further answer follow on from them."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.signed = False  # whole, signed reasoning has been sent
        self.can_go_on = True  # only text and reasoning have been sent, and no stop reason

    @abstractmethod
    def read(self, data: Json) -> None: ...

    @abstractmethod
    def splice(self, data: Json) -> list[Json]:
        """Rewrites one event of a further answer into the events that continue the client's stream."""

    def event_name(self, data: Json) -> str | None:
        return None

    @staticmethod
    @abstractmethod
    def is_constrained(fields: Mapping[str, Any]) -> bool:
        """Whether a request asks for JSON or forces a tool. A model cannot take up such output in the middle."""

    @staticmethod
    @abstractmethod
    def wants_reasoning(fields: Mapping[str, Any]) -> bool: ...

    @staticmethod
    @abstractmethod
    def extended(fields: Mapping[str, Any], text: str, instruction: str | None, used: int) -> Json:
        """Returns the fields that change in the request for the rest of an answer.

        The model has written `text` in `used` tokens. `instruction`, if any, follows as the user's message.
        """


def lowered(limit: Any, used: int) -> Any:
    return max(limit - used, 1) if type(limit) is int and limit > 0 else limit
