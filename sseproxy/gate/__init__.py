"""The gate: a provider's bytes in, the client's bytes out, and exactly one ending. It does no I/O."""

from sseproxy.errors import ApiError, bad_answer
from sseproxy.formats.base import Signal, Writer
from sseproxy.formats.failures import read_failure
from sseproxy.framing import DONE as SENTINEL
from sseproxy.framing import Deframer, Frame, Shape, Split
from sseproxy.gate.couriers import Courier, Leg, courier_for
from sseproxy.gate.table import CARRY, DONE, END, FAIL, FAILED, FINISHING, HOLD, HOLDING, REJECTED, TABLE, State
from sseproxy.jsontext import Json, as_object

__all__ = ["Gate", "Leg", "State"]

# What a frame of an unexpected shape raises in the code that reads it.
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError)
_BODY, _OPENING = Shape.BODY, Signal.OPENING  # looking up a member of an enum is slow


class Gate:
    """Serves one attempt. Each method that returns bytes returns them for one write."""

    def __init__(self, leg: Leg, split: Split = bytes.split) -> None:
        self.leg = leg
        self.state = HOLDING
        self.error: ApiError | None = None
        self.released = False  # the client has bytes of this answer, so no other can take its place
        self.progress = 0  # counts the frames that said something
        self.watcher = leg.upstream.watcher(leg.ask.choices)
        self._writer = leg.client.writer(leg.client.wire, leg.ask)
        self._deframer = Deframer(leg.max_event_bytes, leg.repairs, split)
        self._courier: Courier | None = None
        self._held = bytearray()
        self._out: list[bytes] = []

    @property
    def running(self) -> bool:
        return self.state in TABLE

    @property
    def failed(self) -> bool:
        return self.state in (FAILED, REJECTED)

    def feed(self, data: bytes) -> bytes:
        frames: list[Frame] = []
        try:
            self._deframer.feed(data, frames)
        except ApiError as fault:
            self._take(frames)
            self._step(Signal.CLOSE, cause=fault)
        else:
            self._take(frames)
        return self._written()

    def close(self, cause: ApiError | None = None) -> bytes:
        """Nothing more will come: the provider closed, or `cause` happened."""
        frames: list[Frame] = []
        self._deframer.flush(frames)
        self._take(frames)
        self._step(Signal.CLOSE, cause=cause)
        return self._written()

    def refuse(self, error: ApiError) -> None:
        """The provider answered with an HTTP error."""
        self._step(Signal.ERROR, cause=error)

    def leave(self) -> None:
        self._step(Signal.LEAVE)

    def keepalive(self, final: bool) -> bytes:
        """`final` says that no other target could take over, so that held frames may go too."""
        if final and self._held:
            self._release(b"")
        return self._written() + self._current_writer().keepalive()

    def error_ending(self, error: ApiError) -> list[bytes]:
        """For a failed answer that no other target takes over, once the client has a 200."""
        return [] if self.state is DONE else self._current_writer().error_ending(error)

    def _current_writer(self) -> Writer:
        """The writer's state counts only if the client has seen what it wrote."""
        return self._writer if self.released else self.leg.client.writer(self.leg.client.wire, self.leg.ask)

    def _take(self, frames: list[Frame]) -> None:
        for frame in frames:
            if self.state not in TABLE:
                if frame.data and self.state is DONE:
                    self._repair("extra_terminator_dropped" if frame.data == SENTINEL else "frame_after_end_dropped")
                continue
            data = as_object(frame.data) if frame.data else None
            try:
                signal = self._signal(frame, data)
            except _MISSHAPEN:
                self._step(Signal.CLOSE, cause=self._unreadable(frame))
            else:
                self._step(signal, frame, data)

    def _signal(self, frame: Frame, data: Json | None) -> Signal:
        if data is not None:
            signal = self._body_signal(data) if frame.shape is _BODY else self.watcher.frame(data)
            return Signal.ERROR if frame.name == b"error" else signal
        if frame.data == SENTINEL:
            return Signal.END if self.watcher.ends_on_done else Signal.STRAY
        if frame.shape is Shape.BRACKET:
            return Signal.CLOSE
        if frame.name == b"error":
            return Signal.ERROR
        if frame.data is None or frame.name == b"ping":
            return Signal.OPENING
        raise ValueError("not a JSON object")

    def _body_signal(self, data: Json) -> Signal:
        if self.leg.ask.operation == "count":
            signal = Signal.LAST if self.leg.upstream.wire.count_field in data else Signal.END
        else:
            signal = self.watcher.body(data)
        if signal is not Signal.END:
            return signal
        return Signal.LAST if self.leg.ask.operation == "embed" and data else Signal.ERROR

    def _step(
        self, signal: Signal, frame: Frame | None = None, data: Json | None = None, cause: ApiError | None = None
    ) -> None:
        if not (row := TABLE.get(self.state)):
            return
        action, state = row[signal]
        try:
            if frame and action is CARRY:
                self.progress += signal is not _OPENING
                self._release((self._courier or self._choose_courier()).carry(frame, data))
            elif frame and action is HOLD:
                self._hold((self._courier or self._choose_courier()).carry(frame, data))
            elif action is END:
                self._end(signal, frame, data)
            elif action is FAIL:
                self.error = cause or self._failure(signal, frame)
                self.error.__traceback__ = self.error.__context__ = None  # their frames hold this gate in a cycle
                self.error.scrub(self.leg.secrets)
            elif frame:
                self._note_stray(frame)
        except ApiError as error:
            self._step(Signal.ERROR, cause=error)
        except _MISSHAPEN:
            self._step(Signal.ERROR, cause=self._unreadable(frame))
        else:
            self.state = state

    def _choose_courier(self) -> Courier:
        self._courier = courier_for(self._deframer.shape, self.leg)(self.leg, self.watcher, self._writer)
        return self._courier

    def _hold(self, written: bytes) -> None:
        if self.released:
            return self._release(written)
        self._held += written
        if len(self._held) > self.leg.max_event_bytes:
            raise bad_answer(f"sent more than max_event_bytes ({self.leg.max_event_bytes}) before any output")
        return None

    def _release(self, written: bytes) -> None:
        if self._held:
            written, self._held = bytes(self._held) + written, bytearray()
        if written:
            self.released = True
            self._out.append(written)

    def _end(self, signal: Signal, frame: Frame | None, data: Json | None) -> None:
        if frame and signal is Signal.STRAY:
            self._note_stray(frame)
            frame = data = None
        if not frame and (self._deframer.shape is Shape.ELEMENT or not self.watcher.ends_on_close):
            self._repair("terminator_added")
        elif signal is Signal.END and self.state is not FINISHING and self.watcher.missing_finish():
            self._repair("finish_reason_added")
        self._release((self._courier or self._choose_courier()).end(frame, data))

    def _failure(self, signal: Signal, frame: Frame | None) -> ApiError:
        if frame and signal is Signal.ERROR:
            return read_failure(self.leg.upstream.wire, frame.data or b"")
        if self.state is HOLDING:
            return bad_answer("ended its answer before any output")
        return bad_answer("closed the stream before the answer was complete")

    def _unreadable(self, frame: Frame | None) -> ApiError:
        if frame and frame.raw.lstrip().startswith(b"<"):
            return read_failure(self.leg.upstream.wire, frame.raw)
        return bad_answer(f"sent {frame.shape.value if frame else 'an answer'} that is cut short or not in its format")

    def _note_stray(self, frame: Frame) -> None:
        self._repair("foreign_done_dropped" if frame.data == SENTINEL else "extra_terminator_dropped")

    def _repair(self, name: str) -> None:
        if name not in self.leg.repairs:
            self.leg.repairs.append(name)

    def _written(self) -> bytes:
        written, self._out = b"".join(self._out), []
        return written
