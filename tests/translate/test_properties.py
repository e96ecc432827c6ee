"""For generated conversations and replies, in every pair of formats."""

import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import answers
from tests.support.questions import PAIRS
from tests.support.reader import assert_same
from tests.translate.rig import through
from tests.translate.transcripts import PDF, PNG, Called, Returned, Said, System, User, heard, spell

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    phases=[Phase.generate],  # shrinking across whole gateways takes minutes
    suppress_health_check=list(HealthCheck),
)
EVERY_PAIR = pytest.mark.parametrize(("client", "provider"), PAIRS)

AWKWARD = ["data: [DONE]\n\n", "event: error\n", '"}}', "\\", "é北🙂", "\u2028", "\r\n", " ", "\x00"]
texts = st.text(min_size=1, max_size=8) | st.sampled_from(AWKWARD)
words = texts.filter(str.strip)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
keys = st.sampled_from(["type", "snake_case", "parts", "error", ""]) | texts
arguments = st.dictionaries(
    keys, scalars | st.lists(scalars, max_size=2) | st.dictionaries(keys, scalars, max_size=2), max_size=3
)
calls = st.lists(st.tuples(st.sampled_from(["weather", "clock"]), arguments), max_size=3)


@st.composite
def conversations(draw):
    items = [*map(System, draw(st.lists(words, max_size=1))), User(draw(words))]
    items += draw(st.lists(st.sampled_from([PNG, PDF]), max_size=2))
    for turn, step in enumerate(draw(st.lists(calls, max_size=3))):
        called = [Called(f"call_{turn}_{index}", *call) for index, call in enumerate(step)]
        items += [Said(draw(words))] if not called or draw(st.booleans()) else []
        items += called + [Returned(call.id, draw(words)) for call in called]
        items += [User(draw(words))] if not called or draw(st.booleans()) else []
    return items


@st.composite
def replies(draw):
    called = tuple(answers.Call(f"call_{index}", *call) for index, call in enumerate(draw(calls)))
    # Before a token limit, a streamed call without arguments cannot be told from one that was cut.
    limited = ["length"] if all(call.arguments for call in called) else []
    stop = draw(st.sampled_from(["calls" if called else "end", *limited, "filtered"]))
    fresh, cached, said, reasoned = draw(st.tuples(*[st.integers(0, 10**6)] * 4))
    # Anthropic's message_start already counts one output token, which a later zero does not erase.
    usage = answers.Usage(1 + fresh + cached, 1 + said + reasoned, cached, reasoned)
    return answers.Answer(tuple(draw(st.lists(texts, max_size=4))), draw(st.just("") | texts), called, stop, usage)


@EVERY_PAIR
@SEEDED
@given(conversations())
def test_a_conversation_arrives_as_it_was(client, provider, items):
    assert heard(provider, through(client, provider, spell(client, items)).sent) == items


def lasting(trip):
    """The body without what differs from one request to the next, or between two spellings of the same arguments."""

    def settled(fields):
        if isinstance(fields.get("arguments"), str):
            fields["arguments"] = json.loads(fields["arguments"])
        return {name: value for name, value in fields.items() if name not in ("created", "created_at")}

    return json.loads(trip.body.replace(trip.record.id.encode(), b""), object_hook=settled)


@EVERY_PAIR
@SEEDED
@given(replies())
def test_a_reply_survives_and_its_folded_stream_equals_its_json(client, provider, answer):
    whole = through(client, provider, reply=answer)
    folded = through(client, provider, reply=answer, force_stream=True)
    streamed = through(client, provider, reply=answer, stream=True)
    unfolded = through(client, provider, reply=answers.body(provider, answer), stream=True)
    for trip in (whole, folded, streamed, unfolded):
        assert_same(trip.result, answer)
        assert trip.record.attempts[-1].tokens == whole.record.attempts[-1].tokens
    if client == provider:  # one is the provider's own bytes
        assert folded.result == whole.result
    else:
        assert lasting(folded) == lasting(whole)
