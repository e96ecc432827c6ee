"""The engine: steps that wrap one another around whatever gives the answer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sseproxy.core.record import Record
from sseproxy.engine.call import Call
from sseproxy.engine.reply import Reply, as_api_error, refusal

# `next` never raises: an inner step's refusal comes back as a reply, so that each outer step can clean up after it.
Next = Callable[[Call], Reply]

# A step may refuse the call by raising, answer it, pass on another, or add to the reply that `next` returns.
Step = Callable[[Call, Next], Reply]

Sink = Callable[[Record], object]


class Engine:
    def __init__(self, steps: Sequence[Step | None], answer: Next) -> None:
        self._first = chained(steps, answer)

    def open(self, call: Call) -> Reply:
        """Returns once the status is known. The caller must close the reply."""
        reply = self._first(call)
        reply.begin()
        return reply


def chained(steps: Sequence[Step | None], answer: Next) -> Next:
    """None stands for a step that is not configured."""
    first = partial(_run, lambda call, _: answer(call), answer)
    for step in reversed(steps):
        if step:
            first = partial(_run, step, first)
    return first


def report(sinks: Sequence[Sink], call: Call, next: Next) -> Reply:
    reply = next(call)
    reply.on_record += sinks
    return reply


def _run(step: Step, next: Next, call: Call) -> Reply:
    try:
        return step(call, next)
    except Exception as error:
        return refusal(call, as_api_error(error, call))
    except BaseException as interruption:  # such as SystemExit in a hook, which goes on once all is cleaned up
        return Reply(call, _raising(interruption))


def _raising(interruption: BaseException) -> Iterator[bytes]:
    yield from ()
    raise interruption
