"""Every way in which an answer can go on or end, as one table."""

from enum import IntEnum, auto

from sseproxy.formats.base import Signal


class State(IntEnum):
    HOLDING = auto()  # no output yet, so the client has been promised nothing
    OPEN = auto()  # output has come, and the answer is not complete
    FINISHING = auto()  # the answer is complete; usage or a terminator may still come
    DONE = auto()
    FAILED = auto()
    REJECTED = auto()  # failed before any output
    ABANDONED = auto()


class Action(IntEnum):
    HOLD = auto()  # keep the frame until there is output
    CARRY = auto()  # pass the frame on, after any that were held
    DROP = auto()
    END = auto()  # write the success ending
    FAIL = auto()  # note the error; see Gate.error_ending


HOLDING, OPEN, FINISHING, DONE, FAILED, REJECTED, ABANDONED = State
HOLD, CARRY, DROP, END, FAIL = Action

# A state that has no row is final: whatever still comes is dropped.
TABLE: dict[State, dict[Signal, tuple[Action, State]]] = {
    HOLDING: {
        Signal.OPENING: (HOLD, HOLDING),
        Signal.OUTPUT: (CARRY, OPEN),
        Signal.FINISH: (CARRY, FINISHING),  # an empty answer with a reason is an answer
        Signal.LAST: (END, DONE),
        Signal.END: (FAIL, REJECTED),  # a terminator alone is not
        Signal.STRAY: (DROP, HOLDING),
        Signal.ERROR: (FAIL, REJECTED),
        Signal.CLOSE: (FAIL, REJECTED),
        Signal.LEAVE: (DROP, ABANDONED),
    },
    OPEN: {
        Signal.OPENING: (CARRY, OPEN),
        Signal.OUTPUT: (CARRY, OPEN),
        Signal.FINISH: (CARRY, FINISHING),
        Signal.LAST: (END, DONE),
        Signal.END: (END, DONE),  # the format's own terminator vouches for the output before it
        Signal.STRAY: (DROP, OPEN),  # a foreign one does not: gateways append it to cut streams too
        Signal.ERROR: (FAIL, FAILED),
        Signal.CLOSE: (FAIL, FAILED),  # a cut answer never looks finished
        Signal.LEAVE: (DROP, ABANDONED),
    },
    FINISHING: {
        Signal.OPENING: (CARRY, FINISHING),
        Signal.OUTPUT: (CARRY, OPEN),  # another choice has begun
        Signal.FINISH: (CARRY, FINISHING),
        Signal.LAST: (END, DONE),
        Signal.END: (END, DONE),
        Signal.STRAY: (END, DONE),
        Signal.ERROR: (FAIL, FAILED),
        Signal.CLOSE: (END, DONE),  # only the terminator is missing
        Signal.LEAVE: (DROP, ABANDONED),
    },
}
