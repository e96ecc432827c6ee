"""State that a provider holds: passthrough, key pools, and model names with targets of both kinds."""

import json
from http.server import BaseHTTPRequestHandler

import openai
import pytest

from tests.stored.calls import TWO_KEYS, create, references, sdk
from tests.support import answers
from tests.support.client import send
from tests.support.environment import made_up_key
from tests.support.provider import JSON, LoopbackServer, Reply, answering, refusal

POOL = ["KEY_A", "KEY_B", "KEY_C"]


class Accounts:
    """A Responses provider that knows an id only under the key that made it."""

    def __init__(self):
        self.made, self.misses = {}, 0

    def __call__(self, call):
        key, body = call.headers["authorization"], call.json
        named = [item["id"] for item in body["input"] if isinstance(item, dict) and "id" in item]
        if any(self.made.get(id) != key for id in named):
            self.misses += 1
            return refusal("responses", 404, f"Item with id '{named[0]}' not found.")
        if (previous := body.get("previous_response_id")) and self.made.get(previous) != key:
            self.misses += 1
            error = {"message": f"{previous} not found.", "type": "invalid_request_error"}
            error["code"] = "previous_response_not_found"
            return Reply(answers.encode({"error": error}), status=400, content_type=JSON)
        response = json.loads(answers.body("responses", answers.TEXT))
        response["id"], response["output"][0]["id"] = ids = f"resp_{len(self.made)}", f"msg_{len(self.made)}"
        self.made |= dict.fromkeys(ids, key)
        if call.stream:
            return Reply(answers.frame({"type": "response.completed", "response": response}).replace(b"\n", b"\r\n"))
        return Reply(answers.encode(response), content_type=JSON)


@pytest.fixture
def accounts(provider):
    accounts = Accounts()
    for model in ("m", "mini", "first"):
        provider.script(model, accounts)
    return accounts


def converse(gateway, by, stream=False):
    last = create(gateway, stream, input="start")
    for turn in range(9):
        question = {"role": "user", "content": f"turn {turn}"}
        link = {"previous_response_id": last.id} if by == "response" else {"input": [*references(last), question]}
        last = create(gateway, stream, ("m", "mini")[turn % 2], **{"input": [question]} | link)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by", ["response", "item"])
def test_a_follow_up_goes_straight_to_its_key_and_no_words_are_kept(embed, provider, accounts, file, by, stream):
    converse(embed({"p": provider.table("responses", api_key_env=POOL)}, stored_responses=str(file)), by, stream)
    assert accounts.misses == 0
    assert not any(word in each.read_bytes() for each in file.parent.iterdir() for word in (b"turn 3", b"Hello"))


def test_workers_agree_on_the_key(serve, provider, accounts):
    converse(
        serve({"server": {"workers": 2}, "providers": {"p": provider.table("responses", api_key_env=POOL)}}), "item"
    )
    assert accounts.misses == 0


@pytest.mark.parametrize("by", ["response", "item"])
@pytest.mark.parametrize("store", ["off", "failing"])
def test_without_a_store_each_key_is_asked_in_turn(embed, provider, accounts, tmp_path, by, store):
    setting = store == "failing" and str(tmp_path)
    converse(embed({"p": provider.table("responses", api_key_env=POOL)}, stored_responses=setting), by)
    assert accounts.misses > 0


def test_an_unknown_id_cools_nothing(chain, provider, accounts, file):
    gateway = chain("responses", "openai", stored_responses=str(file))
    with pytest.raises(openai.NotFoundError, match="msg_gone"):
        create(gateway, input=[{"type": "item_reference", "id": "msg_gone"}])
    create(gateway, input="Hi")
    assert [call.model for call in provider.calls] == ["first", "first"]


def test_a_follow_up_waits_for_its_holder_and_goes_nowhere_else(chain, provider, accounts, file):
    provider.script("first", accounts, refusal("responses", 503), accounts)
    gateway = chain("responses", stored_responses=str(file))
    first = create(gateway, input="Hi")
    with pytest.raises(openai.InternalServerError):
        create(gateway, input="Hi", previous_response_id=first.id)
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}
    create(gateway, input=[thought], previous_response_id=first.id)
    assert [call.model for call in provider.calls] == ["first"] * 3
    assert provider.calls[-1].json["input"] == [thought]


@pytest.mark.parametrize("by", ["response", "item"])
def test_a_conversation_moves_from_a_translated_target_to_one_that_passes_through(embed, provider, accounts, file, by):
    provider.script("claude", answering(answers.THOUGHT), refusal("anthropic", 529))
    providers = {"a": provider.table("anthropic"), "b": provider.table("responses", api_key_env=POOL)}
    converse(embed(providers, {"*": ["a/claude", "b/m"]}, stored_responses=str(file)), by)
    moved = provider.calls[2]
    assert (
        b"Four." in moved.body and b"encrypted_content" not in moved.body and "previous_response_id" not in moved.json
    )
    assert accounts.misses == 0


def test_a_model_that_the_holder_does_not_serve_is_told_so(chain, accounts, file):
    gateway = chain("responses", "anthropic", stored_responses=str(file))
    first = create(gateway, input="Hi")
    with pytest.raises(openai.BadRequestError, match=f"{first.id}.*`a` holds it"):
        create(gateway, model="b/second", input="Hi", previous_response_id=first.id)


class Holder(BaseHTTPRequestHandler):
    """Answers a POST with one response, and anything else with what it was asked."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self._answer(200, {"id": "resp_1", "output": [], "by": self.headers["authorization"][-6:]})

    def do_GET(self):
        key = self.headers["authorization"]
        if "after=bad" in self.path:
            self._answer(400, {"error": {"message": f"No such item for {key}", "type": "invalid_request_error"}})
        else:
            self._answer(200, {"asked": f"{self.command} {self.path}", "by": key[-6:]})

    do_DELETE = do_GET

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answers.encode(body))


def test_reading_and_deleting_go_to_the_holder_for_the_key_that_made_it(embed, file):
    with LoopbackServer(Holder) as holder:
        table = {"format": "responses", "base_url": f"http://127.0.0.1:{holder.server_address[1]}/v1"}
        gateway = embed({"p": table | {"api_key_env": POOL}}, keys=TWO_KEYS, stored_responses=str(file))
        by, url = create(gateway, input="Hi").by, f"{gateway.url}/v1/responses/resp_1"
        key = f"?key={made_up_key('TEAM_KEY')}"
        with pytest.raises(openai.NotFoundError):
            sdk(gateway, "ADMIN_KEY").retrieve("resp_1")
        assert send(url + key).json == {"asked": "GET /v1/responses/resp_1", "by": by}
        assert send(f"{url}/input_items{key}&limit=5").json["asked"] == "GET /v1/responses/resp_1/input_items?limit=5"
        refused = send(f"{url}/input_items{key}&after=bad")
        assert refused.status == 400 and b"made-up" not in refused.body
        assert send(url + key, method="DELETE").json["asked"] == "DELETE /v1/responses/resp_1"
        assert send(url + key).status == 404
