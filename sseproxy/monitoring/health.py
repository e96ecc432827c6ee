"""A provider's recent attempts, and the state that follows from them."""

from bisect import insort
from collections.abc import Collection
from typing import Literal, NamedTuple

from msgspec import Struct

from sseproxy.core.record import Attempt, Record

Result = Literal["answered", "failed", "limited", "silent"]
State = Literal["down", "hanging", "rate limited", "degraded", "recovering", "healthy", "idle"]

WINDOW = 10  # attempts
IN_A_ROW = 3  # setbacks that make an outage, and answers that end the recovery from one
LATELY = 900.0  # seconds
FLOWING = 0.5  # seconds; an answer that was heard so lately when its client left was working
SHORTEST_SILENCE, LONGEST_SILENCE = 2.0, 60.0  # seconds after which a client that gives up has waited long enough
LEAST_PATIENCE, MOST_PATIENCE = 10.0, 120.0  # seconds after which a silence counts while it still lasts
MAX_FAULTS = 5
MAX_REASON = 300
_OF_A_KEY = (401, 402, 403, 429)  # these statuses blame the key, and any other the model
_LASTING = (401, 402, 403, 404)  # one of these is enough to name a model or key
_OUTAGES: dict[Result, State] = {"failed": "down", "limited": "rate limited", "silent": "hanging"}


class Setback(Struct, kw_only=True):
    model: str
    key: str | None
    status: int | None
    reason: str
    request_id: str


class Trouble(Struct, kw_only=True):
    """From a setback until an attempt that began after it is answered."""

    since: float
    until: float | None = None
    state: State = "degraded"  # the outage that it came to, if any
    setbacks: int = 0
    taken_by: dict[str, int] = {}  # requests that other providers answered in its place


class Fault(Struct, kw_only=True):
    """From a setback of one model or key until that model or key answers."""

    since: float
    last_at: float
    setbacks: int
    setback: Setback  # the latest


class Sighting(NamedTuple):
    """What is new about one request. A long one is seen while it is open, and again at its end."""

    record: Record
    attempts: list[Attempt]  # those that have ended, or have been silent for too long
    taken_by: str | None = None  # the provider that is answering it
    named_targets: Collection[str] = ()  # those that the configuration names
    is_open: bool = False


