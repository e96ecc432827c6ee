"""Follow-ups on providers that keep nothing, through the official SDK."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.stored.calls import TOOLS, TRANSLATED, TWO_KEYS, create, references, results, sdk
from tests.support import answers
from tests.support.client import ask, send
from tests.support.environment import wait_for
from tests.support.provider import HANG, RESET, Reply, answering

QUESTION = {"role": "user", "content": "Is it warm?"}


@pytest.fixture
def storing(single, file):
    return lambda format="openai", **server: single(format, stored_responses=str(file), **server)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", TRANSLATED)
def test_an_id_gives_the_provider_what_resending_would(storing, provider, format, stream):
    answer = answers.Answer(("Wait.",), reasoning="Look it up.", calls=answers.CALLS.calls, stop="calls")
    provider.script("m", answering(answer), answering(answers.TEXT))
    gateway = storing(format)
    first = create(gateway, stream, input=[QUESTION], instructions="Only at first.", tools=TOOLS)
    resent = [item.to_dict() for item in first.output]
    create(gateway, stream, input=[QUESTION, *resent, *results(first)], tools=TOOLS)
    create(gateway, stream, input=[QUESTION, *references(first), *results(first)], tools=TOOLS)
    create(gateway, stream, input=[QUESTION, *({"id": item.id} for item in first.output), *results(first)], tools=TOOLS)
    chained = create(gateway, stream, input=results(first), previous_response_id=first.id, tools=TOOLS)
    assert b"Is it warm?" in provider.calls[1].body and b"weather done" in provider.calls[1].body
    assert [call.json for call in provider.calls[2:]] == [provider.calls[1].json] * 3
    assert chained.previous_response_id == first.id


def test_a_chain_grows_branches_and_outlives_its_start(storing, provider):
    gateway = storing()
    first = create(gateway, input="one")
    second = create(gateway, input="two", previous_response_id=first.id)
    create(gateway, input="other", previous_response_id=first.id)
    sdk(gateway).delete(first.id)
    create(gateway, input="three", previous_response_id=second.id)
    asked = [[turn["content"] for turn in call.json["messages"][::2]] for call in provider.calls]
    assert asked == [["one"], ["one", "two"], ["one", "other"], ["one", "two", "three"]]


def test_tokens_are_counted_with_the_earlier_turns(storing):
    gateway = storing()
    first = create(gateway, input="word " * 1000)
    assert sdk(gateway).input_tokens.count(model="m", input="Hi", previous_response_id=first.id).input_tokens > 500


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_can_be_read_and_deleted_by_its_own_key_only(embed, provider, file, stream):
    gateway = embed({"p": provider.table("openai")}, keys=TWO_KEYS, stored_responses=str(file))
    made = create(gateway, stream, input="Hi", instructions="Be brief.", tools=TOOLS)

    def assert_out_of_reach(client):
        for call in (client.retrieve, client.delete, client.input_items.list):
            with pytest.raises(openai.NotFoundError, match=made.id):
                call(made.id)
        with pytest.raises(openai.BadRequestError, match=made.id) as raised:
            client.create(model="m", input="Hi", previous_response_id=made.id)
        assert raised.value.code == "previous_response_not_found"
        for id in (made.output[0].id, listed):
            with pytest.raises(openai.NotFoundError, match=id):
                client.create(model="m", input=[{"type": "item_reference", "id": id}])

    listed = sdk(gateway).input_items.list(made.id).data[0].id
    assert_out_of_reach(sdk(gateway, "ADMIN_KEY"))
    assert send(f"{gateway.url}/v1/responses/{made.id}").status == 401
    assert sdk(gateway).retrieve(made.id) == made
    sdk(gateway).delete(made.id)
    assert_out_of_reach(sdk(gateway))
    assert len(provider.calls) == 1


def test_input_items_come_in_pages_and_can_be_referred_to(storing, provider):
    gateway, words = storing(), [f"word {number % 30}" for number in range(45)]
    made = create(gateway, input=[{"role": "user", "content": word} for word in words])
    items = sdk(gateway).input_items
    assert len(items.list(made.id).data) == 20
    assert [item.content[0].text for item in items.list(made.id)] == words[::-1]
    assert [item.content[0].text for item in items.list(made.id, order="asc", limit=7)] == words
    create(gateway, input=[{"type": "item_reference", "id": items.list(made.id).data[0].id}])
    assert provider.calls[-1].json["messages"] == [{"role": "user", "content": words[-1]}]


@pytest.mark.parametrize(
    "query", ["/input_items?limit=0", "/input_items?order=up", "/input_items?after=x", "?stream=true"]
)
def test_a_wrong_query_is_named(storing, query):
    gateway = storing()
    reply = send(f"{gateway.url}/v1/responses/{create(gateway, input='Hi').id}{query}")
    assert reply.status == 400 and f"?{reply.json['error']['param']}=" in query


def test_store_false_writes_nothing_but_may_read(storing, provider, file):
    gateway = storing()
    unkept = create(gateway, input="Hi", store=False)
    assert not file.exists() and unkept.store is False
    kept = create(gateway, input="Remember me.")
    later = create(gateway, input="Hi", previous_response_id=kept.id, store=False)
    assert kept.store is True and b"Remember me." in provider.calls[-1].body
    with pytest.raises(openai.NotFoundError):
        sdk(gateway).retrieve(later.id)


def test_a_cut_answer_is_not_kept(storing, provider):
    provider.script("m", Reply(*answers.stream("openai").cut, 0.05, RESET))
    gateway = storing()
    reply = ask(gateway.url, "responses", stream=True)
    assert b"response.failed" in reply.body
    assert send(f"{gateway.url}/v1/responses/resp_{reply.headers['x-sseproxy-request-id']}").status == 404


def test_it_is_there_when_the_client_has_its_ending(storing, provider):
    provider.script("m", Reply(*answers.stream("openai").whole, HANG))
    gateway = storing()
    reply = ask(gateway.url, "responses", stream=True)
    reply.read_until(b"response.completed")
    assert sdk(gateway).retrieve(f"resp_{reply.headers['x-sseproxy-request-id']}").output_text == answers.TEXT.text
    reply.close()


def test_without_a_store_the_error_names_the_id_and_the_setting(single):
    gateway = single()
    made = create(gateway, input="Hi")
    assert made.store is False
    with pytest.raises(openai.BadRequestError, match=f"{made.id}.*stored_responses"):
        create(gateway, input="Hi", previous_response_id=made.id)


def test_answers_go_on_while_the_store_fails(storing, file):
    file.mkdir()
    gateway = storing()
    made = create(gateway, True, input="Hi")
    assert made.output_text == answers.TEXT.text
    with pytest.raises(openai.InternalServerError, match="cannot reach its stored responses"):
        create(gateway, input="Hi", previous_response_id=made.id)


def test_references_cannot_grow_a_request_past_its_limit(storing, provider):
    provider.script("m", answering(answers.Answer(("x" * 10_000,))))
    gateway = storing(max_request_bytes=50_000)
    with pytest.raises(openai.APIStatusError, match="max_request_bytes") as raised:
        create(gateway, input=references(create(gateway, input="Hi")) * 6)
    assert raised.value.status_code == 413


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": 5},
        {"previous_response_id": "\ud83d\0" * 1000},
        {"input": 5},
        {"input": [5]},
        {"input": [{}]},
        {"input": [{"type": "item_reference", "id": ["a"]}]},
        {"input": [{"type": "item_reference", "id": "item_999_resp_x"}]},
        {"input": [{"type": "compaction"}]},
    ],
    ids=lambda fields: ascii(fields)[:60],
)
def test_a_misshapen_reference_is_the_callers_fault(storing, provider, fields):
    reply = send(f"{storing().url}/v1/responses", {"model": "m", "input": "Hi"} | fields)
    assert reply.status in (400, 404) and reply.json["error"]["message"] and not provider.calls


@pytest.mark.parametrize("ids", [["msg"] * 20_001, [f"item_0_resp_{number}" for number in range(17)]], ids=len)
def test_too_many_references_are_refused(storing, ids):
    reply = send(f"{storing().url}/v1/responses", {"model": "m", "input": [{"id": id} for id in ids]})
    assert reply.status == 400 and "more than" in reply.json["error"]["message"]


def test_half_a_surrogate_pair_is_kept_like_any_text(storing, provider):
    url = f"{storing().url}/v1/responses"
    first = send(url, {"model": "m", "input": [{"role": "user", "content": "cut \ud83d"}]}).json
    assert send(url, {"model": "m", "input": "\ud83d", "previous_response_id": first["id"]}).json["output"]
    assert provider.calls[1].json["messages"][0] == provider.calls[0].json["messages"][0]


def test_serve_says_what_it_keeps_and_its_workers_share_it(serve, provider):
    gateway = serve({"server": {"workers": 2}, "providers": {"p": provider.table("anthropic")}})
    assert "responses.db for 30 days" in gateway.wait_for_log("stored_responses = false")
    previous = {}
    for turn in range(8):
        previous = {"previous_response_id": create(gateway, input=f"turn {turn}", **previous).id}
    assert len(provider.calls[-1].json["messages"]) == 15


def test_turned_off_it_says_and_writes_nothing(serve, provider):
    gateway = serve({"server": {"stored_responses": False}, "providers": {"p": provider.table("openai")}})
    create(gateway, input="Hi")
    assert "are kept" not in gateway.log and not list(gateway.folder.glob("responses*"))


def test_what_has_expired_leaves_the_disk_though_nothing_more_is_stored(storing, file, monkeypatch):
    monkeypatch.setattr("sseproxy.web.setup.TIDY_SECONDS", 0)
    gateway = storing()
    create(gateway, input="Hi")
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("UPDATE names SET stored_at = 0")
        assert ask(gateway.url, "anthropic").json["content"]
        wait_for(lambda: not db.execute("SELECT * FROM nodes").fetchall(), "the store to be empty")


@pytest.mark.parametrize("format", [*TRANSLATED, "responses"])
def test_an_answer_that_went_on_after_a_cut_is_kept_as_its_client_saw_it(storing, provider, format):
    cut = Reply(*answers.stream(format, answers.Answer(("Once upon",))).opening, *first_delta(format), 0.05, RESET)
    provider.script("m", cut, answering(answers.Answer(("Once upon", " a time."))), answering(answers.TEXT))
    gateway = storing(format, on_cut="continue")
    first = create(gateway, True, input="A story.")
    assert "continued" in gateway.record().repairs
    assert sdk(gateway).retrieve(first.id).output_text == first.output_text == "Once upon a time."
    create(gateway, input="More.", previous_response_id=first.id)
    assert b"A story." in provider.calls[-1].body and b"Once upon a time." in provider.calls[-1].body


def first_delta(format):
    frames = answers.stream(format, answers.Answer(("Once upon",))).output
    return frames[: next(place for place, frame in enumerate(frames) if b"Once upon" in frame) + 1]
