"""Cuts that could pass for whole answers, and the wait before a further attempt."""

import time

import pytest

from sseproxy.core.record import Tokens
from sseproxy.engine.echo import hidden_message
from sseproxy.formats.openai.classify import read_usage
from tests.engine.resume.model import STORY, cut_after, last_words, run, whole
from tests.engine.resume.test_rules import SAID, cut
from tests.engine.resume.test_seam import REST, saying
from tests.support import answers
from tests.support.client import ask
from tests.support.provider import Reply, answering, refusal
from tests.support.questions import FORMATS
from tests.translate.rig import chunk, through

BARE_DONE = [chunk(role="assistant", content="Half of"), answers.DONE]


@pytest.mark.parametrize("client", FORMATS)
@pytest.mark.parametrize(("preset", "is_cut"), [("groq", True), ("azure", True), ("ollama", False), ("vllm", False)])
def test_done_alone_is_a_cut_from_a_hosted_vendor(client, preset, is_cut):
    trip = through(client, "openai", reply=BARE_DONE, stream=True, preset=preset)
    assert (trip.result.text, bool(trip.result.error)) == ("Half of", is_cut)


def test_done_alone_is_a_cut_from_a_model_that_has_given_a_reason(provider, single):
    bare = [answers.frame(BARE_DONE[0]), answers.DONE]
    usage = answers.frame({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}})
    provider.script("m", Reply(*bare), Reply(*bare), answering(STORY), Reply(*bare), Reply(bare[0], usage, bare[1]))
    provider.script("other", Reply(*bare))
    url = single().url
    failed = [bool(ask(url, "openai", model, stream=True).read().error) for model in [*"mmmmm", "other"]]
    assert failed == [False, False, False, True, False, False]


@pytest.mark.parametrize("adds", ["", "\n", "{}", "{} ", "<last_words></last_words>"])
@pytest.mark.parametrize(
    ("said", "is_whole"),
    [
        ("First back up the", False),
        ("The steps:\n1.", False),
        ("```python\nimport os.", False),
        ("Run this:\n```", False),
        ("That is all.", True),
        ('She asked: "Why?"\n', True),
        ("就这样。", True),
        ("```sh\nls\n```", True),
    ],
)
def test_an_attempt_that_adds_nothing_has_failed_unless_the_text_may_be_whole(said, is_whole, adds):
    first = b"".join(answers.stream("openai", answers.Answer((said,))).cut)
    done = run("anthropic", ["openai"], [first, saying(adds)])
    assert (done.result.text.strip(), not done.result.error) == (said.strip(), is_whole)


def test_an_attempt_that_adds_nothing_to_reasoning_has_failed():
    half = cut_after("openai", answers.Answer(("No",), reasoning="Half a thought"), "Half")
    assert run("openai", ["openai"], [half, saying("")]).result.error


@pytest.mark.parametrize("client", FORMATS)
@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    "quote", ["<last_words>", "</last_words>", "<last_words>{}</last_words>", hidden_message("{}")]
)
def test_nothing_of_the_hidden_message_reaches_the_client(client, size, quote):
    def play(format, body):
        text = ("{}" + REST[:8] + quote + REST[8:] + quote).replace("{}", last_words(body))
        return whole(format, answers.Answer(tuple(text[at : at + size] for at in range(0, len(text), size))))

    done = run(client, ["openai"], [cut, play])
    assert done.result.text == STORY.text and b"last_words" not in done.body


@pytest.mark.parametrize("on_cut", ["hold", "continue"])
def test_a_target_is_asked_again_after_a_growing_delay_or_its_retry_after(provider, single, monkeypatch, on_cut):
    monkeypatch.setattr("sseproxy.engine.targets.FIRST_DELAY", 0.1)
    replies = [Reply(cut("openai", None)), refusal("openai", 503), refusal("openai", 503, headers={"retry-after": "1"})]
    provider.script("m", *replies, answering(STORY))
    gateway = single(on_cut=on_cut, max_resumes=3, keepalive=0.05)
    response = ask(gateway.url, "openai", stream=True)
    assert response.read().text == STORY.text and b": keep-alive" in response.body
    first, second, third, fourth = (each.after_seconds for each in gateway.record().attempts)
    assert second - first >= 0.1 and third - second >= 0.2 and fourth - third >= 1


def test_a_target_that_asks_for_too_long_is_given_up(provider, single):
    provider.script("m", Reply(cut("openai", None)), refusal("openai", 503, headers={"retry-after": "301"}))
    result = ask(single(on_cut="continue").url, "openai", stream=True).read()
    assert (result.text, bool(result.error), len(provider.calls)) == (SAID, True, 2)


@pytest.mark.parametrize("how", ["leaves", "shutdown"])
def test_the_wait_ends_when_the_client_leaves_or_the_gateway_stops(provider, single, monkeypatch, how):
    monkeypatch.setattr("sseproxy.engine.targets.FIRST_DELAY", 200)
    provider.script("m", Reply(cut("openai", None)))
    gateway = single(on_cut="continue", drain_timeout=0)
    response = ask(gateway.url, "openai", stream=True)
    time.sleep(0.1)
    response.close() if how == "leaves" else gateway.app.close()
    assert gateway.record().ending == ("abandoned" if how == "leaves" else "failed") and len(provider.calls) == 1


@pytest.mark.parametrize("reason", ["repetition_truncation", "repeat"])
def test_a_stop_for_repetition_is_a_breakdown(reason):
    reply = [chunk(content="and then"), chunk(reason), answers.DONE]
    assert reason in through("anthropic", "openai", reply=reply, stream=True).result.error
    assert through("openai", "openai", reply=reply, stream=True).record.ending == "failed"


def test_audio_that_is_counted_beside_the_prompt_is_input():
    usage = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 430}
    tokens, billing = read_usage(usage | {"prompt_tokens_details": {"audio_tokens": 400}}, {})
    assert (tokens, billing.units) == (Tokens(input=410, output=20), {"input_audio_tokens": 400})


def test_tokens_that_were_both_written_and_read_count_once():
    details = {"cached_tokens": 2161, "cache_write_tokens": 2161}
    usage = {"prompt_tokens": 2168, "completion_tokens": 7, "total_tokens": 2175, "prompt_tokens_details": details}
    assert read_usage(usage, {})[0] == Tokens(input=2168, output=7, cache_write=2161)
