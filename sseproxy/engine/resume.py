"""The request that asks a target for the rest of an answer."""

import re
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from sseproxy.core.jsontext import Json, dumps
from sseproxy.core.record import Tokens
from sseproxy.engine.echo import CLOSING_TAG, MIN_ECHO, OPENING_TAG, Before, Seam, whole_characters
from sseproxy.engine.outbound import Variation
from sseproxy.formats.interfaces import ClientRequest, plain
from sseproxy.formats.splicing import Splicer
from sseproxy.translate.estimate import BYTES_PER_TOKEN

# Repeating a few words carries the model over the seam, even inside a word. The repeat is then trimmed.
INSTRUCTION = (
    "Your reply was cut off. Write the rest of it, in the same language and style, with no comment on the cut. "
    "Begin by repeating its last words exactly as they stand between these tags, without the tags, "
    "and carry straight on.\n"
)
_MAX_LAST_WORDS = 200


def further_request(asked: ClientRequest, said: Splicer, prefill: str, first_tokens: Tokens | None) -> Variation:
    """`prefill` is how the target takes up a reply that has been begun for it, as in its profile."""
    text = whole_characters("".join(said.texts))
    used = _tokens_in(text)
    words = text.rstrip()
    if plain(asked.fields.get("tools")) or said.wants_reasoning(asked.fields):
        prefill = "no"  # with either, some targets refuse a prefill and others write prose in place of a call
    asked_for = _last_words(text) if words and prefill == "no" else ""
    if asked_for:
        asked = _changed(
            asked, said.extended(asked.fields, text, INSTRUCTION + OPENING_TAG + asked_for + CLOSING_TAG, used)
        )
    elif words:
        asked = _changed(asked, said.extended(asked.fields, words, None, used))  # a last space would be refused
    before = Before(
        text=text if words else "",
        asked_for=asked_for,
        withheld="" if asked_for else text[len(words) :],
        # Reasoning behind a hidden message is bound to it, and its provider would refuse it on the next turn.
        keeps_reasoning=not (words or said.signed),
        first_tokens=first_tokens,
        output_tokens=used + _tokens_in("".join(said.thoughts)),
    )
    is_prefill = bool(words) and not asked_for
    return Variation(
        asked=asked, amend=partial(_flagged, prefill) if is_prefill else None, editor=partial(Seam, before)
    )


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
    return -(-len(text.encode(errors="surrogatepass")) // BYTES_PER_TOKEN)