class History(Struct, kw_only=True, omit_defaults=True):
    recent: list[tuple[float, Result]] = []  # by the time at which they ended
    answered_at: float = 0  # when the latest attempt that was answered began
    usual_wait: float = 0  # for the first output
    longest_wait: float = 0  # lately
    setback: Setback | None = None  # the latest
    trouble: Trouble | None = None
    outage: Trouble | None = None  # the last that is over
    faults: dict[str, Fault] = {}  # by "model NAME" or "key NAME"

    @property
    def is_out(self) -> bool:
        return self.trouble is not None and self.trouble.state != "degraded"

    def is_overdue(self, silent_seconds: float, now: float) -> bool:
        """Whether the silence of an open request counts. It is only slow if a later one has been answered."""
        patience = min(max(2 * self.longest_wait, LEAST_PATIENCE), MOST_PATIENCE)
        return silent_seconds >= patience and now - silent_seconds >= self.answered_at

    def bad_parts(self, now: float) -> dict[str, Fault]:
        """The models and keys that keep failing, although another has answered since they began to."""
        lately = {name: fault for name, fault in self.faults.items() if fault.last_at > now - LATELY}
        lasting = {name: each for name, each in lately.items() if each.setbacks > 1 or each.setback.status in _LASTING}
        return {name: fault for name, fault in lasting.items() if fault.since <= self.answered_at}

    def state(self, now: float) -> State:
        """An outage stands until an answer ends it. All else is forgotten when it is no longer recent."""
        if self.trouble and (outage := self._outage(self.trouble)):
            return outage
        if self.bad_parts(now):
            return "degraded"
        results = [result for at, result in self.recent if at > now - LATELY]
        if not results:
            return "idle"
        if results[-1] in ("failed", "limited"):
            return "degraded"
        since_outage = [result for at, result in self.recent if self.outage and at >= (self.outage.until or 0)]
        if self.outage and len(since_outage) < len(self.recent):  # the outage's own setbacks count no longer
            if len(since_outage) < IN_A_ROW:
                return "recovering"
            results = since_outage
        setbacks = len(results) - results.count("answered")
        return "degraded" if setbacks > 1 else "healthy"

    def note(self, sighting: Sighting, attempt: Attempt) -> None:
        record = sighting.record
        if not (result := self._result(sighting, attempt)):
            return
        began = record.started_at + attempt.after_seconds
        ended = began + attempt.seconds
        model, key = f"model {_storable(attempt.model)}", f"key {attempt.key}"
        if result == "answered":
            self._add(ended, result)
            self._answered(began, ended, attempt.first_output_seconds or attempt.seconds)
            self.faults = {name: fault for name, fault in self.faults.items() if name not in (model, key)}
            return
        went_wrong = began if attempt.first_output_seconds is None else ended - attempt.silent_seconds
        is_news = went_wrong >= self.answered_at  # a time-out may end long after the provider has recovered
        sent_status = attempt.status if attempt.sent_status is None else attempt.sent_status
        setback = Setback(
            model=_storable(attempt.model),
            key=attempt.key,
            status=sent_status or None,
            reason=_storable(attempt.error or _silence(attempt, sighting.is_open)),
            request_id=record.id,
        )
        part = key if attempt.key and attempt.status in _OF_A_KEY else model
        if is_news:
            fault = self._note_fault(part, went_wrong, ended, setback)
            if fault.since < self.answered_at:  # the provider's other models or keys work
                return
        self._add(ended, result)
        self.setback = setback
        if is_news:
            self.trouble = self.trouble or Trouble(since=went_wrong)
            self.trouble.since = min(self.trouble.since, went_wrong)
            self.trouble.setbacks += 1
            self._review(self.trouble)

    def stood_in(self, other: str) -> None:
        if self.trouble:
            self.trouble.taken_by[other] = self.trouble.taken_by.get(other, 0) + 1
            self._review(self.trouble)

    def _add(self, ended: float, result: Result) -> None:
        insort(self.recent, (ended, result))
        del self.recent[:-WINDOW]

    def _note_fault(self, part: str, went_wrong: float, ended: float, setback: Setback) -> Fault:
        old = self.faults.pop(part, None)
        since, setbacks = (old.since, old.setbacks) if old and old.last_at > ended - LATELY else (went_wrong, 0)
        self.faults[part] = Fault(since=since, last_at=ended, setbacks=setbacks + 1, setback=setback)
        self.faults = dict(list(self.faults.items())[-MAX_FAULTS:])
        return self.faults[part]

    def _answered(self, began: float, ended: float, wait: float) -> None:
        self.answered_at = max(self.answered_at, began)
        self.usual_wait = 0.9 * self.usual_wait + 0.1 * wait if self.usual_wait else wait
        self.longest_wait = max(0.99 * self.longest_wait, wait)
        if self.trouble and began >= self.trouble.since:
            if self.trouble.state != "degraded":
                self.outage, self.trouble.until = self.trouble, ended
            self.trouble = None

    def _review(self, trouble: Trouble) -> None:
        trouble.state = self._outage(trouble) or trouble.state

    def _outage(self, trouble: Trouble) -> State | None:
        """A provider that is cooling gets few attempts, so the requests that went round it count too."""
        latest = [result for _, result in self.recent[-IN_A_ROW:]]
        in_a_row = len(latest) == IN_A_ROW and "answered" not in latest
        if in_a_row or sum(trouble.taken_by.values()) >= IN_A_ROW:
            return _OUTAGES.get(latest[-1])
        return None

    def _result(self, sighting: Sighting, attempt: Attempt) -> Result | None:
        """None if the attempt says nothing about the provider."""
        if attempt.ending == "failed":
            return _blamed(sighting, attempt)
        if sighting.is_open and attempt is sighting.record.attempts[-1]:  # it is overdue
            return "silent"
        has_output = attempt.first_output_seconds is not None
        if attempt.ending != "abandoned" or (has_output and attempt.silent_seconds < FLOWING):
            return "answered"
        fair_wait = min(max(2 * self.usual_wait, SHORTEST_SILENCE), LONGEST_SILENCE)
        waited = attempt.silent_seconds if has_output else attempt.seconds
        return "silent" if waited >= fair_wait else None


def _blamed(sighting: Sighting, attempt: Attempt) -> Result | None:
    status, names_model = attempt.status or 502, "model" in (attempt.error or "").lower()
    if status == 429:
        return "limited"
    if status == 504 and attempt.first_output_seconds is None:
        return "silent"
    if status == 404 or (status == 403 and names_model):
        # A caller can name a model or an id that does not exist, or ask a model for what it cannot do.
        is_configured = attempt.target in sighting.named_targets and sighting.record.operation == "generate"
        was_passed_on = attempt is not sighting.record.attempts[-1]
        return "failed" if is_configured and (names_model or was_passed_on) else None
    is_callers_fault = 400 <= status < 500 and status not in (401, 402, 403, 408)
    return None if is_callers_fault else "failed"


def _silence(attempt: Attempt, is_open: bool) -> str:
    sequel = "while the client waited" if is_open else "and then the client gave up"
    if attempt.first_output_seconds is None:
        return f"No output in {attempt.seconds:.1f} s, {sequel}."
    return f"The answer stalled for {attempt.silent_seconds:.1f} s, {sequel}."


def _storable(text: str) -> str:
    """JSON cannot carry a lone surrogate."""
    return text[:MAX_REASON].encode(errors="replace").decode()
