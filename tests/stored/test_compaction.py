import json
from pathlib import Path

import openai
import pytest

from tests.stored.calls import TOOLS, TRANSLATED, create, sdk
from tests.support import answers
from tests.support.answers import Answer
from tests.support.client import ask, send
from tests.support.provider import JSON, RESET, Reply, answering, refusal

TALK = [{"role": "user", "content": "A long story."}, {"role": "assistant", "content": "Go on."}]
TRIGGER = {"type": "compaction_trigger"}
SUMMARY = Answer(("They spoke", " of Zürich."), reasoning="What mattered?")
FORMS = {
    "a trigger in a stream": lambda gateway, **more: create(gateway, True, input=[*TALK, TRIGGER], tools=TOOLS, **more),
    "a trigger": lambda gateway, **more: create(gateway, input=[*TALK, TRIGGER], tools=TOOLS, **more),
    "the route": lambda gateway, **more: sdk(gateway).compact(model="m", input=TALK, **more),
}


def assert_goes_on_from_the_summary(gateway, provider, compacted):
    [item] = compacted.output
    assert item.type == "compaction"
    create(gateway, input=[item.to_dict(), {"role": "user", "content": "And then?"}])
    sent = json.dumps(provider.calls[-1].json, ensure_ascii=False)
    assert SUMMARY.text in sent and "And then?" in sent and "What mattered?" not in sent


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("format", TRANSLATED)
def test_one_item_carries_the_models_summary_with_no_store(single, provider, format, form):
    provider.script("m", answering(SUMMARY))
    gateway = single(format)
    compacted = FORMS[form](gateway)
    assert b"A long story." in provider.calls[0].body and b"summary" in provider.calls[0].body
    assert compacted.object == ("response.compaction" if form == "the route" else "response")
    assert compacted.usage.input_tokens == gateway.record().tokens.input == SUMMARY.usage.input
    assert_goes_on_from_the_summary(gateway, provider, compacted)


def test_the_summary_is_plain_text_whatever_the_turn_asked_for(single, provider):
    limits = {"tool_choice": "required", "max_output_tokens": 16, "text": {"format": {"type": "json_object"}}}
    FORMS["a trigger"](single(), **limits)
    sent = provider.calls[0].json
    assert sent["tool_choice"] == "none" and not {"response_format", "max_tokens", "max_completion_tokens"} & set(sent)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("answer", [answers.TOO_LONG, answers.CALLS, Answer((" ",)), Answer(("No",), stop="filtered")])
def test_less_than_a_whole_summary_is_an_error(single, provider, form, answer):
    provider.script("m", answering(answer))
    with pytest.raises(openai.APIError, match="summary"):
        FORMS[form](single())


@pytest.mark.parametrize("on_cut", ["error", "hold", "continue"])
def test_a_cut_summary_is_written_again_by_the_next_target(chain, provider, on_cut):
    provider.script("first", Reply(*answers.stream("openai").cut, 0.05, RESET))
    provider.script("second", answering(SUMMARY))
    gateway = chain(on_cut=on_cut)
    assert_goes_on_from_the_summary(gateway, provider, FORMS["a trigger in a stream"](gateway))
    assert b"Hello" not in provider.calls[-1].body


def test_the_stream_is_one_that_a_strict_client_takes(single):
    reply = ask(single().url, "responses", stream=True, input=[*TALK, TRIGGER])
    kinds = [line[7:] for line in reply.body.decode().splitlines() if line.startswith("event: ")]
    assert kinds[0] == "response.created"
    assert kinds[-3:] == ["response.output_item.added", "response.output_item.done", "response.completed"]


def test_a_stored_chain_is_compacted_and_goes_on_without_its_old_turns(single, provider, file):
    provider.script("m", answering(answers.TEXT), answering(SUMMARY))
    gateway = single(stored_responses=str(file))
    first = create(gateway, input="A long story.")
    compacted = create(gateway, input=[TRIGGER], previous_response_id=first.id)
    create(gateway, input="And then?", previous_response_id=compacted.id)
    assert b"A long story." in provider.calls[1].body
    assert b"A long story." not in provider.calls[2].body and b"They spoke" in provider.calls[2].body


def test_a_provider_that_passes_through_compacts_by_itself(single, provider):
    own = {"id": "c", "object": "response.compaction", "output": [{"type": "compaction", "encrypted_content": "gAAA"}]}
    provider.script("m", Reply(answers.encode(own), content_type=JSON), answering(answers.TEXT))
    gateway = single("responses")
    assert send(f"{gateway.url}/v1/responses/compact", {"model": "m", "input": TALK}).json == own
    create(gateway, input=[*own["output"], TRIGGER])
    assert [(call.path, call.json["input"]) for call in provider.calls] == [
        ("/v1/responses/compact", TALK),
        ("/v1/responses", [*own["output"], TRIGGER]),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_with_mixed_targets_every_one_can_read_the_summary(chain, provider, form):
    provider.script("first", answering(SUMMARY), answering(answers.TEXT), refusal("responses", 500))
    gateway = chain("responses", "anthropic")
    compacted = FORMS[form](gateway)
    for model in ("first", "second"):
        assert_goes_on_from_the_summary(gateway, provider, compacted)
        assert provider.calls[-1].model == model


def test_a_summary_of_version_1_opens(single, provider):
    item = json.loads(Path(__file__).with_name("compaction-version-1.json").read_text())
    create(single(), input=[item])
    assert provider.calls[0].json["messages"][0]["content"].endswith("They spoke of Zürich and 北京.")


@pytest.mark.parametrize(
    ("sealed", "named"),
    [("sseproxy-summary-2.e30=", "upgrade"), ("sseproxy-summary-1.eyJzdW1t", "damaged"), ("gAAA", "compaction")],
)
def test_a_summary_that_cannot_be_read_is_never_skipped(single, sealed, named):
    with pytest.raises(openai.BadRequestError, match=named):
        create(single(), input=[{"type": "compaction", "encrypted_content": sealed}, *TALK])
