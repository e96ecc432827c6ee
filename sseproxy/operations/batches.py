"""Several calls to one target that make one answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping


class Batches(ABC):
    """Each of `bodies` is posted to `url` in turn. `add` and `answer` run on the thread that makes the calls."""

    def __init__(self, url: str, bodies: list[bytes], dropped: list[str]) -> None:
        self.url, self.bodies, self.dropped = url, bodies, dropped
        self.size = 0  # the bytes of the answer so far

    @abstractmethod
    def add(self, reply: bytes, headers: Mapping[str, str]) -> None:
        """Take the next call's reply. Raises an `ApiError` if it is not a whole one."""

    @abstractmethod
    def answer(self) -> bytes:
        """The client's body, once every call has its reply."""
