"""Decides whether and where an answer that broke off goes on. It reads only what the client's stream has said."""

from collections import deque
from collections.abc import Sequence

from sseproxy.core.errors import CallerError, ProviderError
from sseproxy.engine.backends import Backends
from sseproxy.engine.calls import call_target, note_health
from sseproxy.engine.echo import Departed
from sseproxy.engine.exchange import Answer, Exchange
from sseproxy.engine.outbound import Variation
from sseproxy.engine.outcome import Outcome
from sseproxy.engine.resume import further_request
from sseproxy.formats.interfaces import ClientRequest, Format
from sseproxy.formats.sequencer import MISSHAPEN
from sseproxy.formats.splicing import Splicer
from sseproxy.gate.stream import ClientStream, HeldStream, LiveStream
from sseproxy.providers.profiles import profile_for
from sseproxy.routing.router import Route, Target


def stream_for(route: Route, usual: ClientStream, limit: int) -> ClientStream:
    client, asked = usual.client, usual.asked
    if route.on_cut == "error" or not (route.max_resumes and asked.stream and asked.operation == "generate"):
        return usual
    if route.on_cut == "continue" and asked.choices == 1 and not _is_constrained(client, asked):
        return LiveStream(client, asked, limit)
    return HeldStream(client, asked, limit)


def resume(exchange: Exchange, backends: Backends, cut: Outcome, targets: Sequence[Target], tries: int) -> Answer:
    """Further attempts, on `targets` in turn. If none ends whole, the first failure is the one that is raised."""
    turn, may_prefill = deque(targets), True
    while tries and turn and exchange.stream.may_resume:
        target = turn[0]
        try:
            variation, repair = _further(exchange, cut, target, may_prefill)
            attempt = call_target(exchange, backends, target, final=False, variation=variation)
        except _CannotGoOn:
            break
        except CallerError:  # its format cannot express the request
            turn.popleft()
            continue
        exchange.resumed(repair)
        outcome = yield from attempt
        if not isinstance(error := outcome.error, Departed):
            note_health(backends, target, outcome)
        if not error:
            return
        tries -= 1
        if isinstance(error, ProviderError):
            turn.rotate(-1)
        elif variation and variation.amend and outcome.status in (400, 422):
            may_prefill = False  # its profile was wrong about that
        else:
            break
    assert cut.error
    raise cut.error


class _CannotGoOn(Exception):
    pass


def _further(exchange: Exchange, cut: Outcome, target: Target, may_prefill: bool) -> tuple[Variation | None, str]:
    stream = exchange.stream
    if not (isinstance(stream, LiveStream) and stream.begun):
        return None, "restarted"
    if not (said := said_so_far(stream)):
        raise _CannotGoOn
    prefill = profile_for(target.provider, target.model).prefill if may_prefill else "no"
    try:
        variation = further_request(exchange.asked, said, prefill, cut.tokens)
    except MISSHAPEN:  # in passthrough, nothing has checked the request
        raise _CannotGoOn from None
    return variation, "continued" if any(said.texts) else "restarted"


def said_so_far(stream: LiveStream) -> Splicer | None:
    """None if the client has anything that cannot be continued safely, such as events in an odd shape."""
    try:
        said = stream.said()
    except MISSHAPEN:
        return None
    is_text = all(isinstance(each, str) for each in said.texts + said.thoughts)
    if not (said.can_go_on and is_text):
        return None
    ends_in_half_a_character = "\ud800" <= "".join(said.texts)[-1:] <= "\udbff"
    return None if ends_in_half_a_character else said


def _is_constrained(client: Format, asked: ClientRequest) -> bool:
    try:
        return not client.splicer or client.splicer.is_constrained(asked.fields)
    except MISSHAPEN:  # the provider will say what is wrong with it
        return True
