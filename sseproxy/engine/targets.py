"""The order in which one request asks its targets, and which of them are known to say why an answer stopped."""

from collections import Counter, deque
from time import monotonic

from sseproxy.config.presets import presets
from sseproxy.config.schema import Server
from sseproxy.engine.outbound import Backends
from sseproxy.engine.pump import timeouts
from sseproxy.routing.router import Route, Target

FIRST_DELAY = 1.0  # before a target that has just failed is asked again; it doubles with each failure
MAX_REASON_GIVERS = 10_000  # clients choose model names, so the set needs a bound


class TargetQueue:
    """The target at its head is the one that is being asked. Times are on the monotonic clock."""

    def __init__(self, route: Route, server: Server) -> None:
        self._server = server
        self._waiting = deque(route.targets)
        self._passed: list[Target] = []  # these get another turn after a cut or a flaw
        self._overflow = route.overflow
        self._failures: Counter[str] = Counter()
        self._due: dict[str, float] = {}
        self.flawed: Target | None = None  # the one whose answer has been asked for again

    @property
    def current(self) -> Target | None:
        return self._waiting[0] if self._waiting else None

    @property
    def has_others(self) -> bool:
        return bool(self._overflow) or len(self._waiting) > 1

    def move_on(self) -> None:
        self._passed.append(self._waiting.popleft())

    def overflow(self) -> None:
        """Changes to the targets for prompts that are too long."""
        self._restart(self._overflow)
        self._overflow = []

    def reorder_after_cut(self) -> None:
        """Those that are due first come first. None is waited for beyond its `first_output_timeout`."""
        self.move_on()
        now, targets = monotonic(), [*self._waiting, *self._passed]
        in_time = [each for each in targets if self.due(each) <= now + timeouts(self._server, each)[0]]
        self._restart(sorted(in_time, key=lambda each: max(self.due(each), now)))

    def reorder_after_flaw(self) -> None:
        """Another key to the same model is no better than the same key, and a target that has failed is worse."""
        flawed = self.flawed = self._waiting.popleft()
        other_keys = [each for each in self._waiting if (each.name, each.model) == (flawed.name, flawed.model)]
        untried = [each for each in self._waiting if each not in other_keys]
        self._restart([*untried, *other_keys, flawed, *self._passed])

    def clear(self) -> None:
        self._waiting.clear()

    def delay(self, target: Target, retry_after: float | None) -> None:
        name = target.cooling_name("")
        seconds = FIRST_DELAY * 2 ** self._failures[name] if retry_after is None else retry_after
        self._due[name] = monotonic() + seconds
        self._failures[name] += 1

    def due(self, target: Target) -> float:
        """When a target that has failed this request may be asked again."""
        return self._due.get(target.cooling_name(""), 0)

    def _restart(self, targets: list[Target]) -> None:
        self._waiting, self._passed = deque(targets), []


def gives_reasons(backends: Backends, target: Target) -> bool:
    """Every hosted vendor does. Any other model is believed to once it has."""
    preset = presets().get(target.provider.preset or "")
    is_hosted = preset is not None and not preset.get("self_hosted")
    return is_hosted or (target.name, target.model) in backends.reason_givers


def note_reason_giver(backends: Backends, target: Target) -> None:
    if len(backends.reason_givers) >= MAX_REASON_GIVERS:
        backends.reason_givers.clear()
    backends.reason_givers.add((target.name, target.model))
