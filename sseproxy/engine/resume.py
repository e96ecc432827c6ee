"""`on_cut`: whether an answer that broke off can go on, and the request that asks a target for the rest."""

import re
from contextlib import suppress
from functools import partial
from math import ceil

from msgspec import Raw
from msgspec.structs import replace

from sseproxy.core.jsontext import Json, dumps
from sseproxy.core.record import Tokens
from sseproxy.engine.call import Call
from sseproxy.engine.echo import MIN_ECHO, Before, Continuation, hidden_message, whole_characters
from sseproxy.engine.outbound import Variation
from sseproxy.engine.recording import Outcome
from sseproxy.formats.interfaces import ClientRequest, plain
from sseproxy.formats.sequencer import MISSHAPEN
from sseproxy.formats.splicing import Splicer
from sseproxy.gate.stream import ClientStream, HeldStream, LiveStream
from sseproxy.providers.profiles import profile_for
from sseproxy.routing.router import Route, Target
from sseproxy.translate.demands import is_constrained
from sseproxy.translate.estimate import BYTES_PER_TOKEN

_MAX_LAST_WORDS = 200
_STOPS = ".!?…。！？।؟"  # noqa: RUF001
_AFTER_A_STOP = "\"')]*_”’»」』）"  # noqa: RUF001


def stream_for(call: Call, route: Route) -> ClientStream:
    client, asked, limit = call.client, call.asked, call.server.max_folded_bytes
    if route.on_cut == "error" or not (route.max_resumes and asked.stream and call.operation.can_resume):
        return ClientStream(client, asked)
    if route.on_cut == "continue" and asked.choices == 1 and not is_constrained(client, asked.fields):
        return LiveStream(client, asked, limit)
    return HeldStream(client, asked, limit)


def after_cut(call: Call, stream: ClientStream, cut: Outcome, target: Target, may_prefill: bool) -> Variation:
    """What a further attempt asks. Raises the cut's own error if what the client has cannot be continued."""
    if not (isinstance(stream, LiveStream) and stream.begun):
        return Variation(call.asked, repair="restarted")
    prefill = profile_for(target.provider, target.model).prefill if may_prefill else "no"
    if said := said_so_far(stream):
        with suppress(*MISSHAPEN):  # in passthrough, nothing has checked the request
            variation = further_request(call.asked, said, prefill, cut.tokens, is_flawed=bool(cut.flaw))
            return replace(variation, repair="continued" if any(said.texts) else "restarted")
    assert cut.error
    raise cut.error


def can_go_on(stream: ClientStream) -> bool:
    """Whether a further attempt could write the rest of what the client has."""
    return isinstance(stream, LiveStream) and stream.may_resume and said_so_far(stream) is not None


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


def further_request(
    asked: ClientRequest, said: Splicer, prefill: str, first_tokens: Tokens | None, *, is_flawed: bool = False
) -> Variation:
    """`prefill` is how the target takes up a reply that has been begun for it, as in its profile."""
    text = whole_characters("".join(said.texts))
    used = _tokens_in(text)
    words = text.rstrip()
    if plain(asked.fields.get("tools")) or said.wants_reasoning(asked.fields):
        prefill = "no"  # with either, some targets refuse a prefill and others write prose in place of a call
    asked_for = _last_words(text) if words and prefill == "no" else ""
    if asked_for:
        asked = _changed(asked, said.extended(asked.fields, text, hidden_message(asked_for), used))
    elif words:
        asked = _changed(asked, said.extended(asked.fields, words, None, used))  # a last space would be refused
    before = Before(
        text=text if words else "",
        asked_for=asked_for,
        may_be_whole=not is_flawed and _ends_as_an_answer(words),
        withheld="" if asked_for else text[len(words) :],
        # Reasoning behind a hidden message is bound to it, and its provider would refuse it on the next turn.
        keeps_reasoning=not (words or said.signed),
        first_tokens=first_tokens,
        output_tokens=used + _tokens_in("".join(said.thoughts)),
    )
    is_prefill = bool(words) and not asked_for
    return Variation(
        asked=asked, amend=partial(_flagged, prefill) if is_prefill else None, editor=partial(Continuation, before)
    )


def _ends_as_an_answer(words: str) -> bool:
    """On a full stop or the like, or on a closed code block. The number of a list's item is no sentence."""
    last_line = words.rpartition("\n")[2].strip()
    if words.count("```") % 2 or re.fullmatch(r"\d+\.", last_line):
        return False
    return last_line.endswith("```") or last_line.rstrip(_AFTER_A_STOP).endswith(tuple(_STOPS))


def _last_words(text: str) -> str:
    """Long enough to be told from new text, and from a word's start if there is one near."""
    end = text[-_MAX_LAST_WORDS:]
    starts = [word.start() for word in re.finditer(r"(?<=\s)\S", end) if len(end) - word.start() >= 2 * MIN_ECHO]
    return end[starts[-1] :] if starts else end[-4 * MIN_ECHO :]


def _changed(asked: ClientRequest, changes: Json) -> ClientRequest:
    fields = {name: value for name, value in asked.fields.items() if name not in changes}
    return replace(asked, fields=fields | {name: Raw(dumps(new)) for name, new in changes.items() if new is not None})


def _flagged(prefill: str, body: Json) -> Json:
    if prefill == "continue_final_message":
        return body | {"continue_final_message": True, "add_generation_prompt": False}
    if prefill in ("prefix", "partial") and "messages" in body:
        *earlier, last = plain(body["messages"])
        return body | {"messages": [*earlier, last | {prefill: True}]}
    return body


def _tokens_in(text: str) -> int:
    """A provider that was cut off has reported none."""
    return ceil(len(text.encode(errors="surrogatepass")) / BYTES_PER_TOKEN)
