"""The gate: it judges one attempt's frames by the table, and tells the client's stream."""

from collections.abc import Iterator

from sseproxy.core.errors import ApiError, GatewayError, bad_answer
from sseproxy.core.jsontext import Json, as_object
from sseproxy.core.record import Tokens
from sseproxy.formats.failures import read_failure
from sseproxy.formats.interfaces import Signal
from sseproxy.formats.outcome import CLOSING_EVENTS
from sseproxy.formats.sequencer import MISSHAPEN
from sseproxy.framing.frame import DONE as SENTINEL
from sseproxy.framing.frame import Frame, Piece, Shape
from sseproxy.gate.converters import Converter, ReplyPlan, unreadable
from sseproxy.gate.stream import ClientStream
from sseproxy.gate.table import DONE, END, FAIL, FINISHING, OPENING, OUTPUT, TABLE, WAITING

_PADDING = (None, b"null", b'""', b"[]")
_FINISH = Signal.FINISH


class Gate:
    def __init__(self, plan: ReplyPlan, stream: ClientStream) -> None:
        self.plan, self.stream = plan, stream
        self.state = WAITING
        self.error: ApiError | None = None
        self.outputs = 0  # counts the frames that held output
        self.output_bytes = 0
        self.classifier = plan.classifier(plan)
        self.repairs = self.classifier.repairs
        self._deframer = plan.deframer(plan.max_event_bytes)
        self._converter: Converter | None = None
        stream.new_attempt(self.classifier)

    @property
    def running(self) -> bool:
        return self.state in TABLE

    @property
    def stopped_early(self) -> bool:
        """The answer was ended here, before the provider had finished."""
        return bool(self._converter and self._converter.stopped)

    @property
    def tokens(self) -> Tokens | None:
        return self.classifier.tokens

    @property
    def dropped(self) -> list[str]:
        """What the reply held and the client's format could not carry."""
        return self._converter.dropped if self._converter else []

    def feed(self, piece: Piece) -> None:
        try:
            self._take(self._deframer.feed(piece))
        except ApiError as fault:
            self._step(Signal.BREAK, cause=fault)

    def close(self, cause: ApiError | None = None) -> None:
        """Nothing more will come: the provider closed, or `cause` happened."""
        if isinstance(cause, GatewayError):  # the gateway stopped reading, so half a body is not the provider's fault
            self._step(Signal.BREAK, cause=cause)
            return
        frames = [frame for frame in self._deframer.flush() if frame.raw or not cause]
        if self._deframer.repair:
            self._repair(self._deframer.repair)
        self._take(iter(frames))
        broke_off = cause or self._deframer.repair == "partial_frame_dropped"
        self._step(Signal.BREAK if broke_off else Signal.CLOSE, cause=cause)

    def refuse(self, error: ApiError) -> None:
        """The provider answered with an HTTP error."""
        self._step(Signal.ERROR, cause=error)

    def _take(self, frames: Iterator[Frame]) -> None:
        for frame in frames:
            if self.state not in TABLE:
                if frame.data and self.state is DONE:
                    self._repair("extra_terminator_dropped" if frame.data == SENTINEL else "frame_after_end_dropped")
                continue
            data = as_object(frame.data) if frame.data else None
            try:
                signal = self._signal(frame, data)
            except MISSHAPEN:
                self._step(Signal.BREAK, cause=unreadable(self.plan, frame))
            else:
                self._step(signal, frame, data)

    def _signal(self, frame: Frame, data: Json | None) -> Signal:
        if data is not None and frame.shape is Shape.BODY:
            signal = self.classifier.body(data)
            return Signal.ERROR if signal is Signal.END else signal
        if data is not None:
            signal = self.classifier.frame(data)
            return Signal.ERROR if frame.name == b"error" else signal
        if frame.data == SENTINEL:
            return self._signal_of_done()
        if frame.shape is Shape.BYTES:
            return Signal.MORE  # raw bytes have no terminator, so only a clean close completes them
        if frame.shape is Shape.BRACKET:
            return Signal.CLOSE
        if frame.name == b"error":
            return Signal.ERROR
        if frame.data in _PADDING or frame.name == b"ping":
            return Signal.OPENING
        raise ValueError("not a JSON object")

    def _signal_of_done(self) -> Signal:
        """A gateway in front of the provider may put [DONE] on a broken stream."""
        if not self.classifier.ends_on_done:
            return Signal.STRAY
        is_cut = self.plan.gives_reasons and not self.tokens and self.classifier.missing_finish()
        return Signal.BREAK if is_cut else Signal.END

    def _step(
        self, signal: Signal, frame: Frame | None = None, data: Json | None = None, cause: ApiError | None = None
    ) -> None:
        if not (row := TABLE.get(self.state)):
            return
        action, state = row[signal]
        try:
            if frame and action is OUTPUT:
                converter = self._converter or self._choose_converter()
                self._output(signal, frame, data, converter)
                if converter.stopped:
                    self.stream.end(converter.end(None, None))
                    state = DONE
            elif frame and action is OPENING:
                self._open(frame, data)
            elif action is END:
                self._end(signal, frame, data)
            elif action is FAIL:
                self.error = cause or self._failure(signal, frame)
                self.error.__traceback__ = self.error.__context__ = None  # their frames hold this gate in a cycle
            elif frame:
                self._note_stray(frame)
        except ApiError as error:
            self._step(Signal.ERROR, cause=error)
        else:
            self.state = state

    def _choose_converter(self) -> Converter:
        plan, shape = self.plan, self._deframer.shape
        if shape is Shape.ELEMENT and not plan.upstream.wire.streams_arrays:
            raise bad_answer("answered with a JSON array, which its format does not have")
        self._converter = plan.converter(plan, shape)(plan, self.classifier, self.stream.writer)
        got_stream = shape is not Shape.BODY
        if shape is not Shape.BYTES and got_stream != plan.asked_stream:
            self._repair("json_instead_of_stream" if plan.asked_stream else "stream_instead_of_json")
        return self._converter

    def _output(self, signal: Signal, frame: Frame, data: Json | None, converter: Converter) -> None:
        self.outputs += 1
        self.output_bytes += len(frame.raw)
        written, said, is_finish = converter.convert(frame, data), self.plan.transcript, signal is _FINISH
        if said and said.is_blank and said.stays_blank(is_finish or (data or {}).get("type") in CLOSING_EVENTS):
            self.stream.opening(written)
        elif is_finish:
            self.stream.finish(written)
        else:
            self.stream.output(written)

    def _open(self, frame: Frame, data: Json | None) -> None:
        converter = self._converter or self._choose_converter()
        self.stream.opening(converter.convert(frame, data))
        if self.state is WAITING and self.stream.held_bytes > self.plan.max_event_bytes:
            raise bad_answer(f"sent more than max_event_bytes ({self.plan.max_event_bytes}) before any output")

    def _end(self, signal: Signal, frame: Frame | None, data: Json | None) -> None:
        converter = self._converter or self._choose_converter()
        if frame and frame.shape is Shape.BODY:
            self.output_bytes += len(frame.raw)
        if frame and signal is Signal.STRAY:
            self._note_stray(frame)
            frame = data = None
        if not frame and (self._deframer.shape is Shape.ELEMENT or not self.classifier.ends_on_close):
            self._repair("terminator_added")
        elif signal is Signal.END and self.state is not FINISHING and self.classifier.missing_finish():
            self._repair("finish_reason_added")
        self.stream.end(converter.end(frame, data))

    def _failure(self, signal: Signal, frame: Frame | None) -> ApiError:
        if frame and signal is Signal.ERROR:
            return read_failure(self.plan.upstream.wire, frame.data or b"")
        if self.state is WAITING:
            return bad_answer("ended its answer before any output")
        return bad_answer("closed the stream before the answer was complete")

    def _note_stray(self, frame: Frame) -> None:
        self._repair("foreign_done_dropped" if frame.data == SENTINEL else "extra_terminator_dropped")

    def _repair(self, name: str) -> None:
        if name not in self.repairs:
            self.repairs.append(name)
