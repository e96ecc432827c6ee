"""What real servers add to a reply or rename in it, and values of a type that no server should send."""

import copy
import json
import random
from dataclasses import replace

import pytest

from sseproxy.core.errors import ProviderError
from sseproxy.core.record import Tokens
from sseproxy.formats import registry
from sseproxy.formats.sequencer import Sequencer
from tests.gate.harness import gate_alone, new_gate, writes
from tests.support import answers, reader
from tests.support.questions import FORMATS
from tests.support.reader import assert_same
from tests.translate.rig import STOP, chunk, completion, response, through, values
from tests.translate.searched import SEARCHED

RICH = replace(answers.CALLS, reasoning="Hm.")


def rich(provider):
    """As a body and as a stream."""
    events = reader.events(b"".join(answers.stream(provider, RICH).whole))
    return json.loads(answers.body(provider, RICH)), [json.loads(data) for _, data in events if data != "[DONE]"]


def spelled(reply):
    if isinstance(reply, dict):
        return [json.dumps(reply).encode()]
    return [b"data: %b\n\n" % json.dumps(event).encode() for event in reply]


OPTIONAL = {
    "openai": "x_groq usage error message detail citations search_results timings function_call tool_calls custom "
    "reasoning reasoning_details annotations audio refusal content native_finish_reason prompt_tokens_details cost",
    "responses": "error item part item_id delta usage annotations phase namespace incomplete_details action summary",
    "anthropic": "error usage delta citations iterations cache_creation server_tool_use stop_reason",
    "gemini": "error response promptFeedback usageMetadata groundingMetadata citationMetadata functionCall text "
    "inlineData thoughtSignature partialArgs finishReason promptTokensDetails",
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", FORMATS)
def test_null_fields_and_null_list_entries_change_nothing(provider, stream):
    reply = rich(provider)[stream]
    for node in list(values(reply)):
        if isinstance(node, dict) and not node.keys() & {"city", "zone"} and node:
            node.update(dict.fromkeys(OPTIONAL[provider].split()) | node)
        elif isinstance(node, list) and node is not reply:
            node.append(None)
    for client in FORMATS:
        run = gate_alone(provider, spelled(reply), client, stream=stream, wants_usage=True)
        if client == provider:
            assert run.body.startswith(b"".join(spelled(reply)))
        else:
            assert_same(run.read(), RICH)


ODD = [None, True, -1, 1.5, 10**30, "", "x", [], [1], [[]], ["x"], {}, {"type": []}, [{"type": {}}]]


@pytest.mark.parametrize("provider", FORMATS)
def test_a_value_of_any_type_anywhere_is_passed_over_or_blamed_on_the_provider(provider):
    """An exception from a writer would count as the gateway's own bug."""
    chance = random.Random(provider)
    samples = [*rich(provider), *SEARCHED[provider]]
    for _ in range(1500):
        reply = copy.deepcopy(chance.choice(samples))
        node = chance.choice([each for each in values(reply) if each and isinstance(each, dict | list)])
        node[chance.choice(list(node)) if isinstance(node, dict) else 0] = chance.choice(ODD)
        gate = new_gate(provider, chance.choice(FORMATS), stream=chance.random() < 0.5)
        written = b"".join(writes(gate, spelled(reply)))
        assert isinstance(gate.error, ProviderError) if gate.error else written, reply


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning_text": "Hm."},
        {"thinking": "Hm."},
        {"reasoning": {"content": "Hm."}},
        {"reasoning_content": "", "reasoning_text": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
        {"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}]},
        {"content": [{"type": "reasoning", "text": "Hm."}]},
    ],
    ids=str,
)
def test_reasoning_under_another_name_is_reasoning(thought):
    result = through("anthropic", "openai", reply=[chunk(**thought), chunk(content="So."), STOP], stream=True).result
    assert (result.reasoning, result.text) == ("Hm.", "So.")


def test_a_fold_keeps_the_servers_own_name_for_reasoning():
    events = [chunk(reasoning_text="H"), chunk(reasoning_text="m."), chunk(content="So."), STOP]
    assert through("openai", "openai", reply=events).json["choices"][0]["message"]["reasoning_text"] == "Hm."


COUNTS = {"prompt_tokens": 40, "completion_tokens": 6}


@pytest.mark.parametrize(
    "last",
    [
        STOP | {"usage": COUNTS | {"cached_tokens": 30}},
        STOP | {"usage": COUNTS | {"num_cached_tokens": 30}},
        STOP | {"usage": {"input_tokens": 40, "output_tokens": 6, "input_tokens_details": {"cached_tokens": 30}}},
        STOP | {"usage": COUNTS | {"prompt_tokens": 10, "cache_read_input_tokens": 30, "total_tokens": 46}},
        STOP | {"timings": {"prompt_n": 10, "cache_n": 30, "predicted_n": 6}},
        {"choices": [STOP["choices"][0] | {"usage": COUNTS | {"cached_tokens": 30}}]},
    ],
    ids=str,
)
def test_usage_in_another_place_counts_and_zeros_after_it_do_not(last):
    events = [chunk(content="So."), last, {"choices": [], "usage": dict.fromkeys(COUNTS, 0)}, answers.DONE]
    assert through("anthropic", "openai", reply=events).record.tokens == Tokens(input=40, output=6, cached=30)


def test_each_message_of_a_response_keeps_its_phase():
    items = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": "So."}]}
        for phase in ("commentary", "final_answer", None)
    ]
    out = Sequencer("", same_format=False, object_arguments=False)
    registry.FORMATS["responses"].decoder(out).body(response(*items))
    writer = new_gate("responses").stream.writer
    written = b"".join(map(writer.event, out.take())) + writer.finish(out.end())
    output = json.loads(reader.events(written)[-1][1])["response"]["output"]
    assert [item.get("phase") for item in output] == ["commentary", "final_answer", None]


def test_a_response_repeats_its_requests_settings_and_the_long_ones_only_at_the_end():
    fields = {"temperature": 0.5, "metadata": {"a": "b"}, "instructions": "Be brief. " * 1000, "store": False}
    events = through("responses", "openai", fields, completion(content="So."), stream=True).events
    assert fields.items() <= events[-1]["response"].items()
    assert (fields | {"instructions": None}).items() <= events[0]["response"].items()
