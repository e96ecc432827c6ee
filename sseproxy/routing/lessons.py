"""What models have refused lately. Each worker learns for itself, which costs it one further call."""

import threading
import time

from msgspec import Struct

LIFETIME = 3600  # seconds; a provider may come to accept what it refused
MAX_MODELS = 1024
MAX_PER_MODEL = 32


class Lesson(Struct, frozen=True):
    """One change to a request's hints."""

    hint: str
    refused: str | float | None = None  # the value that it is about; None for any
    instead: str | float | None = None  # None leaves the hint out
    beside: tuple[str, ...] = ()  # it holds only for a request that has these too


class Lessons:
    def __init__(self) -> None:
        self._by_model: dict[str, dict[Lesson, float]] = {}  # each with its expiry; the oldest first
        self._lock = threading.Lock()

    def about(self, model: str) -> list[Lesson]:
        if not (known := self._by_model.get(model)):
            return []
        now = time.monotonic()
        return [lesson for lesson, expiry in known.items() if expiry > now]

    def add(self, model: str, lessons: list[Lesson]) -> None:
        fresh = dict.fromkeys(lessons, time.monotonic() + LIFETIME)
        with self._lock:  # readers take no lock, so a model's lessons are replaced, never changed
            older = [each for each in self._by_model.pop(model, {}).items() if each[0] not in fresh]
            self._by_model[model] = dict([*older, *fresh.items()][-MAX_PER_MODEL:])
            if len(self._by_model) > MAX_MODELS:
                del self._by_model[next(iter(self._by_model))]
