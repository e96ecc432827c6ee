"""What the gateway does to a reply in the provider's place: stop sequences, think tags and fresh call ids."""

import random

import pytest

from sseproxy.core.events import BlockEnd, BlockStart, Delta
from sseproxy.core.model import Text, Thinking
from sseproxy.translate.editors import Stops, ThinkTags
from tests.translate.rig import STOP, chat_call, chunk, completion, having, message, others, response, through
from tests.translate.test_parameters import generation
from tests.translate.transcripts import Called, Returned, User, spell


def edited(editor, text, rng):
    """The blocks that come out for a text in random pieces. Their deltas must add up to them."""
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    blocks, deltas = [], None
    for given in [BlockStart(Text()), *map(Delta, filter(None, pieces)), BlockEnd(Text(text=text))]:
        for event in editor.edit(given):
            assert (deltas is None) == isinstance(event, BlockStart)
            if isinstance(event, BlockEnd):
                assert "".join(deltas) == event.part.text
                blocks.append((type(event.part), event.part.text))
            deltas = [*deltas, event.text] if isinstance(event, Delta) else [] if deltas is None else None
    assert deltas is None
    return blocks


def test_a_text_stops_at_the_same_place_however_it_is_cut():
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=rng.randint(1, 14)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        ends = (
            end - len(s) for end in range(len(text) + 1) for s in sorted(stops, key=len)[::-1] if text[:end].endswith(s)
        )
        assert edited(Stops(stops), text, rng) == [(Text, text[: next(ends, None)])]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", others("responses"))
def test_responses_gets_its_stop_sequences_applied(client, stream):
    fields = {"openai": {"stop": "END"}, "anthropic": {"stop_sequences": ["END"]}}.get(client)
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One END two"}]}
    late_call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    trip = through(
        client, "responses", fields or generation(stopSequences=["END"]), response(said, late_call), stream=stream
    )
    assert trip.result.text == "One " and not trip.result.error and b"weather" not in trip.body
    assert b"END" not in trip.calls[0].body
    assert client != "anthropic" or b'"stop_sequence":"END"' in trip.body


def test_more_sequences_than_chat_takes_are_applied_across_deltas_but_not_to_reasoning():
    reply = [chunk(reasoning_content="END"), chunk(content="One E"), chunk(content="ND two"), STOP]
    trip = through("anthropic", "openai", {"stop_sequences": ["END", *"12345"]}, reply, stream=True)
    assert "stop" not in trip.sent and trip.result.text == "One " and "END" in having(trip.events, "thinking")


def test_a_blank_sequence_is_not_sent_to_claude():
    trip = through("openai", "anthropic", {"stop": "\n"}, message({"type": "text", "text": "One\nTwo"}))
    assert "stop_sequences" not in trip.sent and trip.result.text == "One"


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("<think>a < b</think>\n\nNine.", [(Thinking, "a < b"), (Text, "Nine.")]),
        ("\n <think></th</think>x <think>", [(Thinking, "</th"), (Text, "x <think>")]),
        ("<think>cut </thi", [(Thinking, "cut </thi")]),
        ("<think>a</think>\n", [(Thinking, "a")]),
        (" <thin air", [(Text, " <thin air")]),
        (" <thi", [(Text, " <thi")]),
        ("Use <think>a</think>", [(Text, "Use <think>a</think>")]),
    ],
)
def test_only_a_leading_tag_holds_reasoning(text, blocks):
    rng = random.Random(2)
    for _ in range(100):
        assert edited(ThinkTags("p"), text, rng) == blocks


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", others("openai"))
def test_think_tags_are_a_providers_setting(client, stream):
    reply = completion(content="<think>Hm.</think>Nine.")
    trip = through(client, "openai", reply=reply, stream=stream, think_tags=True)
    assert trip.result.text == "Nine." and b"Hm." in trip.body
    assert through(client, "openai", reply=reply, stream=stream).result.text.startswith("<think>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", others("openai"))
def test_a_new_call_never_has_the_id_of_a_past_one(client, stream):
    past = spell(client, [User("Go."), Called("call_0", "weather", {}), Returned("call_0", "cold")])
    reply = completion("tool_calls", tool_calls=[chat_call("{}", id) for id in ("call_0", "call_1", "other")])
    trip = through(client, "openai", past, reply, stream=stream)
    ids = [call.id for call in trip.result.calls]
    assert len({*ids, "call_0"}) == 4 and ids[-1] == "other"
