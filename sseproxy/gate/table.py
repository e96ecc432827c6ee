"""Every way in which an attempt can go on or end, and the repairs that its record can name."""

from enum import IntEnum, auto

from sseproxy.formats.interfaces import Signal


class State(IntEnum):
    WAITING = auto()  # no output yet
    OPEN = auto()  # output has come, and the answer is not complete
    FINISHING = auto()  # the answer is complete; usage or a terminator may still come
    REOPENED = auto()  # output went on after a finish reason, so that reason proves nothing
    DONE = auto()
    FAILED = auto()


class Action(IntEnum):
    OPENING = auto()  # give the frame to the client's stream, which holds it until there is output
    OUTPUT = auto()  # give it as output
    DROP = auto()
    END = auto()  # give the success ending
    FAIL = auto()  # note the error; the attempt loop says what follows


WAITING, OPEN, FINISHING, REOPENED, DONE, FAILED = State
OPENING, OUTPUT, DROP, END, FAIL = Action

# A state that has no row is final: whatever still comes is dropped.
TABLE: dict[State, dict[Signal, tuple[Action, State]]] = {
    WAITING: {
        Signal.OPENING: (OPENING, WAITING),
        Signal.OUTPUT: (OUTPUT, OPEN),
        Signal.MORE: (OUTPUT, REOPENED),
        Signal.FINISH: (OUTPUT, FINISHING),  # an empty answer with a reason is an answer
        Signal.LAST: (END, DONE),
        Signal.END: (FAIL, FAILED),  # a terminator alone is not
        Signal.STRAY: (DROP, WAITING),
        Signal.ERROR: (FAIL, FAILED),
        Signal.CLOSE: (FAIL, FAILED),
        Signal.BREAK: (FAIL, FAILED),
    },
    OPEN: {
        Signal.OPENING: (OPENING, OPEN),
        Signal.OUTPUT: (OUTPUT, OPEN),
        Signal.MORE: (OUTPUT, REOPENED),
        Signal.FINISH: (OUTPUT, FINISHING),
        Signal.LAST: (END, DONE),
        Signal.END: (END, DONE),  # the format's own terminator vouches for the output before it
        Signal.STRAY: (DROP, OPEN),  # a foreign one does not: gateways append it to cut streams too
        Signal.ERROR: (FAIL, FAILED),
        Signal.CLOSE: (FAIL, FAILED),  # a cut answer never looks finished
        Signal.BREAK: (FAIL, FAILED),
    },
    FINISHING: {
        Signal.OPENING: (OPENING, FINISHING),
        Signal.OUTPUT: (OUTPUT, OPEN),  # another choice has begun
        Signal.MORE: (OUTPUT, REOPENED),
        Signal.FINISH: (OUTPUT, FINISHING),
        Signal.LAST: (END, DONE),
        Signal.END: (END, DONE),
        Signal.STRAY: (END, DONE),
        Signal.ERROR: (FAIL, FAILED),
        Signal.CLOSE: (END, DONE),  # only the terminator is missing
        Signal.BREAK: (END, DONE),
    },
    REOPENED: {
        Signal.OPENING: (OPENING, REOPENED),
        Signal.OUTPUT: (OUTPUT, REOPENED),
        Signal.MORE: (OUTPUT, REOPENED),
        Signal.FINISH: (OUTPUT, REOPENED),
        Signal.LAST: (END, DONE),
        Signal.END: (END, DONE),
        Signal.STRAY: (DROP, REOPENED),
        Signal.ERROR: (FAIL, FAILED),
        Signal.CLOSE: (END, DONE),
        Signal.BREAK: (FAIL, FAILED),
    },
}


REPAIRS = {
    "terminator_added": "The answer was complete, but the provider did not end the stream.",
    "finish_reason_added": "The provider sent [DONE] without a finish_reason, which clients need.",
    "unknown_finish_reason": "The provider's finish_reason is not a known one, and was taken for a normal stop.",
    "repeated_arguments_dropped": "The provider sent a tool call's arguments, or their beginning, more than once.",
    "extra_terminator_dropped": "The provider ended the stream more than once.",
    "foreign_done_dropped": "The provider sent [DONE] in a format that does not end on it.",
    "frame_after_end_dropped": "The provider went on after the end of the stream.",
    "last_frame_closed": "The last frame was whole, but lacked its blank line.",
    "partial_frame_dropped": "The stream stopped in the middle of a frame.",
    "done_after_json_dropped": "The provider put [DONE] after a JSON body.",
    "continued": "The answer broke off, and a further attempt wrote the rest.",
    "restarted": "The answer broke off before the client had any text, and a further attempt gave it whole.",
    "asked_again": "The answer was flawed, and a further attempt gave another before the client had any of it.",
    "json_unfenced": "The model put a code fence around its JSON output.",
    "call_mended": "The model misspelled a tool's name, or put a free text under another key.",
    "text_became_call": "The model wrote a call as text, and `text_calls` made a call of it.",
    "stream_instead_of_json": "The provider streamed unasked, so one body was folded from its stream.",
    "json_instead_of_stream": "The provider did not stream when asked, so its body was used whole.",
}
