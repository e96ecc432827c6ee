"""An answer whose worker stops, dies or is paused."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import IncompleteRead
from pathlib import Path

import pytest
from msgspec.structs import replace
from werkzeug.test import Client

import sseproxy
from sseproxy.config.schema import Server
from sseproxy.storage.answers.entries import name_of
from sseproxy.storage.answers.store import AnswerStore
from tests.engine.resume.model import STORY
from tests.kept.conftest import ADDRESS, NAME, get, leave_early, paused, post, the_rest
from tests.support import answers
from tests.support.environment import wait_for
from tests.support.process import needs_proc, workers
from tests.support.provider import HANG, Reply, answering
from tests.support.questions import FORMATS, PAIRS, VARIANTS, question


@pytest.fixture
def pair(single, file):
    """`pair(format, **server)` is two gateways on one store."""
    return lambda format="openai", **server: [single(format, **{"stored_responses": file} | server) for _ in range(2)]


def generated(gateway):
    return wait_for(lambda: [each for each in gateway.records if each.operation == "generate"])


@pytest.mark.parametrize(("client", "upstream"), [*PAIRS, *((each, "openai") for each in VARIANTS)])
def test_another_gateway_goes_on_from_the_log(pair, provider, client, upstream):
    first, second = pair(upstream, on_cut="continue")
    provider.script("m", paused(HANG), the_rest)
    seen = leave_early(first, client)
    first.app.close()
    rejoined = post(second, client)
    assert rejoined.read().text == STORY.text and rejoined.body.startswith(seen) and b"ferry" in provider.calls[1].body
    [record] = generated(second)
    assert (record.answer_of, record.repairs, len(record.attempts)) == (first.record().id, ["continued"], 1)


def test_of_many_readers_one_takes_over(pair, provider, store):
    first, *others = [
        *pair(on_cut="continue", stored_responses=store),
        *pair(stored_responses=store, on_cut="continue"),
    ]
    provider.script("m", paused(HANG), the_rest)
    leave_early(first, array=True, format="gemini")
    first.app.close()
    with ThreadPoolExecutor(9) as pool:
        texts = set(pool.map(lambda gateway: get(gateway, "gemini").read().text, others * 3))
    assert texts == {STORY.text} and len(provider.calls) == 2


@pytest.mark.parametrize("stream", [True, False])
def test_a_held_answer_is_begun_again(pair, provider, stream):
    first, second = pair(on_cut="hold", keepalive=0.01)
    provider.script("m", Reply(HANG), answering(STORY))
    assert post(first, stream=stream, headers=NAME | {"prefer": "respond-async"}).status == 202
    provider.wait_for_call()
    first.app.close()
    assert get(second).read().text == STORY.text and provider.calls[1].body == provider.calls[0].body


@pytest.mark.parametrize("format", ["openai", "anthropic", "gemini"])
def test_an_answer_that_lacks_only_its_terminator_needs_no_further_call(pair, provider, format):
    first, second = pair(format, on_cut="continue")
    frames = answers.stream(format, STORY)
    provider.script("m", Reply(*frames.cut, frames.finish[0], HANG))
    client = post(first, format)
    client.read_until(frames.finish[0])
    first.app.close()
    client.close()
    assert post(second, format).read().text == STORY.text and len(provider.calls) == 1


def test_the_request_goes_on_as_the_hook_left_it(provider, file):
    def hook(incoming):
        incoming.model, incoming.tags["team"] = "chosen", "a"
        incoming.body["temperature"] = 0.5
        hooked.append(incoming.id)

    hooked, whole = [], []
    tables = {"server": {"stored_responses": file, "on_cut": "continue"}, "providers": {"p": provider.table("openai")}}
    config = sseproxy.Config.from_dict(tables)
    first, second = (sseproxy.Gateway(config, on_request=hook, on_answer=whole.append) for _ in range(2))
    provider.script("chosen", paused(HANG), the_rest)
    assert next(first.call(question("openai", stream=True), key="k").pieces())
    first.close()
    assert second.call(question("openai", stream=True), key="k").text == STORY.text
    second.close()
    assert (provider.calls[1].json["temperature"], len(hooked)) == (0.5, 1)
    assert [(each.text, each.key, each.record.tags) for each in whole] == [(STORY.text, "k", {"team": "a"})]


@pytest.mark.parametrize("format", FORMATS)
def test_under_error_a_closing_gateway_ends_its_answers(pair, provider, format):
    first, second = pair()
    provider.script("m", paused(HANG))
    leave_early(first, format)
    reading = post(second, format)
    first.app.close()
    assert "shutting down" in reading.read().error and len(provider.calls) == 1


def test_take_overs_are_bounded_by_max_resumes(pair, provider):
    first, second, third, _ = [*pair(on_cut="continue", max_resumes=1), *pair(on_cut="continue")]
    provider.script("m", paused(HANG), Reply(HANG))
    leave_early(first)
    first.app.close()
    reading = get(second)
    provider.wait_for_call(2)
    second.app.close()
    reading.close()
    assert get(third).read().error and len(provider.calls) == 2


def test_the_readers_of_a_closing_gateway_are_sent_elsewhere(pair, provider):
    first, _ = pair(on_cut="continue")
    provider.script("m", paused(HANG))
    client, event_source = post(first), get(first)
    first.app.close()
    assert "Ask for the answer again" in client.read().error
    with pytest.raises((IncompleteRead, ConnectionError)):  # after which it reconnects
        event_source.body  # noqa: B018


def test_a_reader_with_no_slot_for_the_writer_leaves_the_answer_to_another(pair, single, provider, file, monkeypatch):
    monkeypatch.setattr("sseproxy.engine.kept.reader.PATIENCE", 0.3)
    first, second = pair(on_cut="continue", max_resumes=1)
    provider.script("m", paused(HANG), the_rest)
    leave_early(first)
    first.app.close()
    full = single(stored_responses=file, on_cut="continue", max_streams=1)
    assert "No worker has taken" in post(full).read().error and post(second).read().text == STORY.text


def tables_for(provider, store, on_cut):
    return {"server": {"stored_responses": store, "on_cut": on_cut}, "providers": {"p": provider.table("openai")}}


@needs_proc
@pytest.mark.parametrize("on_cut", ["continue", "error"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_worker_that_holds_no_connection_is_ended(serve, provider, file, number, on_cut):
    gateway = serve(tables_for(provider, file, on_cut))
    provider.script("m", paused(HANG), the_rest)
    leave_early(gateway)
    os.kill(workers(gateway)[0], number)
    wait_for(lambda: provider.calls[0].hung_up_at)
    result = get(gateway).read()
    if on_cut == "continue":
        assert (result.text, result.error) == (STORY.text, None)
    else:
        assert ("shutting down" if number == signal.SIGTERM else "its worker stopped") in result.error
        assert "ferry" in result.text and post(gateway).read().text == STORY.text


@needs_proc
def test_a_writer_that_was_paused_adds_nothing(serve, single, provider, store, go_on):
    first, second = serve(tables_for(provider, store, "continue")), single(stored_responses=store, on_cut="continue")
    departing = answers.stream("openai", answers.Answer((*STORY.pieces[:2], "sank.")))
    provider.script(
        "m", Reply(*departing.cut[:-1], go_on, departing.cut[-1], *departing.finish, answers.DONE), the_rest
    )
    client = post(first)
    client.read_until(b"ferry")
    os.kill(worker := workers(first)[0], signal.SIGSTOP)
    go_on.set()
    rejoined = post(second)
    assert rejoined.read().text == STORY.text
    os.kill(worker, signal.SIGCONT)
    assert client.body == rejoined.body == post(first).body


def test_a_writer_that_has_lost_its_answer_does_not_report_or_store_it(provider, file, go_on, monkeypatch):
    """Its provider finishes before it has renewed its lease again, as after a pause."""
    monkeypatch.setattr("sseproxy.engine.kept.writer.RENEW_SECONDS", 60)
    monkeypatch.setattr("sseproxy.engine.kept.writer.LEASE_SECONDS", 0)
    whole, records = [], []
    config = sseproxy.Config.from_dict(tables_for(provider, file, "error"))
    ada = sseproxy.User("ada")
    gateway = sseproxy.Gateway(config, identify=lambda _: ada, on_answer=whole.append, on_complete=records.append)
    client = Client(gateway)
    frames = answers.stream("openai", STORY)
    provider.script("m", Reply(*frames.cut, go_on, b"".join([*frames.finish, *frames.terminator])))
    reply = gateway.call(question("responses", stream=True), format="responses", key="first", user=ada)
    assert any(piece == STORY.pieces[-1] for piece in reply.pieces())
    assert client.delete(ADDRESS, buffered=True).status_code == 200
    go_on.set()
    with pytest.raises(sseproxy.Failed, match="deleted"):
        reply.text  # noqa: B018
    [record] = wait_for(lambda: [each for each in records if each.operation == "generate"])
    stored = client.get(f"/v1/responses/resp_{record.id}", buffered=True)
    gateway.close()
    assert not whole and stored.status_code == 404


def test_a_retry_takes_the_place_of_a_request_whose_worker_died_before_it_began(single, provider, file, monkeypatch):
    gateway = single(stored_responses=file, on_cut="continue")
    assert post(gateway).body
    with closing(AnswerStore(Path(file), Server())) as store:
        whole = store.read(name_of(None, "key", "first")).entry
        claimed = replace(whole, id="dead", writer="dead", state="running", is_starting=True)
        claimed = replace(claimed, status=None, chunks=0, log_bytes=0, takeovers_left=0)
        assert store.swap(whole, claimed)
    monkeypatch.setattr("sseproxy.storage.answers.entries.LEASE_SECONDS", 0.5)
    assert post(gateway, headers=NAME | {"prefer": "respond-async"}).json["id"] != "dead"
    assert get(gateway).read().text == answers.TEXT.text and len(provider.calls) == 2
