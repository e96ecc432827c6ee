"""Room in the process: how many calls are served at once, and how much memory their requests and replies may take.

Memory is counted as weight: a text's size, and more for each JSON value in it. docs/limits.md has the sums.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from sseproxy.core.errors import GatewayError
from sseproxy.engine.call import Call, Caller
from sseproxy.engine.engine import Next
from sseproxy.engine.reply import Reply
from sseproxy.server import host

SLOT_WAIT = 0.05  # a client can be back before its last request has been cleaned up
REPLY_WAIT = 20.0  # a reply has been paid for, so it waits for room
CLOSE_WAIT = 3.0  # a thread that is stuck on its client is not waited for longer
UNCOUNTED_BYTES = 1 << 18  # of each request and each reply
ORDINARY_BYTES = 1 << 22  # a coding agent's request weighs less
ORDINARY_PART = 1 / 8  # of an allowance, which is kept for those
UNPARSED_PART = 1 / 4  # of its size is the weight of a history that only waits to be stored


@dataclass(eq=False)
class _Claim:
    """One request's or reply's part of an allowance."""

    owner: str | None  # None for a gateway's only owner, who has nobody to leave room for
    limit: int
    is_capped: bool  # its client sets the pace, so all such claims of its owner share half of the limit
    weight: int = 0
    dropped_weight: int | None = None  # what a request loses at its first output; None for all
    is_released: bool = False

    @property
    def counted(self) -> int:
        """Never more than would fit if it were alone, or it could not be served at all."""
        part = 1 / 2 if self.is_capped and self.owner else 1 - ORDINARY_PART
        return max(0, min(self.weight - UNCOUNTED_BYTES, int(self.limit * part)))

    def fits_beside(self, others: list["_Claim"]) -> bool:
        own = [self, *(each for each in others if self.owner and each.owner == self.owner)]
        half = self.limit / 2
        if self.owner and self.is_capped and sum(each.counted for each in own if each.is_capped) > half:
            return False
        is_ordinary = self.weight <= ORDINARY_BYTES and sum(each.counted for each in own) <= half
        room = self.limit if is_ordinary else self.limit * (1 - ORDINARY_PART)
        return self.counted + sum(each.counted for each in others) <= room


class _ReplyClaim(_Claim):
    @property
    def counted(self) -> int:
        """One that is too large to fit waits until it is the oldest."""
        return max(0, self.weight - UNCOUNTED_BYTES)


class _Allowance:
    def __init__(self) -> None:
        self._claims: list[_Claim] = []  # those that count, the oldest first
        self._changed = threading.Condition()

    def add(self, claim: _Claim, weight: int) -> None:
        """Refuses at once what does not fit."""
        with self._changed:
            self._weigh(claim, claim.weight + weight)
            if claim.counted and not claim.fits_beside([each for each in self._claims if each is not claim]):
                self._weigh(claim, 0)  # now, or those that grow beside it would be refused too
                raise _full("Too many large requests are under way (max_pending_bytes).")

    def wait_for(self, claim: _Claim, weight: int) -> None:
        """The oldest claim is left out of the count. It can always finish, so they never all wait for each other."""

        def fits() -> bool:
            if not claim.counted or claim is self._claims[0]:
                return True
            return claim.fits_beside([each for each in self._claims[1:] if each is not claim])

        with self._changed:
            has_grown = weight > claim.weight
            self._weigh(claim, weight)
            if has_grown and not self._changed.wait_for(fits, REPLY_WAIT):
                raise _full("Too many large answers are under way (max_pending_bytes).")

    def shrink(self, claim: _Claim) -> None:
        with self._changed:
            self._weigh(claim, 0 if claim.dropped_weight is None else claim.weight - claim.dropped_weight)

    def release(self, claim: _Claim) -> None:
        with self._changed:
            claim.is_released = True  # a reader's thread may still be at work
            self._weigh(claim, 0)

    def _weigh(self, claim: _Claim, weight: int) -> None:
        if max(claim.weight, weight) <= UNCOUNTED_BYTES:  # as most are
            claim.weight = weight
            return
        before = claim.counted
        claim.weight = 0 if claim.is_released else weight
        after = claim.counted
        if after and claim not in self._claims:
            self._claims.append(claim)
        elif not after and claim in self._claims:
            self._claims.remove(claim)
        if after < before:
            self._changed.notify_all()


class Slots:
    """The calls that are open in this process. At most `size` of them are served at once.

    Their requests share one allowance until their first output, and what is read of their replies shares another.
    """

    def __init__(self, size: int, on_change: Callable[[int], None]) -> None:
        self._size, self._on_change = size, on_change
        self._taken: set[str] = set()
        self._uploading: dict[str, str] = {}  # the owner of each call whose body is still to come
        self._freed = threading.Condition()
        self._open: dict[str, Caller] = {}  # by call id, until the call has its record
        self._requests, self._replies = _Allowance(), _Allowance()
        self._is_closed = False

    def track(self, call: Call, next: Next) -> Reply:
        """The outermost step, so that `close` can wait for every record."""
        call_id = call.id
        self._open[call_id] = call.caller
        reply = next(replace(call, refusal=closed()) if self._is_closed else call)
        reply.on_record.append(lambda record: self._open.pop(call_id))
        return reply

    def take(self, call: Call, next: Next) -> Reply:
        if (refusal := host.current.refusal) and (reason := refusal(len(self._taken))):
            raise _full(reason)
        owner, limit = _owner_of(call), call.server.max_pending_bytes
        self._take_slot(call.id, owner if call.receive else None)
        call.caller.note_read = host.current.note_read
        request = _Claim(owner, limit, is_capped=bool(call.receive))
        answer = _ReplyClaim(owner, limit // 2, is_capped=True)
        receive = call.receive and partial(self._receive, call.receive, request)
        hold, hold_reply = partial(self._requests.add, request), partial(self._replies.wait_for, answer)
        reply = next(replace(call, receive=receive, hold=hold, hold_reply=hold_reply))
        reply.on_request_dropped.append(partial(self._requests.shrink, request))
        reply.on_close.append(partial(self._release, call.id, request, answer))
        return reply

    def close(self) -> None:
        """Gives each open answer its error ending, and waits for its record."""
        self._is_closed = True
        for caller in list(self._open.values()):
            caller.stop_at = lambda: 0
        deadline = time.monotonic() + CLOSE_WAIT
        while self._open and time.monotonic() < deadline:
            time.sleep(0.01)

    def _take_slot(self, call_id: str, uploader: str | None) -> None:
        def obstacle() -> str | None:
            if len(self._taken) >= self._size:
                return "All streams are taken (max_streams)."
            if uploader and list(self._uploading.values()).count(uploader) >= max(self._size // 2, 1):
                return "Your requests that are still uploading have half of all streams (max_streams)."
            return None

        with self._freed:
            if not self._freed.wait_for(lambda: not obstacle(), SLOT_WAIT):
                raise _full(str(obstacle()))
            self._taken.add(call_id)
            if uploader:
                self._uploading[call_id] = uploader
        self._on_change(1)

    def _receive(self, receive: Callable[[Call], Call], request: _Claim, call: Call) -> Call:
        call = receive(call)
        with self._freed:
            self._uploading.pop(call.id, None)
            self._freed.notify_all()
        request.is_capped = False
        repeated = 0
        # Such an answer repeats the request's fields but for the history, so those count twice. It is stored with both.
        if (wire := call.client.wire).keeps_state:
            history = len(call.asked.fields.get(wire.history_field, b""))
            repeated = sum(map(len, call.asked.fields.values())) - history
            request.dropped_weight = int(history * (1 - UNPARSED_PART))
        self._requests.add(request, repeated)  # even with nothing more, since the cap may have hidden some weight
        return call

    def _release(self, call_id: str, request: _Claim, answer: _Claim) -> None:
        self._requests.release(request)
        self._replies.release(answer)
        with self._freed:
            self._taken.discard(call_id)
            self._uploading.pop(call_id, None)
            self._freed.notify_all()
        self._on_change(-1)


def _owner_of(call: Call) -> str | None:
    """The anonymous callers of a view have only their addresses to tell them apart."""
    if call.owner.is_anonymous:
        return f"address:{call.caller.environ.get('REMOTE_ADDR')}"
    return call.owner.name


def closed() -> GatewayError:
    return GatewayError(503, "The gateway has been closed.", retry_after=1)


def _full(reason: str) -> GatewayError:
    return GatewayError(503, f"{reason} Try again shortly.", retry_after=1)
